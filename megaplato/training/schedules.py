import logging
import math
from typing import Any

from megaplato.config import TrainConfig

log = logging.getLogger(__name__)


def keep_warmup(train: TrainConfig, saved: dict[str, Any]) -> None:
    """Gives a resumed run the warm-up that it began with, unless the user has set one or changed the run's length.

    `saved` is its checkpoint's section `train`. A run in epochs has only an estimate of its steps, which drifts.
    """
    if train.warmup_share is not None and (train.steps, train.epochs) == (saved["steps"], saved["epochs"]):
        train.warmup = saved["warmup"]


def shorten_warmup(train: TrainConfig, steps: int, saved: int) -> None:
    """Limits the warm-up to train.warmup_share of the run's `steps`, but never to less than its `saved` length."""
    if train.warmup_share is not None and (most := max(saved, math.ceil(train.warmup_share * steps))) < train.warmup:
        train.warmup = most
        log.info("The run is short, so its warm-up takes only %d step(s). Give train.warmup to set it yourself.", most)


def learning_rate(train: TrainConfig, step: int, steps: float) -> float:
    """Returns the learning rate at step 1, 2, ... of `steps`: a linear warm-up to train.lr, then the decay."""
    if step <= train.warmup:
        return train.lr * step / train.warmup
    if train.schedule == "noam":
        return train.lr * math.sqrt(train.warmup / step) if train.warmup else train.lr
    # Zero comes one step after the last, so that no step is wasted.
    done = (step - train.warmup) / (max(steps, step) + 1 - train.warmup)
    if train.schedule == "linear":
        return train.lr * (1 - done)
    return train.lr * ((1 + math.cos(math.pi * done)) / 2)
