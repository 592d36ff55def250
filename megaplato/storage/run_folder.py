"""The run folder: its lock, its config and its metrics. Rank 0 alone uses this."""

import json
import logging
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path

from omegaconf import OmegaConf

from megaplato.config import Config
from megaplato.errors import UserError
from megaplato.folders import FolderFormat, exclusive, write_whole
from megaplato.storage.model_folder import MODEL

log = logging.getLogger(__name__)

RUN = FolderFormat("run", 1, "run.json", ("config.yaml", "metrics.jsonl", "model"))


@contextmanager
def claimed(folder: Path) -> Iterator[str]:
    """Keeps other jobs out of the folder. Yields the run's id, which is the same after a resume."""
    if folder.is_file():
        raise UserError(f"run.dir, {folder}, is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder / ".lock", f"Another job is training in {folder}. Stop it, or choose another run.dir."):
        if not RUN.holds(folder):
            if taken := [name for name in RUN.contents if (folder / name).exists()]:
                raise UserError(
                    f"{folder} is not a run folder, and its {taken[0]} would be lost. Choose another run.dir."
                )
            RUN.write_manifest(folder, {"id": secrets.token_hex(6)})
        MODEL.check_replaceable(folder / "model")
        yield RUN.read_manifest(folder)["id"]


def refuse_to_overwrite_model(folder: Path) -> None:
    if MODEL.holds(folder / "model"):
        raise UserError(
            f"{folder} has a finished model but no checkpoint, so training there would start over and replace it. "
            "Choose another run.dir, with this one as init.path if you want to go on from its weights."
        )


def set_model_aside(folder: Path) -> None:
    """A finished run that goes on must not answer with its old weights."""
    if MODEL.holds(folder / "model"):
        aside = next(path for number in count(1) if not (path := folder / f"earlier-model-{number}").exists())
        (folder / "model").rename(aside)
        log.info("The model that this run had finished with is now %s.", aside)


def write_config(folder: Path, config: Config) -> None:
    write_whole(folder / "config.yaml", OmegaConf.to_yaml(asdict(config)))


class MetricsFile:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        """Drops the lines after `resumed_step`, which the run will write again."""
        self.path = folder / "metrics.jsonl"
        with self.path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(map(len, _lines_up_to(file, resumed_step))))

    def add(self, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity.
        line = json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()})
        with self.path.open("a") as file:
            file.write(line + "\n")

    def sync(self) -> None:
        with self.path.open("a") as file:
            os.fsync(file.fileno())


def _lines_up_to(lines: Iterator[bytes], step: int) -> Iterator[bytes]:
    for line in lines:
        try:
            if json.loads(line)["step"] > step:
                return
        except ValueError:  # cut short by a crash
            return
        yield line
