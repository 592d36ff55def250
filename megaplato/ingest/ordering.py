"""Gives a thread and a parent to each loose message, which is one that its file leaves without one of them.

A messenger's log, or a table with times or turn numbers, gives each message an `order`. Its threads are sorted, and
`chaining.py` gives each message its parent. `bursts.py` then joins what one speaker sends in a row.

A table with parents but no thread column leaves `thread` empty. There, each tree becomes a thread.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from megaplato.ingest import duplicates
from megaplato.ingest.bursts import merged
from megaplato.ingest.chaining import chained
from megaplato.ingest.database import Database, database
from megaplato.ingest.formats.roles import ASKS
from megaplato.ingest.linking import find_roots, link
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.spool import FILE_SHIFT
from megaplato.text.message import UNTIMED, Message

# Threads come in the order of their first rows. In a thread, messages go by time or else by file, then by turn and row.
_ORDER = f"""first, "order", if(isinf("order"), row >> {FILE_SHIFT}, 0), turn, row"""
_TO_ORDER = 'FROM spooled WHERE "order" IS NOT NULL'
_WITH_FIRST = f"""({_TO_ORDER}) AS own JOIN (
    SELECT split AS its_split, thread AS its_thread, min(row) AS first {_TO_ORDER} GROUP BY split, thread
) ON thread = its_thread AND split IS NOT DISTINCT FROM its_split"""
_SORTED = f"SELECT own.* FROM {_WITH_FIRST} WHERE row NOT IN (FROM copied_rows) ORDER BY {_ORDER}"
_IS_IN_ORDER = f"""
SELECT bool_and(follows) FROM (SELECT row > lag(row) OVER (ORDER BY {_ORDER}) AS follows FROM {_WITH_FIRST})
"""
# Each message with its root's id as its thread. A repeat joins the thread of the first message that had its id.
_WITH_THREADS = """
SELECT own.* REPLACE (root.id AS thread) FROM everything AS own
LEFT JOIN repeats USING (row) JOIN tops ON tops.row = coalesce(repeats.first, own.row)
JOIN everything AS root ON root.row = tops.top
ORDER BY own.row
"""


def ordered(spools: Sequence[Path], scratch: Path, reading: ReadOptions, notes: Notes) -> Iterator[Message]:
    """Yields the spooled messages, each with a thread and a parent."""
    with database(scratch / "ordering.duckdb", spools) as db:
        duplicates.find_copied_chains(db)
        ((copied, first),) = db.run("SELECT count(*), min(row) FROM copied_rows")
        if copied:
            notes.add(duplicates.NOTE, db.source_of(first), copied)
        quoted = {id_ for (id_,) in db.run('SELECT DISTINCT parent FROM spooled WHERE "order" IS NOT NULL')}
        # Most exports are in order already, and sorting their texts would take the most memory of any step.
        query = _TO_ORDER if db.value(_IS_IN_ORDER) and not copied else _SORTED
        for _, thread in groupby(db.messages(query), key=lambda found: _conversation(*found)):
            messages = _with_system_prompt(_without_repeats(thread, notes), reading)
            messages = chained(messages, quoted, reading.session_gap, notes)
            yield from map(_settled, messages if reading.merge_turns is False else merged(messages, reading, notes))
        if db.value('SELECT bool_or("order" IS NULL) FROM spooled'):
            yield from _in_threads(db, reading)


def _settled(message: Message) -> Message:
    """Returns a chained message without the fields that only a loose one has."""
    message.order, message.turn = None, 0
    message.is_from_messenger = message.is_aside = False
    return message


def _conversation(row: int, message: Message) -> tuple[object, ...]:
    """Returns a key to group by. Two files may both have a conversation 1, so only timed ones span files."""
    file = row >> FILE_SHIFT if message.order == UNTIMED else None
    return message.split, message.thread, file


def _without_repeats(thread: Iterable[tuple[int, Message]], notes: Notes) -> Iterator[Message]:
    """Yields the messages without the duplicates that overlapping exports produce.

    A duplicate has the speaker and text of an earlier message, and either its id or, in another file, its time. In a
    messenger's export the id is enough, since the message may have been edited.
    """
    seen_ids: set[int] = set()
    time = None
    files: dict[int, int] = {}  # of the messages at this time, the first file to have each
    for row, message in thread:
        file = row >> FILE_SHIFT
        by_id = hash(message.id if message.is_from_messenger else (message.id, message.speaker, message.text))
        if message.order != time:
            time = message.order
            files.clear()
        if by_id in seen_ids or files.setdefault(hash((message.speaker, message.text)), file) != file:
            notes.add_routine("row(s) repeat an earlier one, and are kept once", message.source)
        else:
            seen_ids.add(by_id)
            yield message


def _with_system_prompt(messages: Iterable[Message], reading: ReadOptions) -> Iterator[Message]:
    """Turns the system messages that open a thread into its system prompt. A later one may be a notice, and stays."""
    prompts: tuple[str, ...] = ()
    has_begun = False
    for message in messages:
        if not has_begun and message.speaker == "system":
            if prompt := message.text.strip():
                prompts += (prompt if reading.strips_texts else message.text,)
            continue
        has_begun = True
        if message.speaker not in ASKS:
            message.knowledge = prompts + message.knowledge
        yield message


def _in_threads(db: Database, reading: ReadOptions) -> Iterator[Message]:
    """Gives each message that has no order the id of its root as its thread."""
    # `link` is shown only those messages, and a dot hides the blank ones from it. A reply to a blank message thus stays
    # in its thread, and `prepare` can later say why it became a root.
    db.run("ALTER VIEW spooled RENAME TO everything")
    db.run("""CREATE VIEW spooled AS SELECT * REPLACE (text || '.' AS text) FROM everything WHERE "order" IS NULL""")
    link(db, reading.skip_malformed)
    find_roots(db, "SELECT row, parent FROM messages")
    return (message for _, message in db.messages(_WITH_THREADS))
