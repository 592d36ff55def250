"""Chooses between full fine-tuning and LoRA, and the base's quantisation, from a model's config alone.

`finetune` and `plan --from` both come here, and differ only in the machine that they plan for. Nothing is known of the
corpus yet, so a method counts as fitting if it holds conversations of a useful length.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from megaplato.config import CONTEXT_STEP, GB, Config, LoraConfig, SampleLayout, StepShape
from megaplato.data.layouts import TEMPLATE_STYLE
from megaplato.folders import expand_home
from megaplato.interop.outline import outline_of
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_class
from megaplato.planner.layouts import USABLE, LayoutEstimate, Planner
from megaplato.planner.methods import BASES, keys_of, lighter_specs, name_of
from megaplato.storage.locate import stored_spec
from megaplato.training.checks import check_single_values
from megaplato.training.overrides import Overrides

_USEFUL_CONTEXT = 2048  # tokens
_CHAT = SampleLayout(style=TEMPLATE_STYLE, labels="roles")
# LoRA can have only these values of these keys. So a user who gives another asks for full fine-tuning.
_UNDER_LORA: dict[str, tuple[object, ...]] = {
    **{"data.style": (TEMPLATE_STYLE,), "data.labels": ("roles", "names"), "parallel.tp": (1, None)},
    **{"parallel.pp": (1, None), "model.dropout": (0,), "model.roles": (0,), "model.types": (0, None)},
}

PlannerFor = Callable[[Config, ModelSpec], Planner]  # for one machine


@dataclass(frozen=True)
class Method:
    """One way to train a model, on one machine."""

    spec: ModelSpec
    config: Config
    planner_for: PlannerFor
    context: int  # the tokens of the longest conversation

    @cached_property
    def planner(self) -> Planner:
        config = deepcopy(self.config)
        config.step_shape = StepShape(self.context, shared=0, inputs_per_target=1)
        return self.planner_for(config, self.spec)

    @cached_property
    def best(self) -> LayoutEstimate:
        return self.planner.configured()

    @property
    def least_bytes(self) -> float:
        """Returns the memory needed with the smallest micro-batch and most activation checkpointing allowed."""
        return replace(self.planner, memory=0).configured().memory.total

    def longest_context(self) -> int | None:
        lengths = [*range(CONTEXT_STEP, self.spec.positions, CONTEXT_STEP), self.spec.positions]
        fitting = bisect_left(lengths, True, key=lambda length: not replace(self, context=length).best.fits)
        return lengths[fitting - 1] if fitting else None


class MethodChoice(NamedTuple):
    """The chosen method, and those that were tried and did not fit."""

    method: Method  # if none fits, the smallest
    passed_over: list[Method]
    is_given: bool  # whether it trains all weights, or has the quantisation that the user asked for
    continues: bool  # whether the starting model is an adapter that is trained further

    @property
    def is_hopeless(self) -> bool:
        """Returns whether to refuse the run. A method that `is_given` is refused only if `train` would refuse it."""
        planner, best = self.method.planner, self.method.best
        return not planner.may_fit(best) if self.is_given else best.memory.total > planner.memory


class Methods:
    """The methods that a model and the user's keys allow, from full fine-tuning down to the smallest base.

    There are none for a model that takes no chat template, such as BERT or PLATO, or for an objective that
    takes no threads.
    """

    def __init__(self, source: str, given: Overrides, planner_for: PlannerFor) -> None:
        self._given, self._planner_for = given, planner_for
        self._config = config = check_single_values(given)
        if "model.dropout" not in given:
            config.model.dropout = 0.0
        for key in "micro_tokens", "recompute":
            if f"train.{key}" not in given:
                setattr(config.train, key, None)
        name = config.init.path = expand_home(source)
        self._stored = stored_spec(Path(name))
        self._outline = None if self._stored else outline_of(name)

    @property
    def _adapter(self) -> LoraConfig | None:
        if self._outline:
            return self._outline.adapter
        return self._stored.lora if self._stored and self._stored.lora.rank else None

    def _start(self, *, wrapped: bool) -> ModelSpec | None:
        """Returns the starting model's spec, or None if it takes no chat template.

        Only LoRA asks for the `wrapped` spec, since that imports transformers, which takes seconds.
        """
        if self._outline and self._outline.is_causal:
            return replace(self._outline.spec(wrapped=wrapped), sample_layout=_CHAT)
        return self._stored if self._stored and self._stored.style.is_templated else None

    def _specs(self) -> Iterator[ModelSpec]:
        name = self._config.objective.name
        if not objective_class(name).takes_threads:
            return
        asked, adapter = self._config.lora, self._adapter
        wants_lora = asked.rank != 0 and bool(adapter or asked.rank or asked.alpha or asked.base)
        if not wants_lora:
            if start := self._start(wrapped=False):
                yield start.with_lora(LoraConfig(rank=0))
                if not objective_class(name).takes_wrapped:
                    return
            if asked.rank == 0 or any(self._given.get(key, own[0]) not in own for key, own in _UNDER_LORA.items()):
                return
        if start := self._start(wrapped=True):
            if wants_lora:
                start = replace(start, lora=adapter or start.lora)
                start = start.with_lora(replace(asked, base=asked.base or start.lora.base or BASES[0]))
                yield start
            if not asked.base:
                yield from lighter_specs(start)

    def __iter__(self) -> Iterator[Method]:
        data = self._config.data
        limit = data.longest if "data.max_context" in self._given else _USEFUL_CONTEXT
        for spec in self._specs():
            yield Method(spec, self._config, self._planner_for, min(limit, spec.positions, _USEFUL_CONTEXT))

    def choose(self) -> MethodChoice | None:
        """Returns the first method that fits or, if none does, the smallest one with a shorter context."""
        tried = []
        for method in self:
            tried.append(method)
            if method.best.fits:
                break
        else:
            if not tried:
                return None
            tried.sort(key=lambda each: -each.least_bytes)  # a tiny model's adapters may outweigh it
            smallest = tried.pop()
            tried.append(replace(smallest, context=smallest.longest_context() or min(CONTEXT_STEP, smallest.context)))
        method = tried.pop()
        is_given = not method.spec.lora.rank or bool(self._config.lora.base)
        return MethodChoice(method, tried, is_given, bool(self._adapter and method.spec.lora.rank))

    def keys_for(self, choice: MethodChoice | None) -> LoraConfig:
        """Returns the run's `lora` keys. An adapter's base stays as it was trained, unless it has to be smaller."""
        asked = self._config.lora
        if choice is None:
            return asked
        lora = choice.method.spec.lora
        return replace(lora, base=asked.base) if choice.continues and not choice.passed_over else lora


def describe_choice(choice: MethodChoice) -> str:
    """Says in one line what is trained, and why."""
    method, lora = choice.method, choice.method.spec.lora
    what = f"LoRA adapters of rank {lora.rank} on a frozen {lora.base} base" if lora.rank else "all weights"
    if choice.continues:
        base = f", on a frozen {lora.base} base" if choice.passed_over or choice.is_given else ""
        what = f"the adapter further, at its rank of {lora.rank}{base}"
    sentences = [
        f"Training {what}, which needs an estimated {method.least_bytes / GB:,.1f} GB for conversations of "
        f"{method.context:,} tokens. Each rank has {method.planner.memory / GB:,.1f} GB."
    ]
    if not method.best.fits:
        sentences.append("That may not fit.")
    if others := choice.passed_over:
        sizes = ", ".join(f"{name_of(each.spec.lora)} {each.least_bytes / GB:,.1f} GB" for each in others)
        length = "" if others[0].context == method.context else f" at {others[0].context:,} tokens"
        sentences.append(f"The other ways would not leave {1 - USABLE:.0%} free{length}: {sizes}.")
    if lora.rank and method.planner.work.spec.structure.experts:
        sentences.append("The experts stay frozen.")
    return " ".join(sentences)


def describe_shortage(choice: MethodChoice) -> str:
    """Says that the model does not fit, and what would."""
    method = choice.method
    planner, least = method.planner, method.least_bytes
    remedies = [f"a device with {least / USABLE / GB:,.1f} GB free", *planner.remedies(), "a smaller model"]
    return (
        f"This model does not fit. With {keys_of(method.spec.lora)} it needs an estimated {least / GB:,.1f} GB on each "
        f"rank, even for conversations of {method.context:,} tokens, and a rank has {planner.memory / GB:,.1f} GB. "
        f"Use {', or '.join(remedies)}."
    )
