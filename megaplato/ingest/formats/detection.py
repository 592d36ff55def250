"""Recognises a file's format, and hands the file to that format's module.

First comes the container. Parquet, JSON and text with a table's header hold records, and anything else is plain text.
Then the registry's formats of that kind are asked in turn, unless --format names one. Records that no format
recognises go to the general table reader.
"""

import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.containers.delimited import Header, fits_rows, headers, table_records
from megaplato.ingest.containers.file import Record, UnknownFormatError
from megaplato.ingest.containers.json_records import is_json, json_records
from megaplato.ingest.containers.parquet import parquet_records
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import RECORD_FORMATS, TABLE_FORMATS, TEXT_FORMATS, chats, tables
from megaplato.ingest.formats.columns import fields_of, recognised
from megaplato.ingest.formats.contract import DialogueFile, RecordFormat, TextFormat
from megaplato.ingest.formats.eou import EOU
from megaplato.ingest.formats.pushshift import DELETED
from megaplato.ingest.values import plain
from megaplato.text.message import Message

_LONGEST_COLUMN_NAME = 80


def read_file(file: DialogueFile) -> Iterator[Message]:
    """The file's messages, with deleted ones made blank, and with --target-speaker applied."""
    reading = file.reading
    speakers = re.compile(reading.target_speaker, re.IGNORECASE) if reading.target_speaker else None
    has_messages = has_targets = False
    with file.opened():
        for message in _messages(file):
            if message.text in DELETED:
                message.text = ""
            if message.speaker in DELETED:  # deleted accounts are not one person
                message.speaker = f"{message.speaker} {message.id}"
            if speakers and not speakers.search(message.speaker or ""):
                message.target = False
            has_messages = True
            has_targets = has_targets or message.target
            yield message
    if reading.target_if and not file.has_target_column:
        raise UserError(f"{file.name} has no column or key {reading.target_if[0]}, which --target-if names.")
    if (speakers or reading.target_if) and has_messages and not has_targets:
        file.notes.add("file(s) have no message that --target-speaker or --target-if chooses", file.name)


@cache
def _module(name: str) -> Any:
    return import_module(f"{__package__}.{name}")


def _named(registry: dict[str, tuple[str, ...]], format_: str | None) -> Any:
    """The registry's module for this value of --format, or None."""
    return next((_module(module) for module, names in registry.items() if format_ in names), None)


def _messages(file: DialogueFile) -> Iterator[Message]:
    if file.is_parquet:
        return _read_records(file, parquet_records(file))
    if not file.opening:
        raise UnknownFormatError(f"{file.name} is empty.")
    forced = file.reading.format
    forced_text: TextFormat | None = _named(TEXT_FORMATS, forced)
    # Persona-Chat and LCCC come both as JSON and as text. A line of dialogue may also begin as JSON does.
    may_be_json = forced_text is None or _named(RECORD_FORMATS, forced) is not None
    if may_be_json and is_json(file) and not file.opening[0].text.rstrip().endswith(EOU):
        return _read_records(file, json_records(file, _is_dialogue))
    if forced_text:
        return forced_text.read(file)
    if header := _header(file):
        is_knovers = "src" in map(plain, header.names)
        return _read_records(file, table_records(file, header, may_be_raw=is_knovers))
    if not forced and not file.reading.columns:
        for text_format in map(_module, TEXT_FORMATS):
            if text_format.recognises(file):
                return text_format.read(file)
    raise _unknown_text(file)


def _is_dialogue(keys: list[str]) -> bool:
    """Whether an object with these keys is itself a conversation or a pair, rather than a wrapper of many."""
    return chats.turns_of(dict.fromkeys(keys, True)) is not None or recognised(keys) >= {"context", "response"}


