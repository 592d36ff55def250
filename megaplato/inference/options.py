"""How replies are searched for."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from megaplato.errors import UserError

STRATEGIES = ("greedy", "topk", "topp", "beam")
_WHOLE = {"top_k": 1, "beams": 1, "samples": 1, "min_tokens": 0, "max_tokens": 1, "block_ngrams": 2}
_STRATEGY_OF = {"top_k": "topk", "top_p": "topp", "beams": "beam"}
# Where a model's own inference differs from Knover's defaults, which are those of the fields.
_OWN: dict[str, dict[str, Any]] = {
    "generation": {"samples": 20},
    "plato": {"strategy": "beam", "beams": 5, "max_tokens": 30, "length_penalty": 0.0, "repetition_penalty": False},
}


@dataclass(frozen=True)
class Decoding:
    """docs/inference.md explains each field."""

    strategy: str = "topk"
    top_k: int = 10
    top_p: float = 0.9
    beams: int = 10
    samples: int = 1  # for each z
    temperature: float = 1.0
    min_tokens: int = 1
    max_tokens: int = 64
    length_penalty: float | None = None  # None is the mean over tokens
    block_ngrams: int | None = None
    repetition_penalty: bool = True
    seed: int | None = None

    @classmethod
    def of(cls, objective: str, **options: Any) -> Self:
        """A model's own settings, but for the options that are not None."""
        given = {name: value for name, value in options.items() if value is not None}
        if unknown := given.keys() - (names := [each.name for each in fields(cls)]):
            raise UserError(f"There is no decoding option {min(unknown)}. They are: {', '.join(names)}.")
        for name in sorted(given.keys() & _STRATEGY_OF.keys()):
            if given.setdefault("strategy", _STRATEGY_OF[name]) != _STRATEGY_OF[name]:
                raise UserError(f"{name} belongs to the strategy {_STRATEGY_OF[name]}, not to {given['strategy']}.")
        decoding = cls(**_OWN.get(objective, {}) | given)
        if decoding.strategy in ("topk", "topp") and decoding.top_k > 1:
            return decoding
        if given.get("samples", 1) > 1:
            raise UserError("samples needs a strategy that draws at random: topp, or topk with a top_k above 1.")
        return replace(decoding, samples=1)

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise UserError(f"There is no strategy {self.strategy}. The strategies are: {', '.join(STRATEGIES)}.")
        for name, least in _WHOLE.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= least):
                raise UserError(f"{name} is {value}, and must be a whole number of at least {least}.")
        if self.min_tokens > self.max_tokens:
            raise UserError(f"min_tokens is {self.min_tokens}, which is above max_tokens, {self.max_tokens}.")
        if not isinstance(self.repetition_penalty, bool):
            raise UserError(f"repetition_penalty is {self.repetition_penalty}, and must be True or False.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}, and must be above 0 and at most 1.")
        if not 1e-6 <= self.temperature < math.inf:
            raise UserError(
                f"temperature is {self.temperature}, and must be at least 1e-6. For 0, use the strategy greedy."
            )
        if not 0 <= (self.length_penalty or 0) <= 100:
            raise UserError(f"length_penalty is {self.length_penalty}, and must be from 0 to 100.")

    @property
    def width(self) -> int:
        """Candidates for each prompt."""
        return self.beams if self.strategy == "beam" else self.samples

    def score(self, log_probability: float, tokens: int) -> float:
        if self.length_penalty is None:
            return log_probability / tokens
        return log_probability / ((5 + tokens) / 6) ** self.length_penalty
