"""Reads the bundled example data: the Chit-Chat Challenge (Myers, Etchart and Fulda, 2020; MIT licence)."""

import json
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from itertools import groupby, islice
from operator import attrgetter

from megaplato.text.message import Message

VOCAB_SIZE = 4000
VALID_SHARE = 0.05726  # which holds out exactly 5% of the chats
_LONGEST_REPLY = 55  # characters, which is about 16 tokens
# Fine-tuning on this much data takes a laptop a few minutes.
_EXAMPLE_CHATS = 40
_EXAMPLE_TURNS = 8
_LONGEST_EXAMPLE_TURN = 120  # characters


def read_chitchat() -> Iterator[Message]:
    """Yields the messages of the two-person chats, with each run of one speaker's messages joined into one.

    Only short turns are trained on: a model that trains for minutes on long ones ignores the context.
    """
    chats = json.loads(files("chitchat_dataset").joinpath("dataset.json").read_bytes())
    for thread, chat in chats.items():
        turns = [(turn[0]["sender"], " ".join(each["text"] for each in turn).split()) for turn in chat["messages"]]
        said = [(speaker, " ".join(words)) for speaker, words in turns if words]
        if len({speaker for speaker, _ in said}) == 2:
            for number, (speaker, text) in enumerate(said):
                yield Message(
                    thread=thread,
                    id=str(number),
                    parent=str(number - 1) if number else None,
                    speaker=speaker,
                    text=text,
                    target=len(text) <= _LONGEST_REPLY,
                    source=f"chat {thread}",
                )


def example_chats() -> Iterator[Message]:
    """Yields the first turns of a few chats, all of them targets. The speakers, whose ids are long, become A and B."""
    openings = (list(islice(chat, _EXAMPLE_TURNS)) for _, chat in groupby(read_chitchat(), attrgetter("thread")))
    short = (
        turns
        for turns in openings
        if len(turns) == _EXAMPLE_TURNS and all(len(turn.text) <= _LONGEST_EXAMPLE_TURN for turn in turns)
    )
    for number, turns in enumerate(islice(short, _EXAMPLE_CHATS), 1):
        for turn in turns:
            speaker = "A" if turn.speaker == turns[0].speaker else "B"
            yield replace(turn, thread=str(number), speaker=speaker, target=True)