def _header(file: DialogueFile) -> Header | None:
    """The line that is the header of a table of dialogue, if any is.

    A line of dialogue may hold a column's name by chance. So a header needs two known names, or rows as wide as it is.
    """
    reading = file.reading
    for header in headers(file):
        names = [name for name in header.names if name]
        if any(EOU in name or len(name) > _LONGEST_COLUMN_NAME for name in names):
            continue
        if len(header.names) == 1:  # only a list of contexts has a single column
            is_header = header.line == file.opening[0] and not reading.needs_replies
        else:
            known = {name for name in names if recognised([name]) or name in reading.columns.values()}
            is_header = len(known) > 1 or fits_rows(file, header)
        empty_row = Record(header.line.source, dict.fromkeys(names, ""), is_typed=False)
        if is_header and (fields_of(names, reading.columns, reading.needs_replies) or _format_of([empty_row])):
            return header
    return None


def _format_of(opening: list[Record]) -> RecordFormat | None:
    """The first format that recognises a record, asking about each record in turn."""
    formats: list[RecordFormat] = [_module(name) for name in RECORD_FORMATS]
    return next((format_ for record in opening for format_ in formats if format_.recognises(record)), None)


def _read_records(file: DialogueFile, stream: Iterator[Record]) -> Iterator[Message]:
    records = Records(file, stream)
    if not records.opening:
        raise UnknownFormatError(f"{file.name} holds no records.")
    reading = file.reading
    first = records.opening[0]
    is_one_record = len(records.opening) == 1

    if reading.format:
        format_: RecordFormat | None = _named(RECORD_FORMATS, reading.format)
        may_be_table = reading.format in TABLE_FORMATS
    else:
        format_ = None if reading.columns else _format_of(records.opening)
        may_be_table = format_ is None
        if format_ is _module("chats") and is_one_record and chats.is_messenger_export(first.value):
            format_ = None  # its list of messages is read below, as a table

    if format_:
        return format_.read(file, records)
    if may_be_table and (fields := fields_of(records.names, reading.columns, reading.needs_replies)):
        return tables.read(file, records, fields)
    if is_one_record and (items := _only_list(first.value)):  # as in {"version": 1, "items": [...]}
        inner = (Record(f"{first.source}, item {number}", item, first.split) for number, item in enumerate(items, 1))
        return _read_records(file, inner)
    raise UnknownFormatError(
        f"{first.source}: these records are no dialogue format that megaplato knows. Their keys are: "
        f"{', '.join(records.names[:30]) or 'none'}. Give --column text=NAME, or --column context=NAME --column "
        "response=NAME."
    )


def _only_list(value: Any) -> list[Any] | None:
    """The list that an object wraps: its list of turns, or else its one list that is not empty."""
    if not isinstance(value, dict):
        return None
    if isinstance(turns := chats.turns_of(value), list):
        return turns
    lists = [each for each in value.values() if isinstance(each, list) and each]
    return lists[0] if len(lists) == 1 else None


def _unknown_text(file: DialogueFile) -> UserError:
    """The error for text in no known format, with the likeliest remedy."""
    first = file.opening[0]
    forced = file.reading.format
    what = f"not in the format {forced}" if forced else "no dialogue format that megaplato knows"
    if "\0" in file.head:
        return UnknownFormatError(
            f"{first.source}: this is {what}. It is not text. If it is UTF-16, give --encoding utf-16-le."
        )
    if not any(character.isalpha() for line in file.opening for character in line.text):
        hint = "It holds only numbers, as a file of labels does, and no text."
    elif any(len(header.names) > 1 for header in headers(file)):
        hint = (
            "If it is a table, it needs a header, and --column text=NAME, or --column context=NAME --column "
            "response=NAME, with names from that header. For tab-separated pairs with no header, give --format pairs."
        )
    elif not file.reading.needs_replies:
        hint = "For a prompt on each line, add a first line that says context."
    else:
        hint = "docs/formats.md lists the formats."
    return UnknownFormatError(f"{first.source}: this is {what}. It begins {first.text[:80]!r}. {hint}")
