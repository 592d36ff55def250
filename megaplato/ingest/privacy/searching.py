"""Searches spooled messages for PII, and records each occurrence in the table `pii`.

A message with reasoning, calls or a result is searched as the passages that `passages.py` makes of it. A thread's tool
definitions count as one more message. A burst (consecutive messages merged) is searched whole and line by line.
"""

import re
from collections.abc import Callable, Container, Iterator
from functools import lru_cache
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

import pyarrow as pa

from megaplato.ingest.database import Database
from megaplato.ingest.privacy.numbers import long_numbers
from megaplato.ingest.privacy.passages import (
    Passage,
    changed_json,
    joined,
    passages_of,
    replaced,
    with_offsets,
)
from megaplato.ingest.privacy.passwords import is_password_like
from megaplato.ingest.privacy.pii import (
    ANY_CUE,
    KINDS,
    NUMBER_KINDS,
    QUESTIONS,
    to_ascii,
    value_of,
)
from megaplato.ingest.privacy.span import PiiSpan
from megaplato.ingest.spool import BURST_LINES, decoded_extras

THREAD = "digest(concat(split, chr(0), thread))"  # SQL, of a row of `spooled`
_PII = pa.schema(
    {
        "row": pa.int64(),
        "thread": pa.uint64(),
        "kind": pa.string(),
        "start": pa.int64(),
        "stop": pa.int64(),
        "is_cued": pa.bool_(),
        "written": pa.string(),
        "value": pa.string(),
    }
)
_NUMBER = "number"  # the kind of any long number in `pii`, until it is known whether it repeats some PII
_ITEM = "item"  # the kind of a number that a tool call or result labels as an item's, an order's or so
IN_TOOLS = -1  # the `start` of PII that is in its row's tool definitions
_TEXTS = pa.schema({"row": pa.int64(), "text": pa.string()})

# The messages that ask for PII. A long one asks at its end. The cue alone is much faster, so it is tested first.
_ASKING = f"""
SELECT row AS asked, place, {THREAD} AS thread, thread AS thread_name, id, right(text, 200) AS question
FROM (SELECT *, 0 AS place FROM spooled UNION ALL BY NAME FROM {BURST_LINES})
WHERE is_result IS NULL
AND CASE WHEN regexp_matches(text, ?) THEN regexp_matches(question, ?) OR regexp_matches(question, ?) END
"""
_REACH = 3  # messages after a question that may answer it
# The replies to each question, and the next few messages, since in a group others may speak first.
_ANSWERS = f"""
WITH places AS (
    SELECT row, {THREAD} AS thread, parent FROM spooled WHERE thread IN (SELECT thread_name FROM questions)
)
SELECT row, arg_max(question, [asked, place]) AS question FROM (
    SELECT places.row, question, asked, place
    FROM places JOIN questions ON places.thread = questions.thread AND parent = id
    UNION ALL
    SELECT places.row, question, asked, place
    FROM places JOIN (FROM questions, range(1, {_REACH + 1}) AS later(steps)) AS near
    ON places.thread = near.thread AND places.row = asked + steps
) GROUP BY row
"""
# A speaker such as ann1234 looks like a password when someone addresses them.
_NAMES_TAKEN_FOR_PASSWORDS = """
DELETE FROM pii WHERE kind = 'password' AND regexp_matches(written, '\\d') AND written IN (
    SELECT speaker FROM spooled WHERE speaker IN (SELECT written FROM pii WHERE kind = 'password')
)
"""
# Many item numbers could be phone numbers. One counts as such only if its thread has it with a cue or with spacing.
_SURE_PHONES = r"SELECT thread, value FROM pii WHERE kind = 'phone' AND (is_cued OR regexp_matches(written, '\D'))"
_EXEMPT_ITEM_NUMBERS = """
DELETE FROM pii WHERE kind = 'phone' AND written IN (FROM item_numbers)
    AND NOT EXISTS (FROM sure_phones AS sure WHERE (sure.thread, sure.value) = (pii.thread, pii.value))
"""
_PIN = re.compile(r"(?!(19|20)\d\d$|\d+00$)\d{4,5}")
_MOST_PINS_ELSEWHERE = 20
_SOUGHT_AT_ONCE = 1000  # DuckDB limits the size of a regular expression
_LONGEST_SOUGHT = 100  # characters


def search(db: Database, prefilter: str, with_public: bool) -> None:
    """Makes the table `pii`. DuckDB picks the texts that match `prefilter` or answer a question, for Python."""
    _join_passages(db)
    db.create_from("pii", _PII, chain(_in_messages(db, prefilter, with_public), _in_tools(db, with_public)))


