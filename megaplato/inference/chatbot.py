from collections.abc import Sequence

import torch

from megaplato.data.layout import Turn, lay_out
from megaplato.errors import UserError
from megaplato.inference.decoding import sample_reply
from megaplato.model.weights import StoredModel


class Chatbot:
    def __init__(self, stored: StoredModel, top_k: int, max_tokens: int, seed: int | None) -> None:
        if stored.spec.objective.name == "coherence":
            raise UserError("This model is an evaluator: it scores replies, with `megaplato score`, and writes none.")
        self._model, self._tokenizer = stored.build(), stored.tokenizer
        self._top_k, self._max_tokens = top_k, max_tokens
        self._generator = torch.Generator()
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed % 2**63)

    def reply(self, dialogue: Sequence[str]) -> str:
        """The next turn, when two speakers alternate. Of a last turn that is too long, the model reads the end."""
        layout = self._model.spec.layout
        *earlier, last = self._tokenizer.encode(dialogue[-layout.longest :])
        room = layout.max_context + layout.max_knowledge - 2
        history = [Turn(pieces) for pieces in [last[-room:], *reversed(earlier)]]
        prompt = lay_out(history, Turn([]), [], layout, self._tokenizer)
        assert prompt is not None
        pieces = sample_reply(self._model, self._tokenizer, prompt, self._top_k, self._max_tokens, self._generator)
        return self._tokenizer.decode(pieces)
