"""Turns dialogues that have no ids, whole or as context/response pairs, into threads of messages."""

import hashlib
from collections.abc import Iterable, Iterator

from megaplato.ingest.containers.file import Line, Record
from megaplato.text.message import UNTIMED, Message


def utterance(
    text: str, origin: Line | Record, speaker: str | None = None, *, target: bool = True, role: int | None = None
) -> Message:
    """A message that has no place in a thread yet."""
    split = origin.split if isinstance(origin, Record) else None
    return Message("", "", None, speaker, text.strip(), target=target, role=role, split=split, source=origin.source)


def threads_of_dialogues(dialogues: Iterable[list[Message]], merge_turns: bool | None = False) -> Iterator[Message]:
    """Makes a thread of each dialogue. A message with no id answers the one before; one with an id keeps its parent."""
    for number, dialogue in enumerate(dialogues, 1):
        may_merge = merge_turns and not dialogue[0].id
        for message in _thread(number, [dialogue]):
            if may_merge:
                message.order = UNTIMED  # sends it through `ordering`, which merges turns
            yield message


def threads_of_pairs(rows: Iterable[list[Message]]) -> Iterator[Message]:
    """Makes threads of rows, each of which is the turns of a context and then its response.

    Such files often repeat the dialogue so far in each row. Those rows become one thread, so that a split by thread
    cannot validate on a reply that training saw as context.
    """
    chains: list[list[Message]] = []  # of the current thread; in each, a message answers the one before
    number = 1
    for row in rows:
        if chains and not _continues(row, chains[-1]):
            yield from _thread(number, chains)
            chains = []
            number += 1
        if chains and all(old.role == new.role for old, new in zip(chains[-1], row, strict=False)):
            chains[-1] += row[len(chains[-1]) :]
        else:
            chains.append(row)  # given roles are relative to each row's responder, so it needs its own copy
    yield from _thread(number, chains)


def _continues(row: list[Message], chain: list[Message]) -> bool:
    """Whether the row repeats the whole chain, and goes on."""
    pairs = zip(chain, row, strict=False)
    return len(row) > len(chain) and all((old.text, old.split) == (new.text, new.split) for old, new in pairs)


def _thread(number: int, chains: list[list[Message]]) -> Iterator[Message]:
    """Gives the chains' messages a thread, and ids, parents and speakers where they have none."""
    thread = f"{number}-{_content_hash(chains)}"
    count = 0
    for chain in chains:
        for depth, message in enumerate(chain):
            count += 1
            if not message.id:
                message.id = str(count)
                message.parent = str(count - 1) if depth else None
            message.thread = thread
            if not message.speaker:
                message.speaker = "AB"[depth % 2] if message.role is None else f"role {message.role}"
            yield message


def _content_hash(chains: list[list[Message]]) -> str:
    """Keeps the threads of different files apart, whatever the files are called."""
    digest = hashlib.blake2b(digest_size=4)
    separator = b""
    for chain in chains:
        for message in chain:  # one at a time, since each may repeat a long system prompt
            digest.update(separator + message.to_json().encode())
            separator = b"\n"
    return digest.hexdigest()
