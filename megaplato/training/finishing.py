"""Writes the model folder that a finished run leaves.

The whole job waits for it, so the ranks share the work: each compares, reads and writes only some of the files.
"""

import logging
import shlex
from dataclasses import replace
from pathlib import Path

import torch

from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.storage.checkpoint import as_best, checkpoint_model, find_damage, read_state
from megaplato.storage.model_folder import MODEL, names_by_file, read_model, write_model
from megaplato.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def write_final_model(folder: RunFolder, phases: list[str], ranks: Ranks, final: str = "last") -> ModelSpec:
    """Writes the model of the run's `final` checkpoint or, if it has `phases`, of those. All ranks call it."""
    if phases:
        model = ranks.own(lambda: model_of_phases(folder, phases))
    else:
        path, is_best = ranks.first(lambda: _final_checkpoint(folder, final == "best"))
        # This job has the run's lock, so nothing prunes the checkpoint, and a rank opens only the files that it reads.
        model = ranks.own(lambda: checkpoint_model(path, may_be_pruned=False))
        if is_best:
            model = as_best(model)
    # A finished run may be run again. If the user has since changed or replaced its model, theirs is set aside.
    if not _is_there(model, folder, ranks):
        ranks.first(folder.set_model_aside)
        write_model(model, folder.model, ranks)
    return model.spec


def _is_there(model: StoredModel, folder: RunFolder, ranks: Ranks) -> bool:
    def is_share_there() -> bool:
        try:
            return _is_share_the_same(read_model(folder.model), model, ranks)
        except UserError:  # the folder is damaged
            return False

    # Only rank 0 looks for it: on NFS, a node that has found no folder may go on finding none once it is written.
    return ranks.first(lambda: MODEL.resembles(folder.model)) and all(ranks.each(is_share_there))


def _is_share_the_same(stored: StoredModel, model: StoredModel, ranks: Ranks) -> bool:
    """Compares this rank's share of the tensors. An evaluator that the user has added makes no difference."""
    if model.evaluator and not (stored.evaluator and _is_share_the_same(stored.evaluator, model.evaluator, ranks)):
        return False
    if (stored.spec, stored.shapes) != (model.spec, model.shapes):
        return False
    files = ranks.share(names_by_file(model.shapes))
    return all(torch.equal(stored.read(name), model.read(name)) for names in files for name in names)


def _final_checkpoint(folder: RunFolder, takes_best: bool) -> tuple[Path, bool]:
    """Returns the final checkpoint, and whether validation chose it. It logs if an earlier one beats the last."""
    series = folder.checkpoints()
    last = series.steps()[-1]
    progress = read_state(series.path(last)).progress
    best = progress.best_step
    if best is None or best == last:
        return series.path(last), takes_best and best == last
    better = f"Step {best} had a lower validation loss, {progress.best_loss:.4g}, than the last step, {last}"
    if progress.facts.get("validated_step", last) != last:  # its validation has failed
        better = f"The last step, {last}, was not validated. Step {best} had the lowest loss, {progress.best_loss:.4g}"
    if best not in series.steps() or (takes_best and find_damage(series.path(best), ALONE)):
        log.warning("%s, but its checkpoint is gone or damaged.", better)
    elif takes_best:
        log.info("%s, so its weights are kept.", better)
        return series.path(best), True
    else:
        log.warning("%s. To take its weights: megaplato export %s --best --out DIR", better, shlex.quote(str(folder)))
    return series.path(last), False


def model_of_phases(folder: RunFolder, names: list[str]) -> StoredModel:
    """Returns the last generator with the last evaluator. Phases named "generation" and "evaluation" come last."""
    ordered = sorted(names, key=lambda name: name in ("generation", "evaluation"))
    models = [read_model(folder.phase(name).model) for name in ordered]
    generators = [model for model in models if objective_of(model.spec).writes_replies]
    evaluators = [model for model in models if model not in generators and objective_of(model.spec).ranks_replies]
    if not generators:
        return models[-1]
    return replace(generators[-1], evaluator=evaluators[-1] if evaluators else None)
