"""Finds the model that a user means by a path: a model folder, a run folder or a checkpoint.

A command opens its model once and passes the result on, since a live run's newest checkpoint changes under it.
"""

import shlex
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from megaplato.errors import UserError
from megaplato.folders import stored_kind
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.storage.checkpoint import CHECKPOINT, as_best, checkpoint_model, find_damage, read_state
from megaplato.storage.model_folder import MODEL, read_model, read_spec
from megaplato.storage.run_folder import RunFolder


def open_model(path: Path, ranks: Ranks = ALONE) -> StoredModel:
    """Opens a model folder, a checkpoint, or a run folder's finished model or else its newest checkpoint.

    The `ranks` share the work of verifying a checkpoint's hashes.
    """
    folder = _model_folder(path)
    return read_model(folder) if folder else open_checkpoint(path, ranks)


def _model_folder(path: Path) -> Path | None:
    run = RunFolder(path)
    # If a run was trained inside a model folder, the path means the run's newer weights.
    has_newer_weights = stored_kind(path) == "run" and (run.checkpoints().steps() or MODEL.holds(run.model))
    if MODEL.resembles(path) and not has_newer_weights:
        return path
    return run.model if MODEL.resembles(run.model) else None


def open_checkpoint(path: Path, ranks: Ranks = ALONE) -> StoredModel:
    """Opens the checkpoint at `path` or, if that is a run folder, its newest checkpoint."""
    if CHECKPOINT.holds(path):
        return _open_named_checkpoint(path, ranks)
    run = RunFolder(path)
    series = run.checkpoints(ranks)
    while (step := series.newest()) is not None:
        try:
            return ranks.own(partial(checkpoint_model, series.path(step)))
        except (OSError, UserError):
            if ranks.first(series.path(step).exists):  # or else the run has just pruned it, and has a newer one
                raise
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run folder, such as runs/quickstart.")
    if phases := run.phases():
        names = ", ".join(map(str, phases))
        raise UserError(f"{path} has no checkpoint of its own. Name one of the runs inside it: {names}.")
    if (path / "config.json").exists() and not stored_kind(path):
        raise UserError(
            f"{path} is no model folder of megaplato's. If it is in Hugging Face's format, `megaplato import hf "
            f"{shlex.quote(str(path))} --out MODEL` makes one."
        )
    raise UserError(
        f"{path} is no checkpoint, no run folder that has saved one, and no model folder of megaplato's. "
        "`megaplato import` makes one from another project's weights."
    )


def open_for_export(path: Path, best: bool) -> StoredModel:
    """Opens a model to export. For a run that is its newest checkpoint, or its best with `best` or `final: best`."""
    model, finished = _chosen_for_export(path, best), RunFolder(path).model
    if MODEL.holds(finished):
        with suppress(UserError):
            model = _with_finished_metadata(model, read_model(finished))
    return model


def _with_finished_metadata(model: StoredModel, finished: StoredModel) -> StoredModel:
    """Adds to a checkpoint what only the run's `finished` model records: its base's new place, and its report."""
    if (model.base and model.base.crc32) != (finished.base and finished.base.crc32):
        return model
    model = replace(model, base=finished.base)
    report = finished.history and finished.history[-1].get("report")
    if not (report and model.history and model.shapes == finished.shapes):
        return model
    if all(model.read(name).equal(finished.read(name)) for name in model.shapes):
        return replace(model, history=(*model.history[:-1], model.history[-1] | {"report": report}))
    return model


def _chosen_for_export(path: Path, best: bool) -> StoredModel:
    series = RunFolder(path).checkpoints()
    if not series.steps():
        if best:
            raise UserError(f"--best needs a run folder with checkpoints, and {path} is none.")
        return open_model(path)
    newest = open_checkpoint(path)
    state = read_state(Path(newest.name))
    step = state.progress.best_step
    if best and step is None:
        raise UserError(f"{path} has not been validated, so it has no best checkpoint. Leave out --best.")
    if step is None or not (best or state.config["checkpoint"].get("final") == "best"):
        return newest
    if step == state.progress.step:
        return as_best(newest)
    if step not in series.steps():
        raise UserError(f"The best checkpoint, {series.path(step)}, is no longer there. Name another.")
    return as_best(open_checkpoint(series.path(step)))


def _open_named_checkpoint(path: Path, ranks: Ranks) -> StoredModel:
    problem = find_damage(path, ranks)
    if problem is None:
        with suppress(FileNotFoundError):
            return ranks.own(partial(checkpoint_model, path))
    if not path.exists():
        raise UserError(f"{path} has just been pruned by its run. Name the run folder, or raise its checkpoint.keep.")
    raise UserError(f"The checkpoint {path} is damaged: {problem or 'a file is missing'}.")


def stored_spec(path: Path) -> ModelSpec | None:
    """Returns the spec of what `open_model` would open, or None, without reading or verifying any tensor."""
    if folder := _model_folder(path):
        return read_spec(folder)
    series = RunFolder(path).checkpoints()
    for checkpoint in path, *map(series.path, series.steps()):
        with suppress(OSError, ValueError, KeyError, TypeError):  # damaged, or no checkpoint
            return read_state(checkpoint).spec
    return None
