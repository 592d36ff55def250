"""Finds the model that a user means by a path.

torch's checkpoint library takes a second to import, so it waits until there is no finished model.
"""

from contextlib import suppress
from pathlib import Path

from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.storage.model_folder import EVALUATOR, MODEL, read_model


def open_model(path: Path, ranks: Ranks = ALONE) -> StoredModel:
    """A model folder; a run folder's model or, failing that, its newest checkpoint; or a checkpoint."""
    return _finished_model(path) or open_checkpoint(path, ranks)


def _finished_model(path: Path, inside: str = "") -> StoredModel | None:
    folders = (folder / inside for folder in (path, path / "model"))
    return next((read_model(folder) for folder in folders if MODEL.holds(folder)), None)


def stored_spec(path: Path) -> ModelSpec | None:
    """The spec of what `open_model` would open, without reading or verifying any tensor."""
    if model := _finished_model(path):
        return model.spec
    from megaplato.storage.checkpoint import read_state
    from megaplato.storage.series import CheckpointSeries

    series = CheckpointSeries(path / "checkpoints")
    for folder in path, *map(series.path, series.steps()):
        with suppress(OSError, ValueError, KeyError, TypeError):  # damaged, or no checkpoint
            return read_state(folder).spec
    return None


def open_evaluator(path: Path) -> StoredModel | None:
    """The evaluator that is kept with the generator at `path`, if there is one."""
    return _finished_model(path, EVALUATOR)


def open_checkpoint(path: Path, ranks: Ranks = ALONE) -> StoredModel:
    """A checkpoint, or a run folder's newest."""
    from megaplato.storage.checkpoint import CHECKPOINT, checkpoint_model, damage
    from megaplato.storage.series import CheckpointSeries

    if CHECKPOINT.holds(path):
        if problem := damage(path, ranks):
            raise UserError(f"The checkpoint {path} is damaged: {problem}.")
        return checkpoint_model(path)
    series = CheckpointSeries(path / "checkpoints", ranks)
    if (step := series.newest()) is not None:
        return checkpoint_model(series.path(step))
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run folder, such as runs/quickstart.")
    if stages := sorted(str(folder.parent) for folder in path.glob("*/checkpoints")):
        raise UserError(f"{path} has no checkpoint of its own. Name one of the runs inside it: {', '.join(stages)}.")
    raise UserError(f"{path} is no checkpoint, and no run folder that has saved one.")
