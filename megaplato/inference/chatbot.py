"""The public Python interface."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from megaplato.inference.drafts import Draft
from megaplato.inference.requests import Turns, request_for
from megaplato.inference.responder import Candidate, Responder, best
from megaplato.inference.settings import Inference
from megaplato.storage.locate import open_model


class Chatbot:
    """A trained model to talk to. It keeps no history: each call takes the whole dialogue."""

    def __init__(self, responder: Responder) -> None:
        """Internal. Use `load`."""
        self._responder = responder

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        ranker: str | os.PathLike[str] | None = None,
        device: str | None = None,
        dtype: str | None = None,
        **decoding: Any,
    ) -> Self:
        """From a model folder, a run folder or a checkpoint. docs/inference.md lists the `decoding` options."""
        ranker_path = None if ranker is None else Path(ranker).expanduser()
        inference = Inference(ranker_path, str(device) if device else None, dtype, decoding)
        return cls(inference.responder(open_model(Path(path).expanduser())))

    def reply(
        self, turns: Turns, *, speaker: str | None = None, persona: Sequence[str] = (), knowledge: Sequence[str] = ()
    ) -> str:
        """The next turn, as said by `speaker`.

        `turns` are oldest first: texts, if two people alternate, or (speaker, text) tuples, or OpenAI's messages.
        """
        return self.candidates(turns, speaker=speaker, persona=persona, knowledge=knowledge)[0].text

    def candidates(
        self, turns: Turns, *, speaker: str | None = None, persona: Sequence[str] = (), knowledge: Sequence[str] = ()
    ) -> list[Candidate]:
        """Every reply that `reply` would choose from, best first."""
        request = request_for(turns, speaker, persona, knowledge, self._responder.usual_speaker)
        (found,) = self._responder.candidates([request])
        return sorted(found, key=lambda candidate: -candidate.score)

    def stream(
        self, turns: Turns, *, speaker: str | None = None, persona: Sequence[str] = (), knowledge: Sequence[str] = ()
    ) -> Iterator[str]:
        """The text of `reply`, in parts as it is written. Where candidates are ranked, the best comes as one part."""
        request = request_for(turns, speaker, persona, knowledge, self._responder.usual_speaker)
        return Draft(self._responder, request).stream()

    def replies(
        self,
        dialogues: Iterable[Turns],
        *,
        speaker: str | None = None,
        persona: Sequence[str] = (),
        knowledge: Sequence[str] = (),
    ) -> list[str]:
        """The `reply` to each of `dialogues`. They are written together, which is faster than one by one."""
        dialogues = list(dialogues)
        if any(isinstance(turns, str | dict) for turns in dialogues):
            raise TypeError('`replies` takes a list of dialogues, as in [["Hi!"], ["Bye"]]. For one, use `reply`.')
        usual = self._responder.usual_speaker
        requests = [request_for(turns, speaker, persona, knowledge, usual) for turns in dialogues]
        return [best(found).text for found in self._responder.candidates(requests)]
