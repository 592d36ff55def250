"""Train PLATO dialogue models in PyTorch. `Chatbot` is the one public name; every module here is internal."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megaplato.inference.chatbot import Chatbot

__all__ = ["Chatbot"]


def __getattr__(name: str) -> Any:
    """Imports `Chatbot` lazily, since the command's --help must not wait for torch."""
    if name != "Chatbot":
        raise AttributeError(f"module 'megaplato' has no attribute {name!r}")
    if sys.platform == "win32":
        raise ImportError("On Windows, megaplato needs WSL.")
    from megaplato.inference.chatbot import Chatbot

    return Chatbot
