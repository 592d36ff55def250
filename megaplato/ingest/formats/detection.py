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

from megaplato.errors import UserError
from megaplato.ingest.containers.delimited import (
    Dialect,
    Header,
    fits_rows,
    headers,
    respelt,
    table_records,
    trial_records,
)
from megaplato.ingest.containers.file import NoTextError, Record, UnknownFormatError
from megaplato.ingest.containers.json_records import is_json, is_json_lines, json_lines
from megaplato.ingest.containers.parquet import parquet_records
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import (
    MARKED_FORMATS,
    PLAIN_FORMATS,
    RECORD_FORMATS,
    TABLE_FORMATS,
    TEXT_FORMATS,
    chats,
    tables,
)
from megaplato.ingest.formats.columns import fields_of, recognised
from megaplato.ingest.formats.contract import DialogueFile, RecordFormat, TextFormat
from megaplato.ingest.formats.documents import document_records, wrapped_key
from megaplato.ingest.formats.eou import EOU, without_labels
from megaplato.ingest.formats.table_kinds import choose_kind
from megaplato.ingest.values import plain
from megaplato.text.message import Message

_LONGEST_COLUMN_NAME = 80
_FENCE = re.compile(r"```\w*")  # as around data that was copied from a chatbot
_TRIAL_ROWS = 3
_TELLING_ROWS = 10


def messages_of(file: DialogueFile) -> Iterator[Message]:
    """The file must be open."""
    if file.is_parquet:
        return _read_records(file, parquet_records(file))
    if not file.opening:
        raise NoTextError(f"{file.name} is empty.")
    if _FENCE.fullmatch(file.opening[0].text.strip()):
        raise UnknownFormatError(f"{file.opening[0].source}: this is a Markdown fence. Delete it, and the closing one.")
    forced = file.reading.format
    forced_text: TextFormat | None = _named(TEXT_FORMATS, forced)
    # Persona-Chat and LCCC come both as JSON and as text. A line of dialogue may also begin as JSON does.
    may_be_json = forced_text is None or _named(RECORD_FORMATS, forced) is not None
    if may_be_json and is_json(file) and not without_labels(file.opening[0].text).endswith(EOU):
        records = json_lines(file) if is_json_lines(file) else document_records(file, partial(_is_record, file))
        return _read_records(file, records)
    if forced_text:
        return forced_text.read(file)
    if not forced and not _opens_with_header(file) and (text_format := _text_format(file, MARKED_FORMATS)):
        return text_format.read(file)
    if found := _header(file):
        return _read_records(file, table_records(file, *found))
    if not forced and not file.reading.columns and (text_format := _text_format(file, PLAIN_FORMATS)):
        return text_format.read(file)
    raise _unknown_text(file)


@cache
def _module(name: str) -> Any:
    return import_module(f"{__package__}.{name}")


def _named(registry: Mapping[str, tuple[str, ...]], format_: str | None) -> Any:
    """The registry's module for this value of --format, or None."""
    return next((_module(module) for module, names in registry.items() if format_ in names), None)


def _text_format(file: DialogueFile, registry: Mapping[str, tuple[str, ...]]) -> TextFormat | None:
    if _is_binary(file):
        return None
    return next((format_ for format_ in map(_module, registry) if format_.recognises(file)), None)


def _is_binary(file: DialogueFile) -> bool:
    """A damaged text may have a run of NUL bytes too, but hardly in its first lines."""
    return sum("\0" in line.text for line in file.opening[:20]) > min(1, len(file.opening) - 1)


def _opens_with_header(file: DialogueFile) -> bool:
    """Whether most of the first line is known names of columns. Its cells may then hold text of any format."""
    widest = next(headers(file), None)
    known = [name for name in widest.names if recognised([name])] if widest else []
    return widest is not None and len(known) > 1 and 2 * len(known) >= len(widest.names)


def _header(file: DialogueFile) -> tuple[Header, Dialect] | None:
    """The line that is the header of a table of dialogue, if any is, and how that table is written."""
    for header in headers(file):
        if any(EOU in name or len(name) > _LONGEST_COLUMN_NAME for name in header.names):
            continue
        if dialect := _own_dialect(header):
            return respelt(header, dialect), dialect
        looks_like_one = _looks_like_header(file, header)
        names_columns = looks_like_one and _names_columns(file, header)
        if names_columns or ((looks_like_one or header.line == file.opening[0]) and _has_known_rows(file, header)):
            is_knovers = "src" in map(plain, header.names) and header.delimiter == "\t"
            return header, Dialect(may_be_raw=is_knovers)
    return None


def _own_dialect(header: Header) -> Dialect | None:
    """The dialect of the format that has such a header, if it has one."""
    for format_ in map(_module, RECORD_FORMATS):
        dialect = getattr(format_, "DIALECT", None)
        if dialect and format_.recognises(_empty_row(respelt(header, dialect))):
            return dialect
    return None


