"""The general reader, for any table of messages, or of contexts and responses.

It chooses the columns from their names and from the first rows, says what it chose, and then parses row by row.
Messages that have no parent column get an `order`, from which `ordering.py` links them.
"""

import logging
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import marks, one_conversation
from megaplato.ingest.formats.columns import CHOSEN, Columns, describe, find_columns
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_pairs
from megaplato.ingest.formats.end_tokens import without_end_tokens
from megaplato.ingest.formats.knover import is_tokenized, pair
from megaplato.ingest.formats.ratings import Rate, has_worded_thumbs, rater
from megaplato.ingest.formats.rivals import with_rejected
from megaplato.ingest.formats.times import CLOCK, Clock
from megaplato.ingest.formats.tool_results import TOOL_COLUMNS, read_by_role, read_tool_columns
from megaplato.ingest.values import (
    as_flag,
    as_name,
    as_number,
    as_object,
    as_optional_flag,
    as_role,
    as_speaker,
    as_split,
    flag_of,
    folded,
    is_missing,
    plain,
    required_name,
    restored_id,
    says_nothing,
)
from megaplato.text.message import UNTIMED, Message

log = logging.getLogger(__name__)

Row = dict[str, Any]

# Fields whose usual names often mean something else, each with the parser that its values must pass.
_CHECKED = {"role": as_role, "target": as_flag, "label": as_flag, "turn": as_number, "split": as_split}
_MOST_SPELLINGS = 10_000
# A help desk's `channel` says how a message came, and not what conversation it is in.
_MEDIA = {"email", "mail", "web", "webform", "chat", "livechat", "phone", "voice", "sms", "api", "whatsapp", "twitter"}


def read(file: DialogueFile, records: Records, fields: tuple[str, ...], settled: Columns) -> Iterator[Message]:
    """Reads a table. `fields` says which kind it is, and `settled` has the columns that are known already."""
    columns = find_columns(records.names, fields, settled | file.reading.columns, file.name)
    # A row whose texts are all merged with those above only adds to that row's other columns, such as its tags.
    texts = {columns[field] for field in ("text", "context", "response") if field in columns}
    records = Records(file, (each for each in records if not (each.merged and texts.issubset(each.merged))))
    if (
        "label" in columns
        and "rating" not in file.reading.columns
        and has_worded_thumbs(columns["label"], records.rows)
    ):
        columns["rating"] = columns.pop("label")
    _drop_wrong_guesses(file, columns, records.rows)
    names = [name for name in records.names if not file.is_target_column(name)]  # those that may go unused
    _choose_rejected(file, columns, records)
    if "rejected" in columns and plain(columns.get("label", "")) == "label" and "label" not in file.reading.columns:
        del columns["label"]  # a chosen answer is good, whatever that means
    rate = _choose_rating(file, columns, records.rows)
    if "context" in columns:
        describe(columns, names, file.name)
        return _pairs(file, columns, records, rate)
    _choose_order(file, columns, records.rows)
    _choose_speaker(file, columns, records.rows)
    if plain(columns.get("speaker", "")) == "role":
        names = [name for name in names if name not in TOOL_COLUMNS]
    marked = [name for name in marks.note_keys(tuple(names)) if "private" not in file.reading.columns]
    describe(columns, [name for name in names if name not in marked], file.name)
    if "parent" in columns:
        _warn_of_few_parents(columns, records.rows, file.name)
    is_unparted = not columns.keys() & {"parent", "thread"} and "thread" not in file.reading.columns
    rows = one_conversation.checked(file, columns, records) if is_unparted else records
    return chain.from_iterable(without_end_tokens(file, file.each(rows, parser(file, columns, records, rate))))


def _drop_wrong_guesses(file: DialogueFile, columns: Columns, rows: list[Row]) -> None:
    """Forgets each column that was chosen by its name, but that means something else here."""
    for field, parse in _CHECKED.items():
        if field not in columns or field in file.reading.columns:
            continue
        # With --target-if label=0, the user has said what the column means.
        is_overruled = field in ("target", "label") and file.is_target_column(columns[field])
        if is_overruled or not _mostly_parse(parse, rows, columns[field]):
            del columns[field]
    channel = columns.get("thread", "")
    is_guessed = plain(channel) == "channel" and "thread" not in file.reading.columns
    if is_guessed and 2 * sum(plain(str(row.get(channel))) in _MEDIA for row in rows) > len(rows):
        del columns["thread"]


