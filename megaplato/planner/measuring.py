"""What the planner must know of a corpus in a chat template, whose limit says little about its steps."""

import numpy as np

from megaplato.config import Config, StepShape
from megaplato.data.chats.mixture import ChatMixture, samples_for
from megaplato.data.mixture import Mixture

_SURVEYED_STEPS, _SAMPLES_A_STEP = 16, 16
_SAMPLE_REPLY = 32  # tokens that a run's sample replies may add to the longest prompt


def measure_samples(config: Config, corpus: Mixture, start: float = 0.0) -> Mixture:
    """Returns `samples_for` the config's layout and, in a chat template, sets `config.step_shape` from them."""
    layout = config.data.sample_layout
    samples = samples_for(corpus, layout, start)
    if not (isinstance(samples, ChatMixture) and (size := samples.size("train"))):
        return samples
    count = min(size, _SURVEYED_STEPS * _SAMPLES_A_STEP)
    keys = samples.keys("train", samples.order("train", np.arange(count), 0))
    steps = np.array_split(keys, -(-count // _SAMPLES_A_STEP))
    shared = sum(sum(samples.overlaps(step)[1]) for step in steps) // max(1, count - len(steps))
    own_rows = max(count, int(samples.lengths(keys, layout).sum()) - count * shared)
    longest = min(samples.findings.longest + _SAMPLE_REPLY, layout.longest)
    config.step_shape = StepShape(longest, shared, own_rows / int(samples.target_counts(keys, layout).sum()))
    return samples
