"""Recognises a file's format, and hands it to its reader."""

import logging
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.containers.delimited import Header, fits_rows, headers, table_records
from megaplato.ingest.containers.file import OPENING, InputFile, Record, UnknownFormatError
from megaplato.ingest.containers.json_records import is_json, json_records
from megaplato.ingest.containers.parquet import parquet_records
from megaplato.ingest.formats import (
    chats,
    convokit,
    eou,
    knover_numerical,
    lccc,
    oasst,
    pairs,
    parlai,
    personachat,
    pushshift,
)
from megaplato.ingest.formats.columns import fields_of, recognised
from megaplato.ingest.formats.dialogues import threads_of_dialogues
from megaplato.ingest.formats.native import NATIVE_KEYS, read_native
from megaplato.ingest.formats.tables import column_names, read_table
from megaplato.ingest.values import plain
from megaplato.text.message import Message

log = logging.getLogger(__name__)

_TREES = {
    "pushshift": (pushshift.is_pushshift, pushshift.pushshift),
    "convokit": (convokit.is_convokit, convokit.convokit),
    "oasst": (oasst.is_oasst, oasst.oasst),
}
_CHATS = ("openai", "sharegpt", "kdconv", "molweni", "lccc")
_TABLES = ("table", "knover", "knover-tokenized")
_TEXTS = {
    "knover-numerical": knover_numerical.read_numerical,
    "personachat": parlai.read_parlai,
    "pairs": pairs.read_pairs,
    "lccc": pairs.read_pairs,
    "eou": eou.read_eou_dialogues,
}


def read_file(file: InputFile) -> Iterator[Message]:
    speakers = file.reading.target_speaker and re.compile(file.reading.target_speaker, re.IGNORECASE)
    with file.opened():
        for message in _messages(file):
            if message.text in pushshift.DELETED:
                message.text = ""
            if message.speaker in pushshift.DELETED:  # they are not one person
                message.speaker = f"{message.speaker} {message.id}"
            if speakers and not speakers.search(message.speaker or ""):
                message.target = False
            yield message
    if file.reading.target_if and not file.has_target_column:
        raise UserError(f"{file.path} has no column or key {file.reading.target_if[0]}, which --target-if names.")


def _messages(file: InputFile) -> Iterator[Message]:
    if file.is_parquet:
        return _from_records(file, parquet_records(file))
    if not file.opening:
        raise UnknownFormatError(f"{file.path} is empty.")
    forced = file.reading.format
    if forced not in ("eou", "pairs") and is_json(file):
        return _from_records(file, json_records(file))
    if forced not in _TEXTS and (header := _header(file)):
        is_knovers = "src" in map(plain, header.names)
        return _from_records(file, table_records(file, header, may_be_raw=is_knovers), is_typed=False)
    name = forced or (None if file.reading.columns else _text_format(file))
    if name not in _TEXTS:
        raise _unknown(file)
    return _unspaced(_TEXTS[name](file)) if name == "lccc" else _TEXTS[name](file)


def _header(file: InputFile) -> Header | None:
    """A line of dialogue may hold a column's name by chance, so a header needs more than that."""
    reading = file.reading
    for header in headers(file):
        names = [name for name in header.names if name]
        is_first, is_alone = header.line == file.opening[0], len(header.names) == 1
        if is_alone and not (is_first and not reading.needs_replies):
            continue
        if any(eou.EOU in name or len(name) > 80 for name in names):
            continue
        is_evident = len({name for name in names if recognised([name]) or name in reading.columns.values()}) > 1
        if not (is_evident or is_alone or fits_rows(file, header)):
            continue
        if fields_of(names, reading.columns, reading.needs_replies) or pushshift.is_pushshift(dict.fromkeys(names)):
            return header
    return None


def _text_format(file: InputFile) -> str | None:
    texts = [line.text for line in file.opening]
    if knover_numerical.NUMERICAL.fullmatch(texts[0].strip()) and " " in texts[0].strip():
        return "knover-numerical"
    if parlai.is_parlai(file):
        return "personachat"
    if pairs.is_pairs(file):
        return "lccc" if lccc.is_spaced(texts) else "pairs"
    return "eou" if 2 * sum(eou.EOU in text for text in texts) >= len(texts) else None


def _unknown(file: InputFile) -> UserError:
    first, forced = file.opening[0], file.reading.format
    widest = max(headers(file), key=lambda header: len(header.names), default=None)
    if "\0" in file.head:
        hint = "It is not text. If it is UTF-16, give --encoding utf-16-le."
    elif not any(character.isalpha() for line in file.opening for character in line.text):
        hint = "It holds only numbers, as a file of labels does, and no text."
    elif widest and len(widest.names) > 1:
        hint = (
            "If it is a table, it needs a header, and --column text=NAME, or --column context=NAME --column "
            "response=NAME, with names from that header. For tab-separated pairs with no header, give --format pairs."
        )
    elif not file.reading.needs_replies:
        hint = "For a prompt on each line, add a first line that says context."
    else:
        hint = "docs/formats.md lists the formats."
    what = f"not in the format {forced}" if forced else "no dialogue format that megaplato knows"
    return UnknownFormatError(f"{first.source}: this is {what}. It begins {first.text[:80]!r}. {hint}")


def _from_records(file: InputFile, records: Iterator[Record], is_typed: bool = True) -> Iterator[Message]:
    """Unless `is_typed`, every value is a string."""
    opening = list(islice(records, OPENING))
    if not opening:
        raise UnknownFormatError(f"{file.path} holds no records.")
    reading, names, records = file.reading, column_names(opening), chain(opening, records)
    name = reading.format or ("table" if reading.columns else _record_format(opening, names, is_typed))
    if name == "native":
        return read_native(file, records)
    if name in _TREES:
        return chain.from_iterable(file.each(records, partial(_TREES[name][1], file)))
    if name == "personachat":
        return threads_of_dialogues(file.each(records, partial(personachat.personachat, file)))
    if name in _CHATS and not (reading.format is None and _is_export(opening)):
        if unused := chats.unused_keys([record.value for record in opening]):
            log.info("%s: reading each record as a conversation, in order; not using %s.", file.path, ", ".join(unused))
        messages = threads_of_dialogues(file.each(records, partial(chats.chat, file)), reading.merge_turns)
        return _unspaced(messages) if name == "lccc" else messages
    if name in _TABLES and (fields := fields_of(names, reading.columns, reading.needs_replies)):
        return read_table(file, fields, opening, records)
    if len(opening) == 1 and (inner := _only_list(opening[0].value)):  # {"version": 1, "items": [...]}
        source = opening[0].source
        return _from_records(file, (Record(f"{source}, item {number}", each) for number, each in enumerate(inner, 1)))
    raise UnknownFormatError(
        f"{opening[0].source}: these records are no dialogue format that megaplato knows. Their keys are: "
        f"{', '.join(names[:30]) or 'none'}. Give --column text=NAME, or --column context=NAME --column response=NAME."
    )


def _record_format(opening: list[Record], names: list[str], is_typed: bool) -> str:
    if is_typed and NATIVE_KEYS.issubset(names):
        return "native"
    for _, value, _ in opening:
        if isinstance(value, dict):
            if found := [name for name, (recognises, _) in _TREES.items() if recognises(value)]:
                return found[0]
            if personachat.is_personachat(value):
                return "personachat"
        if chats.is_chat(value):
            return "lccc" if lccc.is_spaced(str(record.value) for record in opening) else "openai"
    return "table"


def _is_export(opening: list[Record]) -> bool:
    """One list of messages that have times, threads or parents, as a messenger exports it, is a table."""
    turns = [Record("", turn) for turn in chats.turns_of(opening[0].value) or ()] if len(opening) == 1 else []
    return bool(recognised(column_names(turns)) & {"time", "thread", "parent"})


def _only_list(value: Any) -> list[Any] | None:
    if isinstance(value, dict) and isinstance(turns := chats.turns_of(value), list):
        return turns
    lists = [each for each in value.values() if isinstance(each, list) and each] if isinstance(value, dict) else []
    return lists[0] if len(lists) == 1 else None


def _unspaced(messages: Iterator[Message]) -> Iterator[Message]:
    for message in messages:
        message.text = lccc.unspaced(message.text)
        yield message