def search_repeats(db: Database) -> None:
    """Adds the occurrences of known PII that have no cue or another form, and removes item and order numbers."""
    db.run(_NAMES_TAKEN_FOR_PASSWORDS)
    db.create("item_numbers", f"SELECT DISTINCT written FROM pii WHERE kind = '{_ITEM}'")
    db.create("sure_phones", _SURE_PHONES)
    db.run(_EXEMPT_ITEM_NUMBERS)
    db.create_from("recurrences", _PII, chain(_recurring_numbers(db), _recurring_words(db)))
    db.create("pii", f"FROM pii WHERE kind NOT IN ('{_NUMBER}', '{_ITEM}') UNION ALL FROM recurrences")
    db.run(_EXEMPT_ITEM_NUMBERS)


def _record(row: int, thread: int, text: str, span: PiiSpan, offset: int = 0) -> tuple[Any, ...]:
    """Returns a row of the table `pii`. `offset` is where the text starts among its message's passages."""
    written = text[span.start : span.end]
    value = value_of(span.kind, written)
    return row, thread, span.kind, offset + span.start, offset + span.end, span.is_cued, written, value


def _join_passages(db: Database) -> None:
    """Makes the view `searched`. It is `spooled` with `whole`, which is the text or else all passages joined."""
    found = db.rows("SELECT row, text, extras FROM spooled WHERE extras NOTNULL")
    wholes = ((row, joined(passages_of(text, decoded_extras(extras)))) for row, text, extras in found)
    db.create_from("wholes", _TEXTS, wholes)
    db.run(
        """CREATE VIEW searched AS
        SELECT spooled.*, coalesce(wholes.text, spooled.text) AS whole FROM spooled LEFT JOIN wholes USING (row)"""
    )


def _in_messages(db: Database, prefilter: str, with_public: bool) -> Iterator[tuple[Any, ...]]:
    db.create("questions", _ASKING, *(f"(?i){pattern}" for pattern in (ANY_CUE, *QUESTIONS)))
    db.create("answers", _ANSWERS)
    suspects = f"""SELECT row, {THREAD}, text, extras, question, is_burst, asking
        FROM searched LEFT JOIN answers USING (row)
        LEFT JOIN (SELECT asked AS row, list(place) AS asking FROM questions WHERE place > 0 GROUP BY 1) USING (row)
        WHERE question NOTNULL OR asking NOTNULL OR called NOTNULL OR is_result OR regexp_matches(whole, ?)"""
    for row, thread, text, encoded, question, is_burst, asking in db.rows(suspects, f"(?m){prefilter}"):
        for offset, line, asked in _lines_of(text, question or "", asking or ()) if is_burst else ():
            for span in _spans_in(Passage(line), asked, with_public):
                yield _record(row, thread, line, span, offset)
        extras = decoded_extras(encoded)
        for offset, passage in with_offsets(passages_of(text, extras) if encoded else [Passage(text)]):
            asked = "" if offset or extras.result_of else question or ""
            find = _spans_in_short if encoded and len(passage.text) < _LONGEST_SOUGHT else _spans_in
            for span in find(passage, asked, with_public):
                yield _record(row, thread, passage.text, span, offset)


def _lines_of(burst: str, question: str, asking: Container[int]) -> Iterator[tuple[int, str, str]]:
    """Yields each line's offset, the line, and the question that it may answer.

    That is the `question` before the burst, or one of the burst's own lines, whose numbers are in `asking`.
    """
    offset = asked_at = 0
    for place, line in enumerate(burst.split("\n"), 1):
        yield offset, line, question if place - asked_at <= _REACH else ""
        if place in asking:
            question, asked_at = line[-200:], place
        offset += len(line) + 1


def _spans_in(passage: Passage, question: str, with_public: bool) -> list[PiiSpan]:
    """Returns the passage's PII, and the numbers that may repeat some PII or be mistaken for it."""
    spans = passage.pii_spans(question, with_public)
    spans += [PiiSpan(_NUMBER, start, end) for start, end in long_numbers(to_ascii(passage.text))]
    return [*spans, PiiSpan(_ITEM, 0, len(passage.text))] if spans and passage.is_item_number else spans


_spans_in_short = lru_cache(2**14)(_spans_in)  # the keys of JSON, and many of its values, recur


