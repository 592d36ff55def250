"""Turns dialogues that have no ids, whole or as context/response pairs, into threads of messages."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator

from megaplato.ingest.containers.file import Line, Record
from megaplato.text.message import UNTIMED, Message

_REMEMBERED = 200_000  # ids of rated dialogues


def utterance(
    text: str, origin: Line | Record, speaker: str | None = None, *, target: bool = True, role: int | None = None
) -> Message:
    """Returns a message that has no place in a thread yet."""
    split = origin.split if isinstance(origin, Record) else None
    return Message("", "", None, speaker, text.strip(), target=target, role=role, split=split, source=origin.source)


def threads_of_dialogues(dialogues: Iterable[list[Message]], merge_turns: bool | None = False) -> Iterator[Message]:
    """Makes a thread of each dialogue. A message with no id answers the one before; one with an id keeps its parent."""
    families = _SiblingGrouper()
    for number, dialogue in enumerate(dialogues, 1):
        if dialogue[-1].is_rated and not dialogue[0].id:
            yield from families.place(dialogue)
            continue
        may_merge = merge_turns and not dialogue[0].id
        for message in _thread(number, [dialogue]):
            if may_merge:
                message.order = UNTIMED  # sends it through `ordering`, which merges turns
            yield message


def threads_of_pairs(rows: Iterable[list[Message]]) -> Iterator[Message]:
    """Makes threads of rows, each of which is the turns of a context and then its response.

    Such files often repeat the dialogue so far in each row. Those rows become one thread, so that a split by thread
    cannot validate on a reply that training saw as context. From the first rated row on, rows with the same context
    share it too.
    """
    chains: list[list[Message]] = []  # of the current thread; in each, a message answers the one before
    number = 1
    families = None
    for row in rows:
        if chains and (row[-1].is_rated or not _continues(row, chains[-1])):
            yield from _thread(number, chains)
            chains = []
            number += 1
        if row[0].id:  # it has a rejected answer, and is a tree already
            yield from _thread(number, [row])
            number += 1
        elif families or row[-1].is_rated:
            families = families or _SiblingGrouper()
            yield from families.place(row)
        elif chains and all(old.role == new.role for old, new in zip(chains[-1], row, strict=False)):
            chains[-1] += row[len(chains[-1]) :]
        else:
            chains.append(row)  # given roles are relative to each row's responder, so it needs its own copy
    yield from _thread(number, chains)


def _continues(row: list[Message], chain: list[Message]) -> bool:
    """Returns whether the row repeats the whole chain, and goes on."""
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
            yield _named(message, depth)


def _named(message: Message, depth: int) -> Message:
    if not message.speaker:
        message.speaker = "AB"[depth % 2] if message.role is None else f"role {message.role}"
    return message


class _SiblingGrouper:
    """Makes siblings of the rated replies to the same context, wherever they are in the files.

    A message's id is a hash of the dialogue up to it, and a thread is named by the id of a context's last turn. So
    little needs to be remembered: the contexts that went on in an earlier thread, and those that `linking` has had.
    """

    def __init__(self) -> None:
        self._seen: Counter[tuple[str, str]] = Counter()  # by thread and id
        self._threads: dict[str, str] = {}  # by the id of a context's last turn
        self._thread = ""
        self._last: list[str] = []  # the texts of the dialogue before. One that goes on from it stays in its thread

    def place(self, dialogue: list[Message]) -> Iterator[Message]:
        """Yields the dialogue's last message, and those before it that have not been given yet."""
        prompt = json.dumps([dialogue[-1].knowledge, dialogue[-1].tools])
        digest = hashlib.blake2b(prompt.encode(), digest_size=8)
        ids = []
        for depth, message in enumerate(dialogue):
            digest.update(_named(message, depth).to_json().encode())
            ids.append(digest.hexdigest())
        context = ids[:-1] or ids
        said = [prompt, *(message.text for message in dialogue)]
        goes_on = len(said) > len(self._last) > 0 and said[: len(self._last)] == self._last
        if not goes_on and said[:-1] != self._last[:-1]:
            self._thread = context[-1]
        self._thread = self._threads.setdefault(context[-1], self._thread)
        self._last = said
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
            self._threads.clear()
        for message, id_, parent in zip(dialogue, ids, [None, *ids], strict=False):
            repeats = self._seen[self._thread, id_]
            self._seen[self._thread, id_] += 1
            if not repeats or message is dialogue[-1]:
                message.thread, message.parent = self._thread, parent
                message.id = f"{id_}-{repeats}" if repeats else id_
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
