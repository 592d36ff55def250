"""Recognises a file's format, and hands the file to that format's module.

First comes the container. Parquet, JSON and text with a table's header hold records, and anything else is plain text.
Then the registry's formats of that kind are asked in turn, unless --format names one. Records that no format
recognises go to the general table reader.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from itertools import islice
from typing import Any

from megaplato.ingest.containers.delimited import (
    Dialect,
    Header,
    fits_rows,
    headers,
    names_below,
    table_records,
    trial_records,
)
from megaplato.ingest.containers.dotted import records_at
from megaplato.ingest.containers.file import NoTextError, Record, UnknownFormatError
from megaplato.ingest.containers.json_records import is_json, is_json_lines, json_lines
from megaplato.ingest.containers.parquet import parquet_records
from megaplato.ingest.containers.records import Records
from megaplato.ingest.containers.xml_records import xml_records
from megaplato.ingest.formats import (
    MARKED_FORMATS,
    PLAIN_FORMATS,
    RECORD_FORMATS,
    TABLE_FORMATS,
    TEXT_FORMATS,
    chats,
    exports,
    tables,
)
from megaplato.ingest.formats.columns import fields_of, recognised
from megaplato.ingest.formats.contract import DialogueFile, RecordFormat, TextFormat
from megaplato.ingest.formats.documents import document_records, wrapped_key
from megaplato.ingest.formats.eou import EOU, without_labels
from megaplato.ingest.formats.refusals import unknown_records, unknown_text
from megaplato.ingest.formats.selection import unwrapped, with_paths, without_dropped
from megaplato.ingest.formats.table_kinds import choose_kind
from megaplato.ingest.values import plain
from megaplato.text.message import Message

_LONGEST_COLUMN_NAME = 80
_FENCE = re.compile(r"```\w*")  # as around data that was copied from a chatbot
_OPENS_XML = re.compile(r"\s*<(\?xml|smses)\s")
_TRIAL_ROWS = 3
_TELLING_ROWS = 10


def messages_of(file: DialogueFile) -> Iterator[Message]:
    """Returns the messages of a file that is open."""
    if file.is_parquet:
        return _read_records(file, unwrapped(file, parquet_records(file)))
    if not file.opening:
        raise NoTextError(f"{file.name} is empty.")
    if _FENCE.fullmatch(file.opening[0].text.strip()):
        raise UnknownFormatError(f"{file.opening[0].source}: this is a Markdown fence. Delete it, and the closing one.")
    forced = file.reading.format
    forced_text: TextFormat | None = _named(TEXT_FORMATS, forced)
    # Persona-Chat and LCCC come both as JSON and as text. A line of dialogue may also begin as JSON does.
    may_be_json = forced_text is None or _named(RECORD_FORMATS, forced) is not None
    if may_be_json and is_json(file) and not without_labels(file.opening[0].text).endswith(EOU):
        if is_json_lines(file):
            return _read_records(file, unwrapped(file, json_lines(file)))
        return _read_records(file, document_records(file, partial(_is_record, file)))
    # Other XML in a folder is far more likely to be a picture or settings.
    if not forced_text and _OPENS_XML.match(file.head) and (file.is_named or "<smses" in file.head):
        return _read_records(file, unwrapped(file, xml_records(file)))
    if forced_text:
        return forced_text.read(file)
    if not forced and not _opens_with_header(file) and (text_format := _text_format(file, MARKED_FORMATS)):
        return text_format.read(file)
    if found := _header(file):
        return _read_records(file, table_records(file, *found))
    if not forced and not file.reading.columns and (text_format := _text_format(file, PLAIN_FORMATS)):
        return text_format.read(file)
    raise unknown_text(file)


@cache
def _module(name: str) -> Any:
    return import_module(f"{__package__}.{name}")


def _named(registry: Mapping[str, tuple[str, ...]], format_: str | None) -> Any:
    """Returns the registry's module for this value of --format, or None."""
    return next((_module(module) for module, names in registry.items() if format_ in names), None)


def _text_format(file: DialogueFile, registry: Mapping[str, tuple[str, ...]]) -> TextFormat | None:
    if _is_binary(file):
        return None
    return next((format_ for format_ in map(_module, registry) if format_.recognises(file)), None)


def _is_binary(file: DialogueFile) -> bool:
    """Returns whether the first lines have NUL bytes. A damaged text may have some too, but hardly there."""
    return sum("\0" in line.text for line in file.opening[:20]) > min(1, len(file.opening) - 1)


