"""The model folder that a finished run leaves."""

from dataclasses import replace
from pathlib import Path

from megaplato.errors import UserError
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.storage.checkpoint import checkpoint_model
from megaplato.storage.model_folder import read_model, write_model
from megaplato.storage.run_folder import RunFolder
from megaplato.training.starting import origin_of


def write_final_model(model: StoredModel, folder: RunFolder) -> None:
    """A finished run may be run again. If the user has since put another model in its place, that is set aside."""
    if not _is_stored_in(folder.model, model):
        folder.set_model_aside()
    write_model(model, folder.model)


def _is_stored_in(path: Path, model: StoredModel) -> bool:
    try:
        stored = read_model(path)
        has_its_evaluator = model.evaluator is None or origin_of(stored.evaluator) == origin_of(model.evaluator)
        return stored.spec == model.spec and origin_of(stored) == origin_of(model) and has_its_evaluator
    except UserError:  # absent or damaged
        return False


def last_checkpoint(folder: RunFolder) -> StoredModel:
    checkpoints = folder.checkpoints()
    return checkpoint_model(checkpoints.path(checkpoints.steps()[-1]))


def model_of_phases(folder: RunFolder, names: list[str]) -> StoredModel:
    """The last generator, with the last evaluator. The phases that PLATO-2 names for those two jobs come before any."""
    ordered = sorted(names, key=lambda name: name in ("generation", "evaluation"))
    models = [read_model(folder.phase(name).model) for name in ordered]
    generators = [model for model in models if objective_of(model.spec).writes_replies]
    evaluators = [model for model in models if model not in generators and objective_of(model.spec).ranks_replies]
    if not generators:
        return models[-1]
    return replace(generators[-1], evaluator=evaluators[-1] if evaluators else None)
