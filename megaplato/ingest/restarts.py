"""Keeps apart files that each number their conversations or messages from the start.

Ids that restart meet at the beginnings of files, so only those are compared. Shards of one table share no ids, and
overlapping exports share them for the same messages. Both stay together.
"""

from collections.abc import Iterable
from itertools import islice

from megaplato.text.message import UNTIMED, Message

_COMPARED = 200  # messages of each file
_EDITED_SHARE = 0.2  # of the messages that two exports share, at most so many differ


class Restarts:
    """Is shown each file in turn."""

    def __init__(self) -> None:
        self._seen: dict[int, int] = {}  # hashes: of what names a message, and of what it says

    def is_restart(self, messages: Iterable[Message]) -> bool:
        """Whether this file gives other messages the ids of earlier files."""
        own: dict[int, int] = {}
        for message in islice(messages, _COMPARED):
            if message.forum:  # Reddit's ids are unique in the world
                return False
            content = hash((message.speaker, message.text))
            own.setdefault(hash((message.split, message.thread, message.id)), content)
            if message.order == UNTIMED:  # with no times, a conversation does not go on in another file
                own.setdefault(hash((message.split, message.thread)), content)
        shared = own.keys() & self._seen.keys()
        different = sum(own[key] != self._seen[key] for key in shared)
        for key, content in own.items():
            self._seen.setdefault(key, content)
        return different > _EDITED_SHARE * len(shared)


def set_apart(message: Message, file_number: int) -> None:
    """Gives the message a thread, or else ids, that no other file has."""
    suffix = f" (file {file_number + 1})"
    if message.thread:
        message.thread += suffix
    else:
        message.id += suffix
        message.parent = message.parent and message.parent + suffix
