"""Redacts the PII in spooled messages, so that every later step sees only the replacements.

1. `searching.py` makes a table of the PII.
2. Values that the user gives to --keep, or that the thread's system prompt holds, are left as they are.
3. A value that occurs in several messages of a thread gets a surrogate, and any other a mask.
"""

import logging
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count, groupby
from operator import itemgetter

import pyarrow as pa

from megaplato.ingest.database import Database, database_of
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.privacy.passages import joined, passages_of, with_replacements
from megaplato.ingest.privacy.pii import (
    KINDS,
    PRIVATE_PREFILTER,
    PUBLIC_KINDS,
    PUBLIC_PREFILTER,
    find_pii,
    pii_in_name,
    to_ascii,
    value_of,
    without_overlaps,
)
from megaplato.ingest.privacy.searching import IN_TOOLS, THREAD, changed_tools, search, search_repeats
from megaplato.ingest.privacy.span import PiiSpan
from megaplato.ingest.privacy.surrogates import surrogate
from megaplato.ingest.spool import ListFile, decoded_extras, encoded_extras
from megaplato.text.message import Message

log = logging.getLogger(__name__)

CHANGES = pa.schema({"row": pa.int64(), "text": pa.string(), "extras": pa.string()})
_TOOLS = pa.schema({"thread": pa.uint64(), "tools_hash": pa.uint64(), "tools": pa.string()})
_NAMES = pa.schema({"speaker": pa.string(), "name": pa.string()})

# A surrogate's seed is the position at which its thread first has the value. A value in one message has none.
_SEEDED = f"""
SELECT pii.*, if(
    count(DISTINCT if(start = {IN_TOOLS}, '', '.' || id)) OVER same > 1, min([row, start]) OVER same::VARCHAR, NULL
) AS seed FROM pii JOIN (SELECT row, id FROM spooled) USING (row) WINDOW same AS (PARTITION BY thread, value)
"""
_TOOLS_BY_ROW = f"""(
SELECT row, new_tools.tools FROM (SELECT row, {THREAD} AS thread, tools_hash FROM as_read WHERE tools NOTNULL)
JOIN new_tools USING (thread, tools_hash)
)"""
# A value that recurs so often may be the user's own, such as a help desk's number.
_RECURRING = """
SELECT kind, arg_min(written, row), count(DISTINCT row) AS messages, min(row) FROM pii
WHERE kind NOT IN (SELECT unnest(?)) GROUP BY kind, value HAVING count(DISTINCT thread) >= 3 OR messages >= 5
ORDER BY messages DESC, min(row), kind LIMIT 3
"""
_SHOWN_KINDS = ("email", "phone", "iban")  # kinds that firms publish. No other kind is ever printed


def redact_spooled(db: Database, reading: ReadOptions, notes: Notes) -> None:
    """Redacts everything in `spooled` except its system prompts, and counts the changes in `notes`."""
    with_public = bool(reading.redact)
    prefilter = f"(?i){PRIVATE_PREFILTER}|{PUBLIC_PREFILTER}" if with_public else f"(?i){PRIVATE_PREFILTER}"
    kept = {value_of(kind, text) for text in reading.keep for kind in KINDS}
    search(db, prefilter, with_public)
    changes: list[str] = []
    if reading.keep or db.value("SELECT count(*) FROM pii"):
        search_repeats(db)
        _exempt_kept(db, reading.keep)
        _exempt_system_prompt_pii(db, notes)
        _suggest_keeping(db)
        db.create("pii", _SEEDED)
        db.create_from("new_texts", CHANGES, _new_texts(db, notes))
        db.create_from("new_tools", _TOOLS, _new_tools(db, with_public, notes))
        changes += "new_texts", _TOOLS_BY_ROW
    db.create_from("new_names", _NAMES, _new_names(db, prefilter, with_public, kept, notes))
    db.overlay(*changes)


def redacted_messages(messages: Iterable[Message], reading: ReadOptions) -> Iterator[Message]:
    """Yields the messages with their PII redacted. The whole stream is read before the first is yielded."""
    notes = Notes()
    with database_of(messages) as db:
        redact_spooled(db, reading, notes)
        yield from (message for _, message in db.messages("FROM spooled ORDER BY row"))
    notes.log_all()


def _exempt_kept(db: Database, keep: Sequence[str]) -> None:
    for text in keep:
        values = [value_of(kind, text) for kind in KINDS]
        exempting = "DELETE FROM pii WHERE (kind, value) IN (SELECT (unnest(?), unnest(?)))"
        if not db.value(exempting, list(KINDS), values):
            log.warning("--keep %s matches no personal data found in the texts.", shlex.quote(text))


