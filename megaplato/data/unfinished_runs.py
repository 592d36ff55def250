"""Finds the unfinished runs that need a corpus. A run can be resumed only on the very corpus that it began with.

A run leaves a note in each of its corpora, and removes it when it has finished. A run of release 232cdf5 or before has
left none, and neither has one that was moved. So the usual places of runs are searched too.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from megaplato.folders import RUN_CHECKPOINTS, RUN_MODEL, expand_home, stored_kind
from megaplato.seeds import derive_seed

_NOTE = ".run-{}.lock"  # every release passes over such a name in a corpus
_RUNS = Path("runs")
_DEPTH = 3  # as in runs/SWEEP/VALUES/PHASE
_UNREADABLE = (OSError, ValueError, KeyError, TypeError)


def _note(corpus: Path, run: Path) -> Path:
    return corpus / _NOTE.format(f"{derive_seed(ascii(os.path.realpath(run))):x}")


def note_need(corpus: Path, fingerprint: str, run: Path) -> None:
    """Leaves the run's note, unless the corpus is read-only."""
    fields = {"run": os.path.realpath(run), "corpus": os.path.realpath(corpus), "fingerprint": fingerprint}
    with suppress(OSError):
        _note(corpus, run).write_text(json.dumps(fields))


def forget_need(corpus: Path, run: Path) -> None:
    with suppress(OSError):
        _note(corpus, run).unlink()


def unfinished_run_on(corpus: Path, fingerprint: str) -> Path | None:
    """Returns a run that needs the corpus with this fingerprint to stay in this folder."""
    nearby = [corpus.parent, *(run for depth in range(_DEPTH) for run in sorted(_RUNS.glob("*/" * depth + "*")))]
    trained_on_it = (run for run in nearby if _is_unfinished(run) and _has_saved_with(run, corpus, fingerprint))
    return next(filter(_is_unfinished, _noted_runs(corpus, fingerprint)), None) or next(trained_on_it, None)


def _is_unfinished(run: Path) -> bool:
    return stored_kind(run) == "run" and not os.path.exists(run / RUN_MODEL)  # noqa: PTH110  (it may be forbidden)


def _noted_runs(corpus: Path, fingerprint: str) -> Iterator[Path]:
    """Yields the runs that have left a note here. A note that came along with a copy of the corpus does not count."""
    for path in sorted(corpus.glob(_NOTE.format("*"))):
        with suppress(*_UNREADABLE):
            note = json.loads(path.read_bytes())
            if (note["corpus"], note["fingerprint"]) == (os.path.realpath(corpus), fingerprint):
                yield Path(note["run"])


def _has_saved_with(run: Path, corpus: Path, fingerprint: str) -> bool:
    """Returns whether the run's newest checkpoint was trained on this corpus.

    A checkpoint has one fingerprint for all of its corpora together, so with several only the paths are compared.
    """
    with suppress(*_UNREADABLE):
        state = json.loads(max((run / RUN_CHECKPOINTS).glob("step-*/state.json")).read_bytes())
        given = state["config"]["data"]["path"]
        paths = [Path(expand_home(name)).resolve() for name in ([given] if isinstance(given, str) else given)]
        if run == corpus.parent or paths == [corpus.resolve()]:
            return state["corpus"] == fingerprint
        return corpus.resolve() in paths or corpus.resolve().parent in paths  # one of several, or a part
    return False
