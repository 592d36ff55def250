"""Measures the samples of a corpus of chats or comparisons, since the config's limits say little about their size."""

import numpy as np

from megaplato.config import Config, StepShape
from megaplato.data.chats.mixture import ChatMixture, samples_for
from megaplato.data.comparisons.cutting import MOST_REPLIES
from megaplato.data.comparisons.mixture import ComparisonMixture
from megaplato.data.mixture import Mixture
from megaplato.objectives import objective_class

_SURVEYED_STEPS, _SAMPLES_A_STEP = 16, 16
_SAMPLE_REPLY = 32  # tokens that a run's sample replies may add to the longest prompt


def measure_samples(config: Config, corpus: Mixture, start: float = 0.0) -> Mixture:
    """Returns the mixture that the config trains on. For chats and comparisons, it also sets `config.step_shape`."""
    layout, index_class = config.data.sample_layout, objective_class(config.objective.name).comparisons
    if index_class:
        samples: Mixture = ComparisonMixture(corpus, layout, index_class, start)
    else:
        samples = samples_for(corpus, layout, start)
    if not (isinstance(samples, ChatMixture) and (size := samples.size("train"))):
        return samples
    count = min(size, _SURVEYED_STEPS * _SAMPLES_A_STEP)
    keys = samples.keys("train", samples.order("train", np.arange(count), 0))
    steps = np.array_split(keys, -(-count // _SAMPLES_A_STEP))
    shared = sum(sum(samples.overlaps(step)[1]) for step in steps) // max(1, count - len(steps))
    lengths = samples.lengths(keys, layout)
    own_tokens = max(count, int(lengths.sum()) - count * shared)
    longest = min(samples.stats.longest + _SAMPLE_REPLY, layout.longest)
    if isinstance(samples, ComparisonMixture):  # whose excerpts may exceed the limit on one reply
        longest = samples.longest + MOST_REPLIES  # in Diamante, each reply's end token is an input too
    config.step_shape = StepShape(longest, shared, own_tokens / int(samples.step_shares(keys, lengths, layout).sum()))
    return samples
