"""Sizes a step for a layout: its tokens, and its rounds, which are the micro-batches that a pipeline takes at once."""

import math

from megaplato.config import Config
from megaplato.data.loader import Batcher, Loader, ReplicaShare
from megaplato.data.mixture import Mixture
from megaplato.objectives import objective_class
from megaplato.parallel.grid import Grid, ParallelLayout

# A schedule keeps two buffers for each of its micro-batches, so a large step is run in several rounds.
_MAX_PER_STAGE = 8


def tokens_per_step(config: Config) -> int:
    """Returns roughly how many tokens a step's largest pass processes."""
    return config.input_tokens * objective_class(config.objective.name).pairs_per_sample


def max_sample_tokens(config: Config) -> int:
    """Returns the most tokens that one sample can take in a step's largest pass."""
    objective = objective_class(config.objective.name)
    return (config.longest_sample + objective.slots_per_pair) * objective.pairs_per_sample


def round_size(config: Config, layout: ParallelLayout) -> int:
    """Returns the micro-batches in a round: a multiple of pp, as interleaving needs, that fills the rounds evenly."""
    if layout.pp == 1:
        return 1
    # Whole samples leave a little of each micro-batch unused.
    per_replica = math.ceil(1.02 * tokens_per_step(config) / layout.micro_tokens / layout.dp)
    rounds = math.ceil(per_replica / (_MAX_PER_STAGE * layout.pp))
    return math.ceil(per_replica / rounds / layout.pp) * layout.pp


def training_loader(config: Config, corpus: Mixture, objective: Batcher, grid: Grid) -> Loader:
    """Returns the loader of this rank's training micro-batches."""
    layout = grid.layout
    share = ReplicaShare(grid.dp.rank(), layout.dp, round_size(config, layout))
    sizes = config.train.batch_tokens, layout.micro_tokens
    return Loader(corpus, "train", config.data.sample_layout, config.seed, objective, *sizes, share)