def _in_tools(db: Database, with_public: bool) -> Iterator[tuple[Any, ...]]:
    """Yields the PII in each tool list, attributed to the first message of each thread that has that list."""
    offers = f"""SELECT tools_hash, min(tools), min(row), {THREAD} FROM spooled WHERE tools NOTNULL
        GROUP BY tools_hash, split, thread ORDER BY tools_hash"""
    for _, group in groupby(db.rows(offers), itemgetter(0)):
        first = next(group)
        spans: set[tuple[str, bool, str]] = set()

        def note(span: PiiSpan, written: str, spans: set[tuple[str, bool, str]] = spans) -> str:
            spans.add((span.kind, span.is_cued, written))
            return written

        changed_tools(db.list_at(first[1]), note, with_public)
        for *_, row, thread in chain([first], group):
            for kind, is_cued, written in spans:
                yield row, thread, kind, IN_TOOLS, IN_TOOLS, is_cued, written, value_of(kind, written)


def changed_tools(tools: tuple[str, ...], new: Callable[[PiiSpan, str], str], with_public: bool) -> tuple[str, ...]:
    """Returns the tool definitions with each PII span replaced by `new(span, its text)`."""

    def change(passage: Passage) -> str:
        replacements = []
        for span in _spans_in_short(passage, "", with_public):
            written = passage.text[span.start : span.end]
            is_example_of_id = span.kind == "phone" and written.isdecimal() and not span.is_cued
            if span.kind in KINDS and not is_example_of_id:
                replacements.append((span.start, span.end, new(span, written)))
        return replaced(passage.text, replacements)

    return tuple(changed_json(tool, change) for tool in tools)


def _recurring_numbers(db: Database) -> Iterator[tuple[Any, ...]]:
    """Yields each number with the same digits as known PII. A phone number may differ in its country code."""
    query = rf"""WITH numbers AS (SELECT *, regexp_replace(written, '\PN', '', 'g') AS digits FROM pii),
    known AS (SELECT DISTINCT kind, digits FROM numbers WHERE kind IN (SELECT unnest(?)))
    SELECT row, thread, known.kind, start, stop, written
    FROM numbers JOIN known ON right(numbers.digits, 9) = right(known.digits, 9) WHERE numbers.kind = '{_NUMBER}' AND (
        numbers.digits = known.digits OR (known.kind = 'phone' AND length(numbers.digits) <= 13)
    )"""
    for row, thread, kind, start, stop, written in db.rows(query, NUMBER_KINDS):
        yield row, thread, kind, start, stop, True, written, value_of(kind, written)


def _recurring_words(db: Database) -> Iterator[tuple[Any, ...]]:
    """Yields each whole-word repeat of PII that a cue revealed. An ordinary word counts only in its own thread.

    So does a PIN that may be an ordinary number: a year, a round number, or one that is frequent in other threads.
    """
    cued = db.rows(
        r"""SELECT lower(written), min(kind), min(written), list(DISTINCT thread) FROM pii
        WHERE is_cued AND length(written) <= ? AND (kind = 'password' OR regexp_matches(written, '\pL'))
        GROUP BY 1 ORDER BY 1""",
        _LONGEST_SOUGHT,
    )
    while sought := {word: rest for word, *rest in islice(cued, _SOUGHT_AT_ONCE)}:
        words = "|".join(map(re.escape, sorted(sought, key=len, reverse=True)))
        whole = re.compile(rf"(?<![a-z0-9])(?:{words})(?![a-z0-9])", re.IGNORECASE | re.ASCII)
        anywhere = "|".join("".join(rf"\x{{{ord(each):x}}}" for each in word) for word in sought)
        query = f"SELECT row, {THREAD}, whole FROM searched WHERE regexp_matches(whole, ?, 'i')"
        pins_elsewhere: dict[str, list[tuple[Any, ...]]] = {word: [] for word in sought if _PIN.fullmatch(word)}
        for row, thread, text in db.rows(query, anywhere):
            for found in whole.finditer(text):
                kind, written, threads = sought.get(found[0].lower(), ("", "", ()))
                span, places = PiiSpan(kind, *found.span(), is_cued=True), pins_elsewhere.get(found[0])
                if thread in threads or is_password_like(written):
                    yield _record(row, thread, text, span)
                elif places is not None and len(places) <= _MOST_PINS_ELSEWHERE:
                    places.append(_record(row, thread, text, span))
        for places in pins_elsewhere.values():
            yield from places if len(places) <= _MOST_PINS_ELSEWHERE else ()
