"""Chooses a fine-tune's batch size, learning rate and length from its corpus and its model.

None of these depends on the machine, so a run can be resumed on any other.
"""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from megaplato.config import Config, StepShape
from megaplato.data.comparisons.index import LabelIndex
from megaplato.data.layouts import style_of
from megaplato.data.loader import Loader, ReplicaShare
from megaplato.data.mixture import Mixture
from megaplato.objectives import objective_of
from megaplato.storage.run_folder import RunFolder
from megaplato.training.limits import check_left_out
from megaplato.training.starting import spec_of

log = logging.getLogger(__name__)

_STEPS_AN_EPOCH = 64  # the target, as far as the limits on the batch size allow
_LEAST_BATCH, _MOST_BATCH = 512, 2**17
# A step's input is at least 8 times its samples' shared prefix, as long as an epoch still has 8 steps.
_SHARED_PREFIXES, _LEAST_STEPS_AN_EPOCH = 8, 8
_STEPS_FOR_ONE_EPOCH = 40  # with this many steps in an epoch, a second one mostly memorises the replies
_LEAST_STEPS, _MOST_EPOCHS = 24, 6  # a tiny corpus gets more epochs, until it reaches either of these
_LEAST_PREFERENCE_BATCH = 2048  # a whole reply gives only one number to learn from, so a step needs more of them
_PREFERENCE_LR_SCALE = 0.1  # of the usual learning rate, as DPO's common 1e-6 is of an 8B model's 1e-5
_WARMUP_SHARE = 0.05
_VALIDATIONS = 8
_STEPS_FOR_A_SAVE = 12  # each validation saves, which takes as long as a few small steps
_VALID_SHARE, _LEAST_VALID_TOKENS = 1 / 16, 16_384  # one validation's tokens, as a share of an epoch's


def usual_learning_rate(hidden: int, batch_tokens: int, *, has_adapter: bool = False) -> float:
    """Returns a learning rate by a rule of thumb: 2e-4 at SmolLM2-135M's hidden size, and 1e-5 at an 8B model's.

    Those two are in common use. A very small batch has a noisier gradient, and gets less. An adapter gets ten times as
    much, at any rank, as "LoRA Without Regret" (Schulman et al., 2025) finds best.
    """
    lr = 2e-4 * (576 / hidden) ** 1.5 * min(1, batch_tokens / 2048) ** 0.5 * (10 if has_adapter else 1)
    return float(f"{min(1e-3, lr):.1g}")


def validation_interval(steps: int, epoch_steps: float) -> int:
    """Returns the steps between validations. They are evenly spaced, since one just before the end is wasted."""
    wanted = max(1, min(_STEPS_FOR_A_SAVE, min(steps, epoch_steps) // 2))
    return math.ceil(steps / min(_VALIDATIONS, round(steps / wanted)))


def _balancing_weight(corpus: Mixture) -> float:
    """Returns the weight at which the bad replies count as much in all as the good ones, as KTO's authors advise."""
    good = sum(int(each.labels["train"]["is_good"].sum()) for each in corpus.corpora)
    bad = sum(len(each.labels["train"]) for each in corpus.corpora) - good
    return float(f"{good / bad:.2g}") if good and bad else 1


def fit_to_corpus(config: Config, corpus: Mixture, given: set[str], saved: dict[str, Any]) -> None:
    """Sets the keys that the user has not `given`, and says what it chose.

    A run that has begun keeps the values of its `saved` config, even if it is now made longer.
    """
    chosen = []

    def choose(key: str, value: float | None) -> None:
        if key not in given:
            if key in saved:
                value = saved[key]
            section, name = key.split(".")
            setattr(getattr(config, section), name, value)
            chosen.append(f"{key}=null" if value is None else f"{key}={value:g}")

    train, layout = config.train, config.data.sample_layout
    spec = spec_of(config, corpus)
    objective = objective_of(spec)
    loader = Loader(corpus, "train", layout, config.seed, objective, _MOST_BATCH, _MOST_BATCH, ReplicaShare())
    check_left_out(config, corpus, warns=False)  # the run itself will
    loader.check(warns=False)
    epoch = loader.epoch()

    # In a chat template, the key and the epoch count only the tokens in the loss.
    shape = config.step_shape or StepShape(layout.longest, 0, 1)
    input_tokens = epoch.tokens * shape.inputs_per_target
    even = 2 ** round(math.log2(input_tokens / _STEPS_AN_EPOCH))
    largest_useful = input_tokens / _LEAST_STEPS_AN_EPOCH
    for_sharing = min(_SHARED_PREFIXES * shape.shared, largest_useful)
    least = min(_LEAST_PREFERENCE_BATCH, largest_useful) if objective.comparisons else _LEAST_BATCH
    one_sample = 0 if style_of(layout).trains_on_trees else layout.longest
    step_tokens = max(min(even, _MOST_BATCH), least, for_sharing, one_sample)
    is_of_version_2 = saved and "data.reasoning" not in saved
    if is_of_version_2 and not RunFolder(Path(config.run.dir)).model.exists():  # which counted input tokens
        saved = saved | {"train.batch_tokens": math.ceil(saved["train.batch_tokens"] / shape.inputs_per_target)}
    batch_tokens = math.ceil(step_tokens / shape.inputs_per_target)
    # A larger step would take a tiny corpus several times over, and leave fewer updates than epochs.
    choose("train.batch_tokens", min(batch_tokens, epoch.tokens) if style_of(layout).is_templated else batch_tokens)
    epoch = replace(loader, batch_tokens=train.batch_tokens).epoch()
    if saved.get("train.steps"):
        choose("train.steps", saved["train.steps"])
    if train.steps is None:
        usual = 1 if epoch.steps >= _STEPS_FOR_ONE_EPOCH else 2
        choose("train.epochs", max(usual, min(math.ceil(_LEAST_STEPS / epoch.steps), _MOST_EPOCHS)))
    steps = train.steps or math.ceil(train.epochs * epoch.steps)
    lr = usual_learning_rate(config.model.hidden, config.input_tokens, has_adapter=bool(spec.lora.rank))
    choose("train.lr", float(f"{lr * _PREFERENCE_LR_SCALE:.1g}") if objective.needs_reference else lr)
    if objective.comparisons is LabelIndex:
        choose("objective.bad_weight", _balancing_weight(corpus))
    choose("train.warmup", math.ceil(_WARMUP_SHARE * steps))
    choose("valid.every", validation_interval(steps, epoch.steps))
    valid_tokens = max(_LEAST_VALID_TOKENS, _VALID_SHARE * input_tokens)
    choose("valid.samples", math.ceil(valid_tokens / input_tokens * epoch.samples))
    choose("checkpoint.every", config.valid.every)
    if chosen:
        heading = "The run goes on with" if saved else "Chosen for this corpus and model"
        log.info("%s: %s. Give any key to set it yourself.", heading, " ".join(chosen))
