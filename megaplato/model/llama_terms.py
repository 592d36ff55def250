"""Our Llama, Qwen2 and Qwen3 in transformers' terms: the names of their tensors, and their config."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass
