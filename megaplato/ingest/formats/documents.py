"""Finds where a JSON document keeps its records, from an outline of its beginning. They are then streamed."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from megaplato.ingest.containers.dotted import EACH_VALUE, records_at, values_at
from megaplato.ingest.containers.file import InputFile, Record
from megaplato.ingest.containers.json_records import EACH_ITEM, EACH_KEY, Document, Place
from megaplato.ingest.formats import chats, exports
from megaplato.ingest.formats.columns import recognised
from megaplato.ingest.formats.messengers import telegram
from megaplato.text.message import SPLIT_NAMES

log = logging.getLogger(__name__)


def document_records(file: InputFile, is_record: Callable[[Any], bool]) -> Iterator[Record]:
    """Yields a document's records. `is_record` says whether some format could read a value as it is."""
    document = Document(file)
    outline = document.outline
    export = exports.export_of(Record(file.name, outline))
    if file.reading.records or (export and document.is_one_value):
        place, rest = _streamed_part(outline, (file.reading.records or (export.records if export else "")).split("."))
        for record in document.records([place]):
            yield from records_at(record, rest)
        return
    yield from document.records(_places(document, is_record))
    # A messenger's export has other lists, such as of its participants. Elsewhere, one may be more dialogue.
    if isinstance(outline, dict) and not chats.turns_key(outline) and not telegram.is_account(outline):
        for key, value in document.others.items():
            if _holds_records(value):
                log.warning("%s: ignoring the key %s.", file.name, key)


def wrapped_key(value: Any) -> str | None:
    """Returns the key of the list that an object wraps: its list of turns, or else its one list that has items."""
    if not isinstance(value, dict):
        return None
    if (key := chats.turns_key(value)) and isinstance(value[key], list):
        return key
    keys = [key for key, each in value.items() if isinstance(each, list) and each]
    return keys[0] if len(keys) == 1 else None


def _streamed_part(outline: Any, steps: list[str]) -> tuple[Place, list[str]]:
    """Returns the place of the items of the first list on this path, which are streamed, and the steps below it."""
    for count, step in enumerate(steps if isinstance(outline, dict) else ()):
        if step == EACH_VALUE:
            return (*map(str.lower, steps[:count]), EACH_KEY), steps[count + 1 :]
        if any(isinstance(value, list) for value in values_at(outline, ".".join(steps[: count + 1]))):
            return (*map(str.lower, steps[: count + 1]), EACH_ITEM), steps[count + 1 :]
    return (EACH_ITEM,), steps


def _places(document: Document, is_record: Callable[[Any], bool]) -> list[Place]:
    """Returns where the records are. With no places, each value at the top is a record."""
    outline = document.outline
    if document.is_array:
        return [(EACH_ITEM,)]
    if not isinstance(outline, dict):
        return []
    if _has_splits(outline):
        return [(name, EACH_ITEM) for name in (*SPLIT_NAMES, "data")]
    if not chats.turns_key(outline) and telegram.is_account(outline):
        return telegram.ACCOUNT_PLACES
    if not document.is_one_value or is_record(outline):
        return []
    if key := wrapped_key(outline):
        return [(key.lower(), EACH_ITEM)]
    return [(EACH_KEY,)] if _is_keyed(outline, is_record) else []


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)


def _has_splits(outline: dict[str, Any]) -> bool:
    """Returns whether an array lies under a split's name, and the keys before it are not those of a dialogue."""
    before: dict[str, Any] = {}
    for key, value in outline.items():
        if not before and key in (*SPLIT_NAMES, "data") and isinstance(value, list):
            return True
        if key.lower() in SPLIT_NAMES and _holds_records(value):
            return not chats.turns_key(before) and not recognised(before) >= {"context", "response"}
        before[key] = value
    return False


def _is_keyed(outline: dict[str, Any], is_record: Callable[[Any], bool]) -> bool:
    """Returns whether it maps ids to dialogues, as MultiWOZ does. Bare lists under words may be columns instead."""
    if not outline:
        return False
    key, value = next(iter(outline.items()))
    is_bare = isinstance(value, list) and not _holds_records(value)
    is_dialogue = is_record(value) or chats.recognises(Record("", value))
    return is_dialogue and (not is_bare or any(character.isdigit() for character in key))
