"""The settings with which a user runs a model, from the command line or from `Chatbot.load`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the command's --help imports this file, and must not wait for torch
    from megaplato.inference.responder import Responder
    from megaplato.model.weights import StoredModel


@dataclass(frozen=True)
class InferenceSettings:
    """A user's choice of ranker, device, dtype and decoding options. Whatever is None takes its default."""

    ranker: Path | None
    device: str | None
    dtype: str | None
    decoding: dict[str, Any]  # fields of options.py's DecodingOptions

    def responder(self, model: "StoredModel") -> "Responder":
        from megaplato.inference.responder import Responder
        from megaplato.storage.locate import open_model

        ranker = open_model(self.ranker) if self.ranker else None
        return Responder.load(model, ranker, self.device, self.dtype, **self.decoding)
