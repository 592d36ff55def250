"""The public Python interface."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.responder import Candidate, Responder

Turns = Sequence[str | tuple[str, str] | dict[str, str]]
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
        """From a model folder, a run folder or a checkpoint. docs/inference.md lists the `decoding` options."""
        judge = None if ranker is None else Path(ranker).expanduser()
        return cls(Responder.open(Path(path).expanduser(), judge, device and str(device), dtype, **decoding))

    def reply(
        self, turns: Turns, *, speaker: str | None = None, persona: Sequence[str] = (), knowledge: Sequence[str] = ()
    ) -> str:
        """The next turn, as said by `speaker`.

        `turns` are oldest first: texts, if two people alternate, or (speaker, text) tuples, or {"role", "content"}.
        """
        return self.candidates(turns, speaker=speaker, persona=persona, knowledge=knowledge)[0].text

    def candidates(
        self, turns: Turns, *, speaker: str | None = None, persona: Sequence[str] = (), knowledge: Sequence[str] = ()
    ) -> list[Candidate]:
        """Every reply that `reply` would choose from, best first."""
        (found,) = self._responder.candidates([request_for(turns, speaker, persona, knowledge)])
        return sorted(found, key=lambda candidate: -candidate.score)


def request_for(turns: Turns, speaker: str | None, persona: Sequence[str], knowledge: Sequence[str]) -> Utterance:
    last = None
    for turn in _listed(turns):
        pair = (turn.get("role"), turn.get("content")) if isinstance(turn, dict) else turn
        name, text = pair if isinstance(pair, tuple) and len(pair) == 2 else (None, pair)
        if isinstance(turn, dict) and name == "system":
            knowledge = [*_listed(knowledge), text]
        else:
            last = Utterance(_encodable(text), last, name)
        speaker = speaker or ("assistant" if isinstance(turn, dict) else None)
    if last is None:
        raise UserError("A dialogue needs at least one turn to reply to.")
    traits = [_encodable(trait).removeprefix(_PERSONA) for trait in _listed(persona)]
    facts = [_encodable(fact) for fact in _listed(knowledge)]
    preamble = (*(_PERSONA + trait for trait in traits), *facts)
    return Utterance("", last, speaker, knowledge=(*traits, *facts), preamble=preamble)


def _listed(items: Sequence[Any]) -> Sequence[Any]:
    return [items] if isinstance(items, str | dict) else items or ()


def _encodable(text: object) -> str:
    """Bytes that are not text arrive from a terminal as lone surrogates, which no tokenizer takes."""
    if not isinstance(text, str):
        raise TypeError(f"A turn is a string or a (speaker, text) tuple, and a sentence is a string; not {text!r:.60}.")
    return text.encode(errors="replace").decode()
