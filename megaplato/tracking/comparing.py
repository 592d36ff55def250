"""Compares runs side by side: the config keys in which they differ, and their metrics at the best step."""

import json
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megaplato.config import Config, dotted
from megaplato.errors import UserError
from megaplato.storage.checkpoint import read_state
from megaplato.storage.metrics_file import MetricsFile
from megaplato.storage.run_folder import RunFolder
from megaplato.terminal import table
from megaplato.tracking.curves import draw, is_our_picture
from megaplato.tracking.history import MetricHistory

log = logging.getLogger(__name__)

_SHOWN_METRICS = ("valid/loss", "perplexity", "accuracy")  # matched as suffixes
# Runs that differ in one of these keys are validated on different samples, or with a different loss.
_DEFINING_KEYS = (
    *("objective.name", "valid.samples", "corpus", "data.style", "data.labels"),
    *("data.max_context", "data.max_response", "data.max_knowledge", "data.max_utterance"),
)


@dataclass(frozen=True)
class LoggedRun:
    folder: RunFolder
    keys: dict[str, Any]  # its config by dotted key, and its corpus's fingerprint under "corpus"
    history: MetricHistory


def read_runs(paths: Sequence[Path]) -> list[LoggedRun]:
    """Reads the runs in these folders. A folder may also hold several, such as a sweep's runs or a run's phases."""
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        found = RunFolder(path).begun_runs()
        if not found and not path.is_file():  # a pattern such as runs/* may match a picture too
            problem = "holds no run that has begun to train" if path.exists() else "does not exist"
            raise UserError(
                f"{path} {problem}. Name run folders, or the folder of a sweep. To compare two models, such as a "
                "fine-tune and its start, run `megaplato evaluate MODEL DATA --against MODEL`."
            )
        folders |= {folder.path.resolve(): folder for folder in found}
    if not folders:
        raise UserError(f"{paths[0]} is a file. Name run folders, or the folder of a sweep.")
    defaults = _keys_of(asdict(Config()))  # for the keys that are newer than a run
    return [_read_run(folder, defaults) for folder in folders.values()]


def _read_run(folder: RunFolder, defaults: dict[str, Any]) -> LoggedRun:
    keys = defaults | _keys_of(folder.read_config()) | {"corpus": _corpus_of(folder)}
    return LoggedRun(folder, keys, MetricHistory.read(MetricsFile(folder.metrics)))


def _corpus_of(folder: RunFolder) -> str | None:
    """Returns the corpus's fingerprint from the run's checkpoints, since data.path may hold another corpus by now."""
    series = folder.checkpoints()
    for step in reversed(series.steps()):
        with suppress(OSError, ValueError, KeyError, TypeError):  # damaged, or just pruned
            return read_state(series.path(step)).corpus
    return None


def _keys_of(config: dict[str, Any]) -> dict[str, Any]:
    keys = {key: value for key, value in dotted(config) if not key.startswith(("run.dir", "data.path"))}
    return keys | {"data.path": config["data"].get("path")}  # which may be a dictionary itself


def summaries(runs: Sequence[LoggedRun]) -> list[dict[str, Any]]:
    names = dict.fromkeys(key for run in runs for key in run.keys)
    differing = [key for key in names if any(run.keys.get(key) != runs[0].keys.get(key) for run in runs)]
    if len({run.keys["corpus"] for run in runs} - {None}) < 2 and "corpus" in differing:
        differing.remove("corpus")
    if defining := [key for key in differing if key in _DEFINING_KEYS]:
        log.warning("These runs differ in %s, so their losses may not measure the same thing.", ", ".join(defining))
    unknown = [run.folder for run in runs if run.history.best_step and not run.keys["corpus"]]
    if unknown and len(runs) > 1:
        log.warning("%s has no checkpoint to tell whether its corpus was that of the other runs.", unknown[0])
    return [
        {
            "run": str(run.folder),
            "keys": {key: run.keys.get(key) for key in differing},
            "finished": run.folder.model.exists(),
            "last_step": run.history.last_step,
            "best_step": run.history.best_step,
            "best": run.history.at_best_step(),
        }
        for run in runs
    ]


def describe(found: list[dict[str, Any]]) -> str:
    """Formats `summaries` as a table, sorted by objective, by corpus, and then by validation loss."""
    metrics = list(dict.fromkeys(key for each in found for key in each["best"] if key.endswith(_SHOWN_METRICS)))
    rows = [["run", *found[0]["keys"], "steps", "best step", *metrics]]
    for each in sorted(found, key=_place):
        values = (
            value if isinstance(value, str) else json.dumps(value, default=str) for value in each["keys"].values()
        )
        steps = f"{each['last_step']:,}" + ("" if each["finished"] else " (unfinished)")
        best_step = "-" if each["best_step"] is None else f"{each['best_step']:,}"
        results = (f"{each['best'][key]:.4f}" if key in each["best"] else "-" for key in metrics)
        rows.append([each["run"], *values, steps, best_step, *results])
    return table(rows)


def _place(summary: dict[str, Any]) -> tuple[str, str, float]:
    objective, corpus = (str(summary["keys"].get(key)) for key in ("objective.name", "corpus"))
    return objective, corpus, summary["best"].get("valid/loss", math.inf)


def draw_together(runs: Sequence[LoggedRun], picture: Path) -> None:
    if picture.suffix.lower() != ".png" or not picture.parent.is_dir():
        raise UserError(f"The curves cannot go to {picture}. --out takes a name with .png, in a folder that exists.")
    if picture.exists() and not is_our_picture(picture):
        raise UserError(f"{picture} is not a picture that megaplato drew, and would be lost. Choose another --out.")
    title = f"{len(runs)} runs" if len(runs) > 1 else str(runs[0].folder)
    objectives = {str(run.folder): str(run.keys["objective.name"]) for run in runs}
    if draw(title, {str(run.folder): run.history for run in runs}, picture, objectives):
        log.info("The curves are in %s.", picture)
