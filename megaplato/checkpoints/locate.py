"""Finds the model that a user means by a path."""

from pathlib import Path

from megaplato.checkpoints.checkpoint import CHECKPOINT, checkpoint_model, damage
from megaplato.checkpoints.series import Series
from megaplato.errors import UserError
from megaplato.model.folder import MODEL, read_model
from megaplato.model.weights import StoredModel
from megaplato.parallel.ranks import ALONE, Ranks


def open_model(path: Path, ranks: Ranks = ALONE) -> StoredModel:
    """A model folder; a run folder's model or, failing that, its newest checkpoint; or a checkpoint."""
    for folder in path, path / "model":
        if MODEL.holds(folder):
            return read_model(folder)
    return open_checkpoint(path, ranks)


def open_checkpoint(path: Path, ranks: Ranks = ALONE) -> StoredModel:
    """A checkpoint, or a run folder's newest."""
    if CHECKPOINT.holds(path):
        if problem := damage(path, ranks):
            raise UserError(f"The checkpoint {path} is damaged: {problem}.")
        return checkpoint_model(path)
    series = Series(path / "checkpoints", ranks)
    if (step := series.newest()) is not None:
        return checkpoint_model(series.path(step))
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run folder, such as runs/quickstart.")
    raise UserError(f"{path} is no checkpoint, and no run folder that has saved one.")
