"""Keeps apart files that each number their conversations or messages from the start.

Such ids collide at the beginnings of the files, so only those are compared. Shards of one table share no ids, and
overlapping exports share them for the same messages. Neither kind is kept apart.
"""

from collections.abc import Iterable, Iterator

from megaplato.text.message import UNTIMED, Message

COMPARED = 200  # messages of each file
_EDITED_SHARE = 0.2  # at most this fraction of the messages that two exports share have been edited


def id_collisions(beginnings: Iterable[list[Message]]) -> Iterator[bool]:
    """Yields, for each file's first messages, whether they reuse an earlier file's ids for different content."""
    earlier: dict[int, int] = {}
    for beginning in beginnings:
        own = _contents(beginning)
        shared = own.keys() & earlier.keys()
        different = sum(own[key] != earlier[key] for key in shared)
        parents = {hash((each.split, each.thread, each.parent)) for each in beginning}
        answered = (parents - own.keys()) & earlier.keys()  # a file that answers earlier ones continues them
        yield different > _EDITED_SHARE * len(shared) and different > len(answered)
        for key, content in own.items():
            earlier.setdefault(key, content)


def _contents(beginning: list[Message]) -> dict[int, int]:
    """Maps the hash of each message's split, thread and id to the hash of its speaker and text."""
    written = [each for each in beginning if each.text and not each.forum]  # Reddit's ids are globally unique
    contents = {hash((each.split, each.thread, each.id)): hash((each.speaker, each.text)) for each in written}
    if written and written[0].order == UNTIMED:  # such a table may have no ids but those of its conversations
        contents[hash((written[0].split, written[0].thread))] = hash((written[0].speaker, written[0].text))
    return contents


def set_apart(message: Message, file_number: int) -> None:
    """Gives the message a thread, or else ids, that no other file has."""
    suffix = f" (file {file_number + 1})"
    if message.thread:
        message.thread += suffix
    else:
        message.id += suffix
        message.parent = message.parent and message.parent + suffix