def _looks_like_header(file: DialogueFile, header: Header) -> bool:
    """A line of dialogue may hold a column's name by chance. So it needs two known names, or rows as wide as it is."""
    reading = file.reading
    if len(header.names) == 1:  # only a list of contexts has a single column
        return header.line == file.opening[0] and not reading.needs_replies
    known = {name for name in header.names if name and (recognised([name]) or name in reading.columns.values())}
    return len(known) > 1 or fits_rows(file, header)


def _names_columns(file: DialogueFile, header: Header) -> bool:
    """Whether the table reader or a format could work with these columns."""
    names = [name for name in header.names if name]
    return bool(fields_of(names, file.reading.columns, file.reading.needs_replies) or _format_of([_empty_row(header)]))


def _has_known_rows(file: DialogueFile, header: Header) -> bool:
    """Whether a format recognises the rows themselves, as where a cell holds a whole conversation."""
    return _format_of(list(islice(trial_records(file, header), _TRIAL_ROWS))) is not None


def _empty_row(header: Header) -> Record:
    return Record(header.line.source, dict.fromkeys(filter(None, header.names), ""), is_typed=False)


def _format_of(opening: list[Record]) -> RecordFormat | None:
    """The first format that recognises a record, asking about each record in turn."""
    formats: list[RecordFormat] = [_module(name) for name in RECORD_FORMATS]
    return next((format_ for record in opening for format_ in formats if format_.recognises(record)), None)


def _reader(file: DialogueFile, records: Records) -> Callable[[], Iterator[Message]] | None:
    """What reads these records. None if they are in no known format, or if the one record only wraps the real ones."""
    reading = file.reading
    if reading.format not in (None, *TABLE_FORMATS):
        format_ = _named(RECORD_FORMATS, reading.format)
        return partial(format_.read, file, records) if format_ else None
    is_typed = records.opening[0].is_typed  # if not, all rows have the same keys, and a few show as much as many
    telling = records.opening if is_typed else records.opening[:_TELLING_ROWS]
    if not reading.format and not reading.columns and (format_ := _format_of(telling)):
        if len(records.opening) == 1 and format_ is chats and is_typed and chats.wraps_table(telling[0].value):
            return None
        return partial(format_.read, file, records)
    if fields_of(records.names, reading.columns, reading.needs_replies):
        return lambda: tables.read(file, records, *choose_kind(file, records))
    return None


def _is_record(file: DialogueFile, value: Any) -> bool:
    record = Record(file.name, value)
    forced: RecordFormat | None = _named(RECORD_FORMATS, file.reading.format)
    return forced.recognises(record) if forced else _reader(file, Records(file, iter([record]))) is not None


def _read_records(file: DialogueFile, stream: Iterator[Record]) -> Iterator[Message]:
    records = Records(file, stream)
    if not records.opening:
        raise UnknownFormatError(f"{file.name} holds no records.")
    if read := _reader(file, records):
        return read()
    first = records.opening[0]
    if len(records.opening) == 1 and (key := wrapped_key(first.value)):  # as in [{"version": 1, "items": [...]}]
        items = enumerate(first.value[key], 1)
        inner = (
            Record(f"{first.source}, item {n}", item, first.split, outer=first.value, key=key) for n, item in items
        )
        return _read_records(file, inner)
    raise UnknownFormatError(
        f"{first.source}: these records are no dialogue format that megaplato knows. Their keys are: "
        f"{', '.join(records.names[:30]) or 'none'}. Give --column text=NAME, or --column context=NAME --column "
        "response=NAME."
    )


def _unknown_text(file: DialogueFile) -> UserError:
    """The error for text in no known format, with the likeliest remedy."""
    first = file.opening[0]
    forced = file.reading.format
    what = f"not in the format {forced}" if forced else "no dialogue format that megaplato knows"
    if "\0" in file.head:
        return NoTextError(f"{file.name} is {what}. It is not text. If it is UTF-16, give --encoding utf-16-le.")
    if not any(character.isalpha() for line in file.opening for character in line.text):
        hint = "It holds only numbers, as a file of labels does, and no text."
    elif first.text.startswith(("//", "/*")):
        hint = "If it is JSON, delete the comments, which JSON cannot have."
    elif 2 * sum("\t" in line.text for line in file.opening) > len(file.opening):
        hint = (
            "If it is a table with a header, give --column text=NAME, or --column context=NAME --column response=NAME. "
            "If each line is a context and a response, perhaps after knowledge, give --format pairs. If each is a "
            "whole dialogue, give --format tabbed."
        )
    elif any(len(header.names) > 1 and fits_rows(file, header) for header in islice(headers(file), 12)):
        hint = (
            "If it is a table, it needs a header, and --column text=NAME, or --column context=NAME --column "
            "response=NAME, with names from that header."
        )
    elif not file.reading.needs_replies:
        hint = "For a prompt on each line, add a first line that says context."
    else:
        hint = (
            "For a turn on each line, with empty lines between dialogues, give --format lines; if each opens with a "
            "name and a colon, --format transcript. docs/formats.md lists the other formats."
        )
    return UnknownFormatError(f"{first.source}: this is {what}. It begins {first.text[:80]!r}. {hint}")