def _exempt_system_prompt_pii(db: Database, notes: Notes) -> None:
    """Leaves PII that the thread's system prompt has too: the prompt is not redacted, so its copies must not be."""

    @lru_cache(8)
    def prompt_at(address: str) -> tuple[str, set[str]]:
        text = to_ascii("\n".join(db.list_at(address)))
        return text, {value_of(span.kind, text[span.start : span.end]) for span in find_pii(text)}

    def is_copy(written: str, value: str, address: str) -> bool:
        text, values = prompt_at(address)
        return value in values or bool(re.search(rf"(?<![\w.]){re.escape(to_ascii(written))}(?!\w)", text, re.ASCII))

    beside_prompts = f"""SELECT DISTINCT thread, written, value, address FROM pii JOIN (
        SELECT DISTINCT {THREAD} AS thread, knowledge AS address FROM spooled WHERE knowledge NOTNULL
    ) USING (thread) ORDER BY address"""
    copies = ((thread, value) for thread, text, value, at in db.rows(beside_prompts) if is_copy(text, value, at))
    db.create_from("in_prompts", pa.schema({"thread": pa.uint64(), "value": pa.string()}), copies)
    ((kept, row),) = db.run("SELECT count(DISTINCT row), min(row) FROM pii SEMI JOIN in_prompts USING (thread, value)")
    if kept:
        notes.add("message(s) copy personal data from their system prompt, and keep it", db.source_of(row), kept)
    db.create("pii", "FROM pii ANTI JOIN in_prompts USING (thread, value)")


def _suggest_keeping(db: Database) -> None:
    for kind, written, messages, row in db.run(_RECURRING, PUBLIC_KINDS):
        name = KINDS[kind].partition("(")[0]
        log.info(
            "One %s is in %s messages. The first: %s. If it is yours and the model should learn it, give --keep %s.",
            name,
            f"{messages:,}",
            db.source_of(row),
            shlex.quote(written) if kind in _SHOWN_KINDS else f"with that {name}",
        )


def _replacement(kind: str, written: str, seed: str | None) -> str:
    return surrogate(kind, written, seed) if seed and kind not in PUBLIC_KINDS else f"[{kind}]"


def _new_texts(db: Database, notes: Notes) -> Iterator[tuple[int, str, str | None]]:
    query = f"""SELECT row, text, extras, source, kind, start, stop, seed
        FROM pii JOIN (SELECT row, text, extras, source FROM spooled) USING (row)
        WHERE start <> {IN_TOOLS} ORDER BY row, start, stop DESC, is_cued, kind"""
    for (row, text, encoded, source), found in groupby(db.rows(query), itemgetter(0, 1, 2, 3)):
        extras = decoded_extras(encoded)
        whole = joined(passages_of(text, extras)) if encoded else text
        seeds = {PiiSpan(kind, start, stop): seed for *_, kind, start, stop, seed in found}
        replacements = []
        for span in without_overlaps(seeds):
            new = _replacement(span.kind, whole[span.start : span.end], seeds.get(span))
            replacements.append((span.start, span.end, new))
            notes.add_routine(f"{KINDS[span.kind]} are replaced", source)
        text, extras = with_replacements(text, extras, replacements)
        yield row, text, encoded_extras(extras)


def _new_tools(db: Database, with_public: bool, notes: Notes) -> Iterator[tuple[int, int, str | None]]:
    """Yields the address of each thread's redacted tool list. Threads that get only masks share one list."""
    lists = ListFile(db.folder / "changed.lists")
    query = f"""SELECT pii.thread, tools_hash, tools, source, value, seed FROM pii JOIN spooled USING (row)
        WHERE start = {IN_TOOLS} ORDER BY tools_hash, row, value"""

    @lru_cache(8)
    def changed(tools: tuple[str, ...], seeded: tuple[tuple[str, str | None], ...]) -> tuple[str, ...]:
        seeds = dict(seeded)  # a value that is not among them is kept

        def new(span: PiiSpan, written: str) -> str:
            value = value_of(span.kind, written)
            return _replacement(span.kind, written, seeds[value]) if value in seeds else written

        return changed_tools(tools, new, with_public)

    for (thread, tools_hash, address, source), found in groupby(db.rows(query), itemgetter(0, 1, 2, 3)):
        seeded = tuple((value, seed) for *_, value, seed in found)
        notes.add_routine("conversation(s) have personal data redacted in their tool definitions", source)
        yield thread, tools_hash, lists.add(changed(db.list_at(address), seeded))[0]
        if lists.is_full:
            lists.flush()
    lists.flush()


def _new_names(
    db: Database, prefilter: str, with_public: bool, kept: set[str], notes: Notes
) -> Iterator[tuple[str, str]]:
    """Yields "person N" for each speaker whose name is PII. A hash would not do: a phone's can be reversed."""
    taken = {name for (name,) in db.run("SELECT DISTINCT speaker FROM as_read WHERE speaker LIKE 'person %'")}
    suspects = """SELECT speaker, arg_min(source, row) FROM as_read WHERE regexp_matches(speaker, ?)
        GROUP BY speaker ORDER BY min(row)"""
    free = (name for number in count(1) if (name := f"person {number}") not in taken)
    for speaker, source in db.rows(suspects, prefilter):
        spans = pii_in_name(speaker, with_public=with_public)
        if any(value_of(span.kind, speaker[span.start : span.end]) not in kept for span in spans):
            notes.add_routine("speaker(s) have personal data as a name, and become person 1, 2 and so on", source)
            yield speaker, next(free)