def _opens_with_header(file: DialogueFile) -> bool:
    """Returns whether the first line is mostly known names of columns. The cells below may then hold any text."""
    widest = next(headers(file), None)
    known = _count_known(widest.names) if widest else 0
    return widest is not None and known > 1 and 2 * known >= len(widest.names)


def _count_known(names: list[str]) -> int:
    return sum(1 for name in names if recognised([name]))


def _header(file: DialogueFile) -> tuple[Header, Dialect] | None:
    """Returns the line that is the header of a table of dialogue, if any is, and that table's dialect."""
    for header in headers(file):
        if any(EOU in name or len(name) > _LONGEST_COLUMN_NAME for name in header.names):
            continue
        if "" in header.names[1:] and _count_known(names_below(file, header)) > max(1, _count_known(header.names)):
            continue  # it is an upper tier, which names groups of columns
        if format_ := _format_of([_empty_row(header)]):
            return header, format_.dialect(_empty_row(header)) if hasattr(format_, "dialect") else Dialect()
        looks_like_one = _looks_like_header(file, header)
        names = [name for name in header.names if name]
        names_columns = looks_like_one and fields_of(names, file.reading.columns, file.reading.needs_replies)
        if names_columns or ((looks_like_one or header.line == file.opening[0]) and _has_known_rows(file, header)):
            is_knovers = "src" in map(plain, header.names) and header.delimiter == "\t"
            return header, Dialect(may_be_raw=is_knovers)
    return None


def _looks_like_header(file: DialogueFile, header: Header) -> bool:
    """Returns whether it has two known names, or rows as wide as it is. Dialogue may hold one name by chance."""
    reading = file.reading
    if len(header.names) == 1:  # only a list of contexts has a single column
        return header.line == file.opening[0] and not reading.needs_replies
    known = {name for name in header.names if name and (recognised([name]) or name in reading.columns.values())}
    return len(known) > 1 or fits_rows(file, header)


def _has_known_rows(file: DialogueFile, header: Header) -> bool:
    """Returns whether a format recognises the rows themselves, as where a cell holds a whole conversation."""
    return _format_of(list(islice(trial_records(file, header), _TRIAL_ROWS))) is not None


def _empty_row(header: Header) -> Record:
    return Record(header.line.source, dict.fromkeys(filter(None, header.names), ""), is_typed=False)


def _format_of(opening: list[Record]) -> RecordFormat | None:
    """Returns the first format that recognises a record, asking about each record in turn."""
    formats: list[RecordFormat] = [_module(name) for name in RECORD_FORMATS]
    return next((format_ for record in opening for format_ in formats if format_.recognises(record)), None)


def _reader(file: DialogueFile, records: Records) -> Callable[[DialogueFile, Records], Iterator[Message]] | None:
    """Returns what reads these records, or None if no format does, or if the one record only wraps the real ones."""
    reading = file.reading
    if reading.format not in (None, *TABLE_FORMATS):
        format_ = _named(RECORD_FORMATS, reading.format)
        return format_.read if format_ else None
    is_typed = records.opening[0].is_typed  # if not, all rows have the same keys, and a few show as much as many
    telling = records.opening if is_typed else records.opening[:_TELLING_ROWS]
    if not reading.format and not reading.columns and (format_ := _format_of(telling)):
        if len(records.opening) == 1 and format_ is chats and is_typed and chats.wraps_table(telling[0].value):
            return None
        return format_.read
    if fields_of(records.names, reading.columns, reading.needs_replies):
        return lambda file, records: tables.read(file, records, *choose_kind(file, records))
    return None


def _is_record(file: DialogueFile, value: Any) -> bool:
    record = Record(file.name, value)
    forced: RecordFormat | None = _named(RECORD_FORMATS, file.reading.format)
    return forced.recognises(record) if forced else _reader(file, Records(file, iter([record]))) is not None


def _read_records(file: DialogueFile, stream: Iterator[Record]) -> Iterator[Message]:
    records = with_paths(file, Records(file, stream))
    if not records.opening:
        where = f" at {file.reading.records}" if file.reading.records else ""
        raise UnknownFormatError(f"{file.name} holds no records{where}.")
    if read := _reader(file, records):
        return read(file, records if read is exports.read else without_dropped(file, records))  # it unwraps them first
    first = records.opening[0]
    if (
        len(records.opening) == 1 and not file.reading.records and (key := wrapped_key(first.value))
    ):  # as in [{"version": 1, "items": [...]}]
        return _read_records(file, records_at(first, [key]))
    raise unknown_records(file, records)
