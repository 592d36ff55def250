"""The public Python interface."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.responder import Candidate, Responder
from megaplato.inference.settings import Inference
from megaplato.storage.locate import open_model
from megaplato.text.tokenizers.chat import ASSISTANT, USER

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
        ranker_path = None if ranker is None else Path(ranker).expanduser()
        inference = Inference(ranker_path, str(device) if device else None, dtype, decoding)
        return cls(inference.responder(open_model(Path(path).expanduser())))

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
        request = request_for(turns, speaker, persona, knowledge, self._responder.usual_speaker)
        (found,) = self._responder.candidates([request])
        return sorted(found, key=lambda candidate: -candidate.score)


def request_for(
    turns: Turns, speaker: str | None, persona: Sequence[str], knowledge: Sequence[str], usual: str | None = None
) -> Utterance:
    """The reply that is to be written, from the arguments of `Chatbot.reply`.

    `usual` is whom a model that shows names speaks as, unless `speaker` says otherwise.
    """
    last = None
    for turn in _listed(turns):
        if isinstance(turn, dict):
            speaker = speaker or ASSISTANT
            if turn.get("role") == "system":
                knowledge = [*_listed(knowledge), _encodable(turn.get("content"))]
            else:
                name = turn.get("name") if usual else None
                last = Utterance(_encodable(turn.get("content")), last, name or turn.get("role"))
        elif isinstance(turn, tuple) and len(turn) == 2:
            name, text = turn
            last = Utterance(_encodable(text), last, name)
        else:
            last = Utterance(_encodable(turn), last)
    if last is None:
        raise UserError("A dialogue needs at least one turn to reply to.")
    traits = [_encodable(trait).removeprefix(_PERSONA) for trait in _listed(persona)]
    facts = [_encodable(fact) for fact in _listed(knowledge)]
    preamble = (*(_PERSONA + trait for trait in traits), *facts)
    request = Utterance("", last, speaker, knowledge=(*traits, *facts), preamble=preamble)
    if usual:
        _name_the_assistant(request, usual)
    return request


def _name_the_assistant(request: Utterance, usual: str) -> None:
    """Gives the responder's name to the assistant's turns, and to every other one of those that have no speaker."""
    request.speaker = usual if request.speaker in (None, ASSISTANT) else _encodable(request.speaker)
    for distance, turn in enumerate(request.history(), 1):
        if turn.speaker is None:
            turn.speaker = USER if distance % 2 else request.speaker
        else:
            turn.speaker = request.speaker if turn.speaker == ASSISTANT else _encodable(str(turn.speaker))


def _listed(items: Sequence[Any]) -> Sequence[Any]:
    """One item may be given in place of a list, and None in place of an empty one."""
    return [items] if isinstance(items, str | dict) else items or ()


def _encodable(text: object) -> str:
    """Bytes that are not text arrive from a terminal as lone surrogates, which no tokenizer takes."""
    if not isinstance(text, str):
        raise TypeError(f"A turn is a string or a (speaker, text) tuple, and a sentence is a string; not {text!r:.60}.")
    return text.encode(errors="replace").decode()
