"""Warns if train.batch_tokens does not suit the GPUs or the corpus."""

import math
from collections.abc import Iterator

from megaplato.config import Config
from megaplato.data.loader import Epoch

_LEAST_A_GPU = 4096  # tokens in a step. With fewer, a GPU mostly waits for its host and for the others
_AMPLE_A_GPU = 16_384
_STEPS_AN_EPOCH = 100  # no suggested size leaves an epoch fewer steps


def step_size_warnings(config: Config, epoch: Epoch | None, gpus: int | None) -> Iterator[str]:
    """Yields the warnings. `epoch` is None if there is no corpus yet, and `gpus` is None on CPUs."""
    tokens = config.train.batch_tokens
    inputs_per_token = config.input_tokens / tokens
    least = round(config.longest_sample / inputs_per_token)
    most = max(least, epoch.tokens // _STEPS_AN_EPOCH) if epoch else math.inf
    if epoch and tokens > max(epoch.tokens, most):
        yield (
            f"A step of train.batch_tokens={tokens} is more than the whole corpus, about {epoch.tokens:,} tokens, so "
            f"an epoch is one update. Set train.batch_tokens={most}."
        )
    elif gpus and config.input_tokens < _LEAST_A_GPU * gpus:
        remedies = ["use fewer GPUs"] if gpus > 1 else []
        larger = min(round(_AMPLE_A_GPU * gpus / inputs_per_token), most)
        if larger * inputs_per_token >= _LEAST_A_GPU * gpus:
            remedies.append(f"set train.batch_tokens={larger}, for which train.lr and train.warmup may need changing")
        if remedies:
            yield (
                f"A GPU gets only {config.input_tokens // gpus:,} tokens a step, and will mostly wait: "
                f"train.batch_tokens is the whole job's. For speed, {', or '.join(remedies)}."
            )
