"""What a model is, apart from the values of its weights."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple, Self

from megaplato.config import (
    ModelConfig,
    ObjectiveConfig,
    SampleLayout,
    choice_problems,
    dotted,
    network_conflicts,
    value_problems,
)
from megaplato.data.layouts import STYLES

SIZE_KEYS = ("model.layers", "model.hidden", "model.heads", "model.ffn")


class Traits(NamedTuple):
    """How architectures differ. Block and Transformer read these, and never an architecture's name."""

    # True puts a norm before each sublayer and after the last layer; False on the input and after each sublayer.
    pre_norm: bool
    # The norms' epsilon.
    eps: float
    # torch's name for the GELU's approximation: "none" or "tanh".
    gelu: str
    # Whether the language head has a layer of its own before the token table, and a bias after it.
    head_transform: bool
    # True puts a dropout after the feed-forward's GELU; False puts one on the input.
    inner_dropout: bool


# A row here is a value of `model.architecture`. Stored models name their row, so a released one must never change.
ARCHITECTURES = {
    "plato2": Traits(pre_norm=True, eps=1e-5, gelu="none", head_transform=True, inner_dropout=False),
    "plato": Traits(pre_norm=False, eps=1e-12, gelu="none", head_transform=False, inner_dropout=True),
    "bert": Traits(pre_norm=False, eps=1e-12, gelu="none", head_transform=True, inner_dropout=False),
    "gpt2": Traits(pre_norm=True, eps=1e-5, gelu="tanh", head_transform=False, inner_dropout=False),
}


@dataclass(frozen=True)
class ModelSpec:
    """All that decides what a set of weights means: their shapes, and how a dialogue is laid out for them.

    The fields are those of ModelConfig, with every default worked out.
    """

    layers: int
    hidden: int
    heads: int
    ffn: int
    vocab_size: int
    positions: int
    types: int
    roles: int
    sample_layout: SampleLayout
    architecture: str = "plato2"
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)

    @classmethod
    def of(cls, model: ModelConfig, layout: SampleLayout, vocab_size: int, objective: ObjectiveConfig) -> Self:
        return cls(
            layers=model.layers,
            hidden=model.hidden,
            heads=model.heads,
            ffn=model.ffn or 4 * model.hidden,
            vocab_size=vocab_size,
            positions=model.positions or layout.positions,
            types=model.types or (3 if layout.max_knowledge else 2),
            roles=model.roles,
            sample_layout=layout,
            architecture=model.architecture,
            objective=objective,
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Raises KeyError, TypeError or ValueError if `stored` describes no network."""
        values = dict(stored)
        values["sample_layout"] = SampleLayout(**values.pop("layout"))
        values["objective"] = ObjectiveConfig(**values.get("objective", {}))
        spec = cls(**values)
        if problem := next(spec._problems(), None):
            raise ValueError(problem)
        return spec

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        stored["layout"] = stored.pop("sample_layout")
        return stored

    def _problems(self) -> Iterator[str]:
        """Each check relies on those before it, so only the first problem can be asked for."""
        yield from _type_problems(self)
        model = ModelConfig(self.layers, self.hidden, self.heads, self.ffn, self.positions, self.types, self.roles)
        yield from value_problems(model, "model.")
        yield from value_problems(self.sample_layout, "data.")
        yield from value_problems(self.objective, "objective.")
        yield from choice_problems("model.architecture", self.architecture, ARCHITECTURES)
        yield from choice_problems("data.style", self.sample_layout.style, STYLES)
        yield from network_conflicts(model, self.sample_layout)

    @property
    def traits(self) -> Traits:
        return ARCHITECTURES[self.architecture]

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def as_keys(self) -> dict[str, Any]:
        """The config keys that give this spec. No key holds the vocabulary size, which is the tokenizer's."""
        model = asdict(self)
        del model["vocab_size"]
        return dict(dotted({"data": model.pop("sample_layout"), "objective": model.pop("objective"), "model": model}))


def _type_problems(section: Any) -> Iterator[str]:
    for each in fields(section):
        value, kind = getattr(section, each.name), each.type
        if is_dataclass(value):
            yield from _type_problems(value)
        elif not isinstance(value, kind):  # type: ignore[arg-type]
            yield f"{each.name} cannot be {value!r}"
