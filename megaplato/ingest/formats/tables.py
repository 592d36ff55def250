"""Any table of messages, or of contexts and responses."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.containers.file import InputFile, Record
from megaplato.ingest.formats.chats import MACHINES
from megaplato.ingest.formats.columns import Columns, describe, find_columns
from megaplato.ingest.formats.dialogues import threads_of_pairs
from megaplato.ingest.formats.knover import is_tokenized, pair
from megaplato.ingest.formats.times import CLOCK, Clock
from megaplato.ingest.values import (
    as_flag,
    as_knowledge,
    as_name,
    as_number,
    as_object,
    as_role,
    as_speaker,
    as_split,
    plain,
    required_name,
    says_nothing,
    unspoilt,
)
from megaplato.text.message import UNTIMED, Message

log = logging.getLogger(__name__)

_CHECKED = {"role": as_role, "target": as_flag, "label": as_flag, "turn": as_number, "split": as_split}


def column_names(opening: list[Record]) -> list[str]:
    return list({key: None for record in opening if isinstance(record.value, dict) for key in record.value})


def read_table(
    file: InputFile, fields: tuple[str, ...], opening: list[Record], records: Iterable[Record]
) -> Iterator[Message]:
    names, source = column_names(opening), str(file.path)
    rows = [record.value for record in opening if isinstance(record.value, dict)]
    columns = find_columns(names, fields, file.reading.columns, source)
    for field, parse in _CHECKED.items():
        if field in columns and field not in file.reading.columns and not _mostly_parse(parse, rows, columns[field]):
            del columns[field]  # the name means something else here
    if "context" in columns:
        describe(columns, names, source)
        return _pairs(file, columns, rows, records)
    _choose_order(file, columns, rows)
    _choose_speaker(file, columns, rows)
    describe(columns, names, source)
    if not columns.keys() & {"thread", "parent"}:
        log.warning("%s is read as one conversation. If a column tells them apart, give --column thread=NAME.", source)
    if "parent" in columns:
        _warn_of_few_parents(columns, rows, source)
    return _messages(file, columns, rows, records)


def _choose_speaker(file: InputFile, columns: Columns, rows: list[dict[str, Any]]) -> None:
    """A user_id that never changes within a conversation says whose it is, and `role` says who speaks."""
    role = next((name for row in rows for name in row if plain(name) == "role"), None)
    if role and "role" not in columns and "speaker" in columns and "speaker" not in file.reading.columns:
        owners = {(str(row.get(columns.get("thread", ""))), str(row.get(columns["speaker"]))) for row in rows}
        if len(owners) == len(dict(owners)):
            columns["speaker"] = role


def _warn_of_few_parents(columns: Columns, rows: list[dict[str, Any]], source: str) -> None:
    threads = len({str(row.get(columns.get("thread", ""))) for row in rows})
    if sum(says_nothing(row.get(columns["parent"])) for row in rows) - threads > (len(rows) - threads) / 2:
        log.warning(
            "%s: most messages have no %s, so they answer nothing and are not learnt. If it marks only quotes, give "
            "--column parent= and each message answers the one before.",
            source,
            columns["parent"],
        )


def _mostly_parse(parse: Any, rows: list[dict[str, Any]], column: str) -> bool:
    failures = 0
    for row in rows:
        try:
            parse(column, row.get(column))
        except ValueError:
            failures += 1
    return 10 * failures <= len(rows)


def _choose_order(file: InputFile, columns: Columns, rows: list[dict[str, Any]]) -> None:
    """Leaves a parent, or a time, or a date and a time of day, or nothing."""
    if "parent" in columns and "id" not in columns:
        raise UserError(
            f"{file.path}: {columns['parent']} names parents, but no column has ids. Give --column id=NAME."
        )
    is_clock = "time" in columns and any(CLOCK.fullmatch(str(row.get(columns["time"]))) for row in rows)
    if "parent" in columns or (is_clock and "date" not in columns and "time" not in file.reading.columns):
        columns.pop("time", None)  # times of day alone would go wrong at midnight
    if "parent" in columns:
        columns.pop("turn", None)
    if "time" not in columns or not is_clock:
        columns.pop("date", None)


def _messages(
    file: InputFile, columns: Columns, opening: list[dict[str, Any]], records: Iterable[Record]
) -> Iterator[Message]:
    def time_of(row: dict[str, Any]) -> Any:
        time = row.get(columns["time"])
        return f"{row.get(columns['date'])} {time}" if "date" in columns else time

    clock = Clock(map(time_of, opening), file.reading.time_format, str(file.path)) if "time" in columns else None
    numbers, prefix = count(1), f"{file.number + 1}-" if file.number else ""

    def parse(record: Record) -> list[Message]:
        row = as_object("each record", record.value)
        if columns["text"] not in row:
            raise ValueError(f"the record has no {columns['text']}")
        cells = {field: row.get(column) for field, column in columns.items()}
        cells |= {key: unspoilt(key, cells[key]) for key in ("thread", "id", "parent", "speaker") if key in cells}
        message = Message(
            thread=required_name(columns["thread"], cells["thread"]) if "thread" in cells else "",
            id=required_name(columns["id"], cells["id"]) if "id" in cells else f"{prefix}{next(numbers)}",
            parent=None if says_nothing(cells.get("parent")) else as_name("parent", cells["parent"]),
            speaker=as_speaker(cells.get("speaker")),
            text=file.text_of(cells["text"], record.source),
            knowledge=as_knowledge(cells["knowledge"]) if "knowledge" in cells else (),
            target=file.chooses(row) and as_flag("target", cells.get("target")),
            role=as_role("role", cells.get("role")),
            forum=as_name("forum", cells.get("forum")),
            split=as_split("split", cells.get("split")) or record.split,
            source=record.source,
        )
        message.target &= plain(columns.get("speaker", "")) != "role" or message.speaker not in ("system", *MACHINES)
        if "parent" not in cells:
            message.turn = as_number("the turn", cells["turn"]) if "turn" in cells else 0
            message.order = clock.seconds(time_of(row)) if clock else UNTIMED
            message.thread = message.thread or f"file {file.number + 1}"
        return [message]

    return chain.from_iterable(file.each(records, parse))


def _pairs(
    file: InputFile, columns: Columns, opening: list[dict[str, Any]], records: Iterable[Record]
) -> Iterator[Message]:
    tokenized = is_tokenized(file, [row.get(columns["context"]) for row in opening])

    def parse(record: Record) -> list[Message]:
        row = as_object("each record", record.value)
        if missing := [
            columns[field] for field in columns.keys() & {"context", "response"} if columns[field] not in row
        ]:
            raise ValueError(f"the record has no {min(missing)}")
        cells = {field: row.get(column) for field, column in columns.items()}
        record = record._replace(split=as_split("split", cells.get("split")) or record.split)
        *context, reply = pair(file, cells, record, tokenized)
        # Label 0 marks a false pair, which is no reply to learn.
        reply.target = file.chooses(row) and as_flag("label", cells.get("label"))
        return [*context, reply]

    return threads_of_pairs(file.each(records, parse))
