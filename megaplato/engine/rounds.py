"""How many micro-batches a pipeline schedule takes at once."""

import math

from megaplato.config import Config
from megaplato.objectives import objective_class
from megaplato.parallel.grid import ParallelLayout

# A schedule keeps two buffers for each of its micro-batches, so a large step is run in several rounds.
_MAX_PER_STAGE = 8


def step_rows(config: Config) -> int:
    """About how many rows a step's widest pass has."""
    return config.train.batch_tokens * objective_class(config.objective.name).pairs_per_sample


def round_size(config: Config, layout: ParallelLayout) -> int:
    """The micro-batches in a round. Interleaving needs a multiple of pp; this one fills a step's rounds evenly."""
    if layout.pp == 1:
        return 1
    # Whole samples leave a little of each micro-batch unused.
    per_replica = math.ceil(1.04 * step_rows(config) / config.train.micro_tokens / layout.dp)
    rounds = math.ceil(per_replica / (_MAX_PER_STAGE * layout.pp))
    return math.ceil(per_replica / rounds / layout.pp) * layout.pp
