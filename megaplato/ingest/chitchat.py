"""The quick start's corpus: the Chit-Chat Challenge conversations (Myers, Etchart and Fulda, 2020; MIT licence)."""

import json
from collections.abc import Iterator
from importlib.resources import files

from megaplato.text.message import Message

VOCAB_SIZE = 4000
# It holds out the 5% of the chats, 177, that have the lowest hashes. Every quick-start run was trained on that corpus,
# and would not resume on another.
VALID_SHARE = 0.05726
_LONGEST_REPLY = 55  # characters, which is about 16 tokens


def read_chitchat() -> Iterator[Message]:
    """The chats between two people. Each run of messages from one of them becomes one message.

    Only short turns are replies to learn: a model that trains for minutes on long ones ignores the context.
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
