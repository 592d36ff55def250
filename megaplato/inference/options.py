"""How replies are searched for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args

from megaplato.errors import UserError

Strategy = Literal["greedy", "topk", "topp", "topk_topp", "beam"]
STRATEGIES = get_args(Strategy)
LEAST_TEMPERATURE = 1e-6
# The least and the most of each option that is a whole number. Every candidate is kept to be ranked, and each step of a
# beam search weighs the square of its width.
_RANGES = {
    "top_k": (1, math.inf),
    "beams": (1, 1000),
    "samples": (1, 100_000),
    "min_tokens": (0, math.inf),
    "max_tokens": (1, math.inf),
    "block_ngrams": (2, math.inf),
}
# The same for the options of penalties.py.
_PENALTY_RANGES = {"presence_penalty": (-2, 2), "frequency_penalty": (-2, 2), "repeat_penalty": (0.01, 100)}
_MOST_BIAS = 100
# The strategies that use each option. The first is the one that it implies.
_STRATEGIES_OF = {"top_k": ("topk", "topk_topp"), "top_p": ("topp", "topk_topp"), "beams": ("beam",)}


@dataclass(frozen=True)
class Decoding:
    """The defaults are Knover's. An objective may have its own."""

    strategy: str = "topk"
    top_k: int = 10  # how many of the likeliest tokens are drawn from
    top_p: float = 0.9  # how much of the probability is drawn from
    beams: int = 10
    samples: int = 1  # candidates to draw, for each z
    temperature: float = 1.0
    min_tokens: int = 1
    max_tokens: int = 64  # the closing token included
    length_penalty: float | None = None  # the power in `score`. None scores by the mean over tokens
    block_ngrams: int | None = None  # no run of this many tokens may repeat the context or the reply
    repetition_penalty: bool = True  # whether repetition.py's penalty applies
    seed: int | None = None  # None is a new one for each reply
    stop: tuple[str, ...] = ()  # texts that end a reply, and are left out of it
    think: bool | None = None  # whether a chat template asks for reasoning first. None is as the model was trained
    # penalties.py defines these four.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # by token id

    @classmethod
    def of(cls, defaults: Mapping[str, Any], **options: Any) -> Self:
        """The `options` that are not None, over a model's own `defaults`."""
        given = {name: value for name, value in options.items() if value is not None}
        names = [each.name for each in fields(cls)]
        if unknown := given.keys() - names:
            raise UserError(f"There is no decoding option {min(unknown)}. They are: {', '.join(names)}.")
        if given.keys() >= {"top_k", "top_p"}:
            given.setdefault("strategy", "topk_topp")
        for name in sorted(given.keys() & _STRATEGIES_OF.keys()):
            implied = _STRATEGIES_OF[name][0]
            if given.setdefault("strategy", implied) not in _STRATEGIES_OF[name]:
                raise UserError(f"{name} belongs to the strategy {implied}, not to {given['strategy']}.")
        if "stop" in given:
            given["stop"] = (given["stop"],) if isinstance(given["stop"], str) else tuple(given["stop"])
        decoding = cls(**{**defaults, **given})
        if decoding.draws_at_random:
            return decoding
        if given.get("samples", 1) > 1:
            raise UserError("samples needs a strategy that draws at random: topp, or topk with a top_k above 1.")
        return replace(decoding, samples=1)

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise UserError(f"There is no strategy {self.strategy}. The strategies are: {', '.join(STRATEGIES)}.")
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                limit = "" if most == math.inf else f" and at most {most:,}"
                raise UserError(f"{name} is {value}, and must be a whole number of at least {least}{limit}.")
        if self.min_tokens > self.max_tokens:
            raise UserError(f"min_tokens is {self.min_tokens}, which is above max_tokens, {self.max_tokens}.")
        if not isinstance(self.repetition_penalty, bool):
            raise UserError(f"repetition_penalty is {self.repetition_penalty}, and must be True or False.")
        if not isinstance(self.think, bool | None):
            raise UserError(f"think is {self.think}, and must be True or False.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}, and must be above 0 and at most 1.")
        if not LEAST_TEMPERATURE <= self.temperature < math.inf:
            raise UserError(
                f"temperature is {self.temperature}, and must be at least 1e-6. For 0, use the strategy greedy."
            )
        if not 0 <= (self.length_penalty or 0) <= 100:
            raise UserError(f"length_penalty is {self.length_penalty}, and must be from 0 to 100.")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise UserError("stop must be a text or a list of texts, and none may be empty.")
        self._check_penalties()

    def _check_penalties(self) -> None:
        for name, (least, most) in _PENALTY_RANGES.items():
            if not least <= getattr(self, name) <= most:
                raise UserError(f"{name} is {getattr(self, name)}, and must be from {least} to {most}.")
        for token, bias in self.logit_bias.items():
            if not (isinstance(token, int) and -_MOST_BIAS <= bias <= _MOST_BIAS):
                raise UserError(
                    f"logit_bias has {token!r}: {bias}. Its keys must be token ids, and its values from "
                    f"-{_MOST_BIAS} to {_MOST_BIAS}."
                )

    @property
    def draws_at_random(self) -> bool:
        return self.strategy == "topp" or (self.strategy in ("topk", "topk_topp") and self.top_k > 1)

    @property
    def width(self) -> int:
        """Candidates for each prompt."""
        return self.beams if self.strategy == "beam" else self.samples

    def score(self, log_probability: float, tokens: int) -> float:
        if self.length_penalty is None:
            return log_probability / tokens
        return log_probability / ((5 + tokens) / 6) ** self.length_penalty
