"""Lets a model talk to itself."""

from collections.abc import Sequence

from megaplato.inference.requests import request_for
from megaplato.inference.responder import Responder, best
from megaplato.text.message import Message


def self_chats(responder: Responder, openings: Sequence[str], rounds: int) -> list[list[Message]]:
    """Returns a dialogue between speakers A and B for each opening. Each round adds two turns."""
    dialogues = [[opening] for opening in openings]
    for _ in range(2 * rounds):
        requests = [request_for(turns, None, (), (), responder.usual_speaker) for turns in dialogues]
        for turns, found in zip(dialogues, responder.candidates(requests), strict=True):
            turns.append(best(found).text)
    return [_as_thread(str(number), turns) for number, turns in enumerate(dialogues, 1)]


def _as_thread(thread: str, turns: list[str]) -> list[Message]:
    return [
        Message(thread, id=str(number + 1), parent=str(number) if number else None, speaker="AB"[number % 2], text=text)
        for number, text in enumerate(turns)
    ]
