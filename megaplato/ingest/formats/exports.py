"""Reads the exports that `rows.yaml` describes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from itertools import islice

from megaplato.ingest.containers.delimited import Dialect
from megaplato.ingest.containers.dotted import records_at, values_of
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.html_text import html_text
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import marks
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import logged, notice, placeholder
from megaplato.ingest.formats.rows import EXPORTS, Export, Selector
from megaplato.ingest.formats.selection import without_dropped
from megaplato.ingest.formats.times import Clock, RunningClock
from megaplato.ingest.values import as_cell_text, as_number, as_object, fingerprint, number_of, restored_id
from megaplato.text.message import UNTIMED, Message

_IDS = ("thread", "id", "quote", "root")
_TELLING_MESSAGES = 20  # of those that one record wraps


def recognises(record: Record) -> bool:
    return export_of(record) is not None


def dialect(header: Record) -> Dialect:
    return Dialect(has_spare_cells=any(export.has_spare_cells and _fits(export, header) for export in EXPORTS))


def export_of(record: Record) -> Export | None:
    """Returns the export of which this record is a message, or wraps some."""
    return next((export for export in EXPORTS if _fits(export, record)), None)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    named = [export for export in EXPORTS if file.reading.format in (None, export.name)]
    export = next((each for record in records.opening for each in named if _fits(each, record)), named[0])
    records = without_dropped(
        file, Records(file, (each for record in records for each in _messages_in(export, record)))
    )
    for field in export.columns.keys() & {"text", "speaker"}:  # an export may have changed its keys
        paths = [each.path for each in export.columns[field]]
        if not any(values_of(record, path) for record in records.opening for path in paths):
            file.notes.add(f"file(s) have no {paths[0]}, where the format {export.name} has its {field}", file.name)
    unnamed = fingerprint(records.rows)
    prefix = f"{export.name} {unnamed}" if export.has_local_threads else export.name
    seconds_of = _clock(file, export, records)
    latest: dict[int, str] = {}  # by the hash of a chat and a text, the id of the latest such message

    def parse(record: Record) -> list[Message]:
        fields = as_object("each message", record.value)
        if marks.leaves_out_note(file, record, fields, marks.note_keys(tuple(fields))):
            return []
        if _holds(record, export.notices):
            return notice(file, record)
        cells: dict[str, str] = {field: _selected(record, selector) for field, selector in export.columns.items()}
        text = html_text(cells["html"]) if cells.get("html") else cells.get("text")
        if not text or _holds(record, export.media):
            return placeholder(file, record)
        thread, id_, quote, root = (restored_id(field, cells.get(field)) for field in _IDS)
        own_name = cells.get("speaker") or ("them" if "me" in export.speakers else None)
        names = (name.format(own_name) for name, condition in export.speakers.items() if _holds(record, condition))
        chat, seconds = f"{export.name} {unnamed}", seconds_of(cells.get("time", ""))
        messages = logged(file, record, chat=chat, speaker=next(names, own_name), text=text, seconds=seconds, id_=id_)
        if not messages:
            return []
        (message,) = messages
        message.thread = f"{prefix} {thread}" if thread else message.thread
        message.turn = as_number("the turn", cells.get("turn") or 0)
        message.is_from_messenger = export.is_messenger
        message.is_aside = bool(root) and root != id_
        message.parent = root if message.is_aside else quote or None
        if "quoted_text" in cells:
            message.parent = message.parent or latest.get(hash((message.thread, cells["quoted_text"])))
            latest[hash((message.thread, text))] = message.id
        return [message]

    return file.messages(records, parse)


def _clock(file: DialogueFile, export: Export, records: Records) -> Callable[[str], float]:
    """Returns what turns a message's time into seconds."""
    if "time" not in export.columns:
        return lambda _: UNTIMED
    times = [str(value) for record in records.opening for value in values_of(record, export.columns["time"][0].path)]
    return RunningClock(file, times).at_stamp if export.is_in_order else Clock(file, times, is_optional=False).seconds


def _messages_in(export: Export, record: Record) -> Iterator[Record]:
    steps = export.records.split(".")
    is_wrapper = export.records and values_of(record, steps[0])
    for message in records_at(record, steps) if is_wrapper else [record]:
        yield message
        if export.replies:
            yield from records_at(message, [export.replies])


def _fits(export: Export, record: Record) -> bool:
    with suppress(ValueError):
        for message in islice(_messages_in(export, record), _TELLING_MESSAGES):
            if all(_holds(message, sign) for sign in export.signs):
                return not export.has_only_signs or len(message.value) == len(export.signs)
    return False


def _text_at(record: Record, path: str) -> str:
    """Returns the values at a path, with a line for each. Parquet's times are no strings."""
    values = (str(value) if isinstance(value, date) else value for value in values_of(record, path))
    return "\n".join(as_cell_text(path, value) for value in values).strip()


def _holds(record: Record, condition: Selector) -> bool:
    for path, is_negated, pattern in condition:
        if pattern:
            text = _text_at(record, path)
            number = number_of(text)  # a spreadsheet may write 1 as 1.0
            is_met = bool(pattern.fullmatch(text if number is None else f"{number:.15g}"))
        else:
            is_met = bool(values_of(record, path))
        if is_met != is_negated:
            return True
    return False


def _selected(record: Record, selector: Selector) -> str:
    for path, _, pattern in selector:
        text = _text_at(record, path)
        if pattern:
            text = "".join(found.groups("") or [text]).strip() if (found := pattern.fullmatch(text)) else ""
        if text:
            return text
    return ""
