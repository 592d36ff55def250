"""The public Python interface."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.responder import Responder

Turns = Sequence[str | tuple[str, str]]
_PERSONA = "your persona: "  # as PLATO-2 was taught to read it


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
        """From a model folder, a run folder or a checkpoint. The keywords are the options of `megaplato chat`."""
        judge = None if ranker is None else Path(ranker).expanduser()
        return cls(Responder.open(Path(path).expanduser(), judge, device, dtype, **decoding))

    def reply(
        self, turns: Turns, *, speaker: str | None = None, persona: Sequence[str] = (), knowledge: Sequence[str] = ()
    ) -> str:
        """The next turn, as said by `speaker`.

        `turns` are oldest first: texts, if two people alternate, or (speaker, text) pairs.
        """
        return self.candidates(turns, speaker=speaker, persona=persona, knowledge=knowledge)[0][0]

    def candidates(
        self, turns: Turns, *, speaker: str | None = None, persona: Sequence[str] = (), knowledge: Sequence[str] = ()
    ) -> list[tuple[str, float]]:
        """Every reply that `reply` would choose from, with its score, best first."""
        (found,) = self._responder.candidates([request_for(turns, speaker, persona, knowledge)])
        return sorted(((candidate.text, candidate.score) for candidate in found), key=lambda pair: -pair[1])


def request_for(turns: Turns, speaker: str | None, persona: Sequence[str], knowledge: Sequence[str]) -> Utterance:
    last = None
    for turn in _listed(turns):
        name, text = turn if isinstance(turn, tuple | list) and len(turn) == 2 else (None, turn)
        last = Utterance(_encodable(text), last, name)
    if last is None:
        raise UserError("A dialogue needs at least one turn to reply to.")
    traits = [_encodable(trait).removeprefix(_PERSONA) for trait in _listed(persona)]
    facts = [_encodable(fact) for fact in _listed(knowledge)]
    preamble = (*(_PERSONA + trait for trait in traits), *facts)
    return Utterance("", last, speaker, knowledge=(*traits, *facts), preamble=preamble)


def _listed(items: Sequence[Any]) -> Sequence[Any]:
    return [items] if isinstance(items, str) else items


def _encodable(text: object) -> str:
    """Bytes that are not text arrive from a terminal as lone surrogates, which no tokenizer takes."""
    if not isinstance(text, str):
        raise TypeError(f"A turn is a string or a (speaker, text) pair, and a sentence is a string; not {text!r:.60}.")
    return text.encode(errors="replace").decode()
