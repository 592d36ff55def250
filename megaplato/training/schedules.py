import math

from megaplato.config import TrainConfig


def learning_rate(train: TrainConfig, step: int, steps: float) -> float:
    """At step 1, 2, ... of `steps`: a linear warm-up to train.lr, then the schedule's decay."""
    if step <= train.warmup:
        return train.lr * step / train.warmup
    if train.schedule == "noam":
        return train.lr * math.sqrt(train.warmup / step) if train.warmup else train.lr
    # Zero comes one step after the last, so that no step is wasted.
    done = (step - train.warmup) / (max(steps, step) + 1 - train.warmup)
    if train.schedule == "linear":
        return train.lr * (1 - done)
    return train.lr * ((1 + math.cos(math.pi * done)) / 2)
