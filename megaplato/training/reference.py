"""Precomputes the reference model's log-probabilities before a run's first step, so that no second model is held.

The reference is the run's starting model. The run's own engine scores it, so this works on any parallel layout.
"""

import logging
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from megaplato.config import Config
from megaplato.data.comparisons.mixture import ComparisonMixture
from megaplato.data.loader import Loader
from megaplato.engine.engine import Engine
from megaplato.errors import UserError
from megaplato.model.weights import Weights
from megaplato.parallel.ranks import Ranks
from megaplato.storage.checkpoint import CheckpointState, RunProgress
from megaplato.storage.reference import ReferenceScores
from megaplato.storage.run_folder import RunFolder
from megaplato.terminal import progress
from megaplato.training.starting import as_trained, current_origin, open_starting_model, starting_weights

log = logging.getLogger(__name__)

_SAMPLES_AT_ONCE = 32  # for each replica


def provide_reference(
    config: Config,
    engine: Engine,
    loader: Loader,
    folder: RunFolder,
    start: CheckpointState | Weights,
    run: RunProgress,
    ranks: Ranks,
) -> None:
    """Gives the loader's corpus its reference scores. Computing them leaves the engine with the initial weights."""
    mixture, spec = loader.corpus, engine.objective.spec
    assert isinstance(mixture, ComparisonMixture)
    began_with = start.config if isinstance(start, CheckpointState) else asdict(config)
    seed, init_std = began_with["seed"], began_with["model"]["init_std"]
    shape = {key: value for key, value in spec.as_keys().items() if not key.startswith("objective.")}
    identity = repr([mixture.cutting, run.origin, seed, init_std, shape])
    stored = ReferenceScores(folder.reference, identity, len(mixture.reference))

    if not ranks.first(stored.is_whole):
        if isinstance(start, CheckpointState):
            as_begun = replace(config, seed=seed, model=replace(config.model, init_std=init_std))
            start = _initial_weights(as_begun, engine, mixture, folder, run, ranks)
        engine.set_weights(start)
        _score(engine, loader, stored, ranks)
    mixture.reference = ranks.own(stored.read)


def _initial_weights(
    config: Config, engine: Engine, mixture: ComparisonMixture, folder: RunFolder, run: RunProgress, ranks: Ranks
) -> Weights:
    """Returns the initial weights of a resumed run that has lost its reference scores."""
    if current_origin(config, ranks, run.origin) != run.origin:
        raise UserError(
            f"{folder.reference} is gone, and so is the model that this run started from, whose scores it held. "
            "Restore either, or choose another run.dir and start from this run's weights."
        )
    model, spec = open_starting_model(config, ranks), engine.objective.spec
    model = model and as_trained(model, spec, config.seed, ranks)
    return starting_weights(config, spec, mixture, model, engine.grid.device)


def _score(engine: Engine, loader: Loader, stored: ReferenceScores, ranks: Ranks) -> None:
    """Computes the reference scores, except those that an earlier job wrote before it was stopped."""
    mixture = loader.corpus
    sizes = {split: mixture.size(split) for split in ("train", "valid")}
    log.info("Scoring the replies with the starting model, once for this run.")
    ranks.first(stored.begin)
    with progress("Scoring the reference", sum(sizes.values())) as advance:
        for split, size in sizes.items():
            at_once = _SAMPLES_AT_ONCE * loader.share.replicas * loader.share.multiple
            for first in range(0, size, at_once):
                keys = mixture.keys(split, np.arange(first, min(first + at_once, size)))
                _score_samples(engine, replace(loader, split=split), keys, stored, ranks)
                advance(len(keys))
    ranks.first(stored.seal)


def _score_samples(engine: Engine, loader: Loader, keys: np.ndarray, stored: ReferenceScores, ranks: Ranks) -> None:
    mixture = loader.corpus
    assert isinstance(mixture, ComparisonMixture)
    if ranks.first(partial(stored.has, np.concatenate([mixture.places(key)[:-1] for key in keys.tolist()]))):
        return
    step = ranks.own(lambda: loader.step_of(keys, keys, mixture.lengths(keys, loader.sample_layout), 0))
    found = []
    for batches in step.previews, step.batches:
        scored = engine.reply_log_probabilities(batches)
        found += [(batches[number].extras["places"].numpy(), scores.numpy()) for number, scores in scored.items()]
    of_all_ranks = [each for own in ranks.each(lambda: found) for each in own]
    ranks.first(partial(stored.write, of_all_ranks))
