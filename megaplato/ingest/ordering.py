"""Gives parents to the messages of tables that have only an order, and threads to those that have only parents."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from megaplato.ingest.database import FILE_SHIFT, Database, database
from megaplato.ingest.linking import climb, link
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import Reading
from megaplato.text.message import UNTIMED, Message

_IN_ORDER = f"""
FROM spooled WHERE "order" IS NOT NULL
ORDER BY min(row) OVER (PARTITION BY split, thread), "order", if(isinf("order"), row >> {FILE_SHIFT}, 0), turn, row
"""
# A repeat goes where its first went.
_WITH_THREADS = """
SELECT own.* REPLACE (root.id AS thread) FROM everything AS own
LEFT JOIN repeats USING (row) JOIN tops ON tops.row = coalesce(repeats.first, own.row)
JOIN everything AS root ON root.row = tops.top
ORDER BY own.row
"""


def ordered(spools: Sequence[Path], scratch: Path, reading: Reading, notes: Notes) -> Iterator[Message]:
    with database(scratch / "ordering.duckdb", spools) as db:
        # Files that number their conversations alike need not continue each other. With times, they do.
        for _, thread in groupby(db.messages(_IN_ORDER), key=lambda found: _conversation(*found)):
            messages = _without_repeats(thread, notes)
            yield from _chained(_merged(messages, notes) if reading.merge_turns else messages)
        if db.value('SELECT bool_or("order" IS NULL) FROM spooled'):
            yield from _in_threads(db, reading)


def _conversation(row: int, message: Message) -> tuple[object, ...]:
    return message.split, message.thread, row >> FILE_SHIFT if message.order == UNTIMED else None


def _without_repeats(thread: Iterable[tuple[int, Message]], notes: Notes) -> Iterator[Message]:
    """Exports overlap. A repeat has the same id or, in another file, the same time."""
    files: dict[int, int] = {}
    for row, message in thread:
        by_id, by_time = (hash((key, message.speaker, message.text)) for key in (message.id, message.order))
        if by_id in files or files.setdefault(by_time, row >> FILE_SHIFT) != row >> FILE_SHIFT:
            notes.add("row(s) repeat an earlier one, and are kept once", message.source)
        else:
            files[by_id] = row >> FILE_SHIFT
            yield message


def _merged(messages: Iterable[Message], notes: Notes) -> Iterator[Message]:
    said: list[Message] = []
    for message in messages:
        if not message.text.strip():
            yield message
            continue
        if said and (message.speaker is None or (message.speaker, message.target) != (said[0].speaker, said[0].target)):
            yield _joined(said, notes)
            said = []
        said.append(message)
    if said:
        yield _joined(said, notes)


def _joined(said: list[Message], notes: Notes) -> Message:
    first, *rest = said
    if rest:
        notes.add("message(s) are merged into the one before, from the same speaker", rest[0].source, len(rest))
        first.text = " ".join(message.text for message in said)
        first.knowledge = tuple(dict.fromkeys(sentence for message in said for sentence in message.knowledge))
    return first


def _chained(messages: Iterable[Message]) -> Iterator[Message]:
    """A message with no text, such as a picture, does not break the chain."""
    previous = None
    for message in messages:
        message.parent, message.order, message.turn = previous, None, 0
        previous = message.id if message.text.strip() else previous
        yield message


def _in_threads(db: Database, reading: Reading) -> Iterator[Message]:
    """A thread is named after its root."""
    # Links through empty messages count here, so that `prepare` can tell what became of their replies.
    db.run("ALTER VIEW spooled RENAME TO everything")
    db.run("""CREATE VIEW spooled AS SELECT * REPLACE (text || '.' AS text) FROM everything WHERE "order" IS NULL""")
    link(db, reading.skip_malformed)
    climb(db, "SELECT row, parent FROM messages")
    return (message for _, message in db.messages(_WITH_THREADS))
