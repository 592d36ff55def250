"""The decoding options, and their limits."""

from collections.abc import Mapping
from dataclasses import field, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, StrictBool, ValidationError
from pydantic.dataclasses import dataclass

from megaplato.errors import UserError
from megaplato.validation import describe_invalid

Strategy = Literal["greedy", "topk", "topp", "topk_topp", "beam"]
LEAST_TEMPERATURE = 1e-6
# The strategies that use each option. Giving the option implies the first of them.
_STRATEGIES_OF = {"top_k": ("topk", "topk_topp"), "top_p": ("topp", "topk_topp"), "beams": ("beam",)}


@dataclass(frozen=True)
class DecodingOptions:
    """The options of sampling and beam search. The defaults are Knover's, and an objective may override them."""

    strategy: Strategy = "topk"
    top_k: Annotated[int, Field(ge=1)] = 10
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    beams: Annotated[int, Field(ge=1, le=1000)] = 10  # each step compares the square of this many continuations
    samples: Annotated[int, Field(ge=1, le=100_000)] = 1  # candidates for each latent z. All are kept for ranking
    temperature: FiniteFloat = 1.0
    min_tokens: Annotated[int, Field(ge=0)] = 1
    max_tokens: Annotated[int, Field(ge=1)] = 64  # including the end-of-reply token
    length_penalty: Annotated[float | None, Field(ge=0, le=100)] = None  # the exponent in `score`
    block_ngrams: Annotated[int | None, Field(ge=2)] = None  # no n-gram of the context or the reply may recur
    repetition_penalty: StrictBool = True  # whether repetition.py's penalty applies
    seed: int | None = None  # None draws a new seed for each reply
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()  # texts that end a reply, and are left out of it
    think: StrictBool | None = None  # whether a chat template asks for reasoning first. None is as in training
    # penalties.py defines these four.
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Mapping[int, Annotated[float, Field(ge=-100, le=100)]] = field(default_factory=dict)  # by token id

    @classmethod
    def of(cls, defaults: Mapping[str, Any], **options: Any) -> Self:
        """Returns a model's own `defaults`, overridden by those of a user's `options` that are not None."""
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
        if isinstance(given.get("stop"), str):
            given["stop"] = (given["stop"],)
        try:
            decoding = cls(**{**defaults, **given})
        except ValidationError as error:
            raise UserError(next(describe_invalid(error))) from None
        if decoding.draws_at_random:
            return decoding
        if "samples" in given and decoding.samples > 1:
            raise UserError("samples needs a strategy that samples at random: topp, or topk with a top_k above 1.")
        return replace(decoding, samples=1)

    def __post_init__(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise UserError(f"min_tokens is {self.min_tokens}, which is above max_tokens, {self.max_tokens}.")
        if self.temperature < LEAST_TEMPERATURE:
            raise UserError(
                f"temperature is {self.temperature}, and must be at least 1e-6. For 0, use the strategy greedy."
            )

    @property
    def draws_at_random(self) -> bool:
        return self.strategy == "topp" or (self.strategy in ("topk", "topk_topp") and self.top_k > 1)

    @property
    def width(self) -> int:
        """Returns the number of candidates for each prompt."""
        return self.beams if self.strategy == "beam" else self.samples

    def score(self, log_probability: float, tokens: int) -> float:
        """Returns the length-normalised log-probability: the mean over tokens, unless there is a length penalty."""
        if self.length_penalty is None:
            return log_probability / tokens
        return log_probability / ((5 + tokens) / 6) ** self.length_penalty