def _choose_rejected(file: DialogueFile, columns: Columns, records: Records) -> None:
    """Keeps a guessed `rejected` if it holds the rivals of responses or, as in the native format, a tree's flags."""
    if "rejected" not in columns or "rejected" in file.reading.columns:
        return
    name = columns.pop("rejected")
    if "context" not in columns:
        if "parent" in columns and _mostly_parse(as_flag, records.rows, name) and not file.is_target_column(name):
            columns["rejected"] = name
        return
    cells = [cell for row in records.rows if isinstance(cell := row.get(name), str) and not says_nothing(cell)]
    has_words = any(flag_of(cell) is None and any(map(str.isalpha, cell)) for cell in cells)
    if plain(columns.get("response", "")) in CHOSEN:
        columns["rejected"] = name
    elif "response" in columns and (has_words or (cells and plain(name) != "rejected")):
        columns["rejected"] = name
        if "response" not in file.reading.columns:
            columns["response"] = next((each for each in records.names if plain(each) in CHOSEN), columns["response"])


def _choose_rating(file: DialogueFile, columns: Columns, rows: list[Row]) -> Rate | None:
    """Returns what reads the ratings. A guessed column is forgotten unless it judges single replies."""
    if not (name := columns.get("rating")):
        return None
    is_filled = not all(says_nothing(row.get(name)) for row in rows)
    rates_threads = "text" in columns and is_filled and not changes_in_a_thread(rows, columns, "rating")
    has_rivals = "context" in columns and "rejected" in columns
    is_wrong = "rating" not in file.reading.columns and (rates_threads or has_rivals or file.is_target_column(name))
    if not (rate := None if is_wrong else rater(file, name, rows)):
        del columns["rating"]
    return rate


def _choose_speaker(file: DialogueFile, columns: Columns, rows: list[Row]) -> None:
    """Takes `role` for the speaker, if the guessed column never changes within a conversation, as a user_id may not."""
    role = next((name for row in rows for name in row if plain(name) == "role"), None)
    is_guessed = "speaker" in columns and "speaker" not in file.reading.columns
    if role and "role" not in columns and is_guessed and not changes_in_a_thread(rows, columns, "speaker"):
        columns["speaker"] = role
    cell = rows[0].get(name := columns.get("speaker", ""))
    if cell and isinstance(cell, dict) and not as_speaker(cell):
        log.warning("%s: %s has no known key for a name. Give --column speaker=%s.KEY.", file.name, name, name)


def changes_in_a_thread(rows: list[Row], columns: Columns, field: str) -> bool:
    seen = {(_thread_of(row, columns), str(row.get(columns[field]))) for row in rows}
    return len(seen) > thread_count(rows, columns)


def thread_count(rows: list[Row], columns: Columns) -> int:
    return len({_thread_of(row, columns) for row in rows})


def _thread_of(row: Row, columns: Columns) -> str:
    return str(row.get(columns["thread"])) if "thread" in columns else ""


def _warn_of_few_parents(columns: Columns, rows: list[Row], source: str) -> None:
    threads = thread_count(rows, columns)
    roots = sum(says_nothing(row.get(columns["parent"])) for row in rows)
    if roots - threads > (len(rows) - threads) / 2:  # each thread's first message rightly has none
        log.warning(
            "%s: most messages have no %s, so they answer nothing and are not trained on. If it marks quotes, give "
            "--column quote=%s, and the other messages answer the one before.",
            source,
            columns["parent"],
            columns["parent"],
        )


def _mostly_parse(parse: Callable[[str, Any], object], rows: list[Row], column: str) -> bool:
    """Returns whether at least nine in ten of the column's values parse."""
    failures = 0
    for row in rows:
        try:
            parse(column, row.get(column))
        except ValueError:
            failures += 1
    return 10 * failures <= len(rows)


def _choose_order(file: DialogueFile, columns: Columns, rows: list[Row]) -> None:
    """Keeps one way to order the messages: the parent, or the time, or the date and the time of day."""
    if (links := columns.get("parent") or columns.get("quote")) and "id" not in columns:
        raise UserError(f"{file.name}: {links} names other messages, but no column has ids. Give --column id=NAME.")
    if "quote" in columns and "parent" not in file.reading.columns:
        columns.pop("parent", None)
    if "parent" in columns:
        for field in "time", "date", "turn":
            columns.pop(field, None)
        return
    is_time_of_day = "time" in columns and any(CLOCK.fullmatch(str(row.get(columns["time"]))) for row in rows)
    if file.reading.columns.get("date") and "time" not in columns:
        columns["time"] = columns.pop("date")
    elif not is_time_of_day:
        columns.pop("date", None)
    elif "date" not in columns and "time" not in file.reading.columns:
        del columns["time"]  # times of day alone would go wrong at midnight


def _is_target(file: DialogueFile, columns: Columns, field: str, record: Record) -> bool:
    """Returns the row's `target` or `label`. False ones are counted, since the column may hold a sentiment instead."""
    if field not in columns:
        return True
    try:
        is_target = as_flag(field, record.value.get(columns[field]))
    except ValueError as problem:
        raise ValueError(f"{problem}. To ignore that column, give --column {field}=") from None
    if not is_target:
        note = f"row(s) have 0 or false as their {columns[field]}, and are context only (--column {field}= ignores it)"
        file.notes.add(note, record.source)
    return is_target


