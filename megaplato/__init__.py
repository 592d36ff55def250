"""Train PLATO dialogue models in PyTorch. `Chatbot` is the one public name; every module here is internal."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megaplato.inference.chatbot import Chatbot

__all__ = ["Chatbot"]


def __getattr__(name: str) -> Any:
    """Lazily, since the command's --help must not wait for torch."""
    if name != "Chatbot":
        raise AttributeError(f"module 'megaplato' has no attribute {name!r}")
    from megaplato.inference.chatbot import Chatbot

    return Chatbot
