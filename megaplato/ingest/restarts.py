"""Keeps apart files that each number their conversations or messages from the start.

Such ids collide at the beginnings of the files, so only those are compared. Shards of one table share no ids, and
overlapping exports share them for the same messages. Neither kind is kept apart.
"""

from collections.abc import Iterable, Iterator

from megaplato.text.message import UNTIMED, Message

COMPARED = 200  # messages of each file
_EDITED_SHARE = 0.2  # at most this fraction of the messages that two exports share have been edited


def restarts(openings: Iterable[list[Message]]) -> Iterator[bool]:
    """Yields, for each file's first messages, whether they reuse an earlier file's ids for different content."""
    earlier: dict[int, int] = {}
    for opening in openings:
        own = _contents(opening)
        shared = own.keys() & earlier.keys()
        different = sum(own[key] != earlier[key] for key in shared)
        parents = {hash((each.split, each.thread, each.parent)) for each in opening}
        answered = (parents - own.keys()) & earlier.keys()  # a file that answers earlier ones continues them
        yield different > _EDITED_SHARE * len(shared) and different > len(answered)
        for key, content in own.items():
            earlier.setdefault(key, content)


def _contents(opening: list[Message]) -> dict[int, int]:
    """Maps the hash of each message's split, thread and id to the hash of its speaker and text."""
    said = [each for each in opening if each.text and not each.forum]  # Reddit's ids are globally unique
    contents = {hash((each.split, each.thread, each.id)): hash((each.speaker, each.text)) for each in said}
    if said and said[0].order == UNTIMED:  # such a table may have no ids but those of its conversations
        contents[hash((said[0].split, said[0].thread))] = hash((said[0].speaker, said[0].text))
    return contents


def set_apart(message: Message, file_number: int) -> None:
    """Gives the message a thread, or else ids, that no other file has."""
    suffix = f" (file {file_number + 1})"
    if message.thread:
        message.thread += suffix
    else:
        message.id += suffix
        message.parent = message.parent and message.parent + suffix