def parser(
    file: DialogueFile, columns: Columns, records: Records, rate: Rate | None = None
) -> Callable[[Record], list[Message]]:
    """Returns a function that parses a row of a table of messages, whose columns are known."""

    def time_of(row: Row) -> Any:
        time = row.get(columns["time"])
        return f"{row.get(columns['date'])} {time}" if "date" in columns else time

    clock = Clock(file, map(time_of, records.rows)) if "time" in columns else None
    prefix = f"{file.number + 1}-" if file.number else ""  # for ids that are numbered, to keep files apart
    speakers_are_roles = plain(columns.get("speaker", "")) == "role"
    given = file.reading.columns.get("private")
    note_keys = marks.note_keys(tuple(records.names)) if given is None else [columns["private"]] if given else []

    spellings: dict[str, str] = {}

    @lru_cache(1024)
    def first_spelling(name: str) -> str | None:
        """Returns the name as it was first spelt, since Ana and ana in a typed table are one person."""
        remember = spellings.setdefault if len(spellings) < _MOST_SPELLINGS else spellings.get
        return (speaker := as_speaker(name)) and remember(folded(speaker), speaker)

    def parse(record: Record) -> list[Message]:
        row = as_object("each record", record.value)
        if columns["text"] not in row:
            raise ValueError(f"the record has no {columns['text']}")
        keys = marks.note_keys(tuple(row)) if record.is_typed and given is None else note_keys  # JSON's keys vary
        if keys and marks.leaves_out_note(file, record, row, keys):
            return []
        cells = {field: row.get(column) for field, column in columns.items()}
        if "thread" in cells and says_nothing(cells["thread"]):  # all rows with NA would be one conversation
            raise ValueError(f"{columns['thread']} is missing or empty")
        for field in "thread", "id", "parent", "quote", "speaker":
            if field in cells:
                cells[field] = restored_id(field, cells[field])
        message = Message(
            thread=required_name(columns["thread"], cells["thread"]) if "thread" in cells else "",
            id=required_name(columns["id"], cells["id"]) if "id" in cells else f"{prefix}{next(file.numbers)}",
            parent=None if says_nothing(cells.get("parent")) else as_name("parent", cells["parent"]),
            speaker=first_spelling(name) if isinstance(name := cells.get("speaker"), str) else as_speaker(name),
            text=file.text_of(cells["text"], record.source),
            knowledge=file.prompts_in(cells["knowledge"]) if "knowledge" in cells else (),
            target=file.chooses(row) and _is_target(file, columns, "target", record),
            role=as_role("role", cells.get("role")),
            forum=as_name("forum", cells.get("forum")),
            split=as_split("split", cells.get("split")) or record.split,
            source=record.source,
        )
        if rate:
            rate(message, row)
        if "rejected" in cells:
            message.rejected = bool(as_optional_flag(columns["rejected"], cells["rejected"]))
        if speakers_are_roles:
            read_by_role(message)
            if not row.keys().isdisjoint(TOOL_COLUMNS):
                read_tool_columns(message, row)
        if "parent" not in cells:
            message.parent = None if says_nothing(cells.get("quote")) else as_name("quote", cells["quote"])
            message.turn = as_number("the turn", cells["turn"]) if "turn" in cells else 0
            message.order = clock.seconds(time_of(row)) if clock else UNTIMED
            message.in_log = clock is not None or not message.thread
            message.thread = message.thread or f"file {file.number + 1}"
        return [message]

    return parse


def _pairs(file: DialogueFile, columns: Columns, records: Records, rate: Rate | None) -> Iterator[Message]:
    tokenized = is_tokenized(file, [row.get(columns["context"]) for row in records.rows])
    required = sorted(columns[field] for field in ("context", "response") if field in columns)
    are_thumbs = "label" in columns and plain(columns["label"]) not in marks.LOSS_FLAGS  # as a weight is not

    def parse(record: Record) -> list[Message]:
        row = as_object("each record", record.value)
        for column in required:
            if column not in row:
                raise ValueError(f"the record has no {column}")
        cells = {field: row.get(column) for field, column in columns.items()}
        record = record._replace(split=as_split("split", cells.get("split")) or record.split)
        *context, reply = pair(file, cells, record, tokenized)
        reply.target = file.chooses(row)
        if rate:
            rate(reply, row)
        if reply.target and "label" in columns:
            is_good = _is_target(file, columns, "label", record)  # 0 means a negative
            if not are_thumbs:
                reply.target = is_good
            elif not says_nothing(cells["label"]) and reply.thumb is not False:
                reply.thumb = is_good
        if not is_missing(cells.get("rejected")):
            rival = pair(file, cells | {"response": cells["rejected"]}, record, tokenized)[-1]
            rival.target = reply.target
            return with_rejected(file, [*context, reply], [*context, rival])
        return [*context, reply]

    return threads_of_pairs(without_end_tokens(file, file.each(records, parse)))
