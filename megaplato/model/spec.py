from dataclasses import dataclass, replace
from typing import Any, Self

from megaplato.config import ModelConfig, SampleLayout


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
    layout: SampleLayout

    @classmethod
    def of(cls, model: ModelConfig, layout: SampleLayout, vocab_size: int) -> Self:
        return cls(
            layers=model.layers,
            hidden=model.hidden,
            heads=model.heads,
            ffn=model.ffn or 4 * model.hidden,
            vocab_size=vocab_size,
            positions=model.positions or layout.longest,
            types=model.types or (3 if layout.max_knowledge else 2),
            roles=model.roles,
            layout=layout,
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), layout=SampleLayout(**fields["layout"]))

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads
