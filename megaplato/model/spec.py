from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout, dotted

SIZE_KEYS = ("model.layers", "model.hidden", "model.heads", "model.ffn")


class Traits(NamedTuple):
    pre_norm: bool  # and a norm after the last layer; otherwise post-norm, and a norm on the input
    eps: float
    gelu: str  # torch's name for the approximation
    head_transform: bool  # a layer before the token table's logits, and a bias after
    inner_dropout: bool  # after the feed-forward's GELU, in place of on the input


ARCHITECTURES = {
    "plato2": Traits(pre_norm=True, eps=1e-5, gelu="none", head_transform=True, inner_dropout=False),
    "plato": Traits(pre_norm=False, eps=1e-12, gelu="none", head_transform=False, inner_dropout=True),
    "bert": Traits(pre_norm=False, eps=1e-12, gelu="none", head_transform=True, inner_dropout=False),
    "gpt2": Traits(pre_norm=True, eps=1e-5, gelu="tanh", head_transform=False, inner_dropout=False),
}


@dataclass(frozen=True)
class ModelSpec:
    """All that decides what a set of weights means: their shapes, and how a dialogue is laid out for them."""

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
        fields = dict(stored)
        fields["sample_layout"] = SampleLayout(**fields.pop("layout"))
        fields["objective"] = ObjectiveConfig(**fields.get("objective", {}))
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["layout"] = fields.pop("sample_layout")
        return fields

    @property
    def traits(self) -> Traits:
        return ARCHITECTURES[self.architecture]

    def as_keys(self) -> dict[str, Any]:
        """The config keys that give this spec. The vocabulary size is the tokenizer's."""
        model = asdict(self)
        del model["vocab_size"]
        return dict(dotted({"data": model.pop("sample_layout"), "objective": model.pop("objective"), "model": model}))

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads
