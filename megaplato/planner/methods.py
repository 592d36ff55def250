"""The fine-tuning methods: training all weights, or LoRA on a base in 16, 8 or 4 bits."""

from collections.abc import Iterator
from contextlib import suppress

from megaplato.config import LoraConfig
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec

BASES = "bf16", "int8", "nf4"  # the most exact first


def lighter_specs(spec: ModelSpec) -> Iterator[ModelSpec]:
    """Yields the same model under each method that needs less memory than its own, if it can have LoRA."""
    smaller = BASES[BASES.index(spec.lora.base) + 1 :] if spec.lora.base else BASES
    with suppress(UserError):  # raised for an architecture that only our own backbone has
        for base in smaller if spec.style.is_templated else ():
            yield spec.with_lora(LoraConfig(base=base))


def keys_of(lora: LoraConfig) -> str:
    """Returns the config overrides that select this method."""
    return f"lora.rank={lora.rank} lora.base={lora.base}" if lora.rank else "lora.rank=0"


def name_of(lora: LoraConfig) -> str:
    return f"LoRA on {lora.base}" if lora.rank else "all weights"
