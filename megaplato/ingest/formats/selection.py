"""Applies what the user has said about records of any format: where they are, which to leave out, and dotted paths."""

from collections.abc import Iterator

from megaplato.errors import UserError
from megaplato.ingest.containers.dotted import records_at, values_of
from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile

_LISTS = ("context", "history", "knowledge")  # the fields that take several values


def unwrapped(file: DialogueFile, records: Iterator[Record]) -> Iterator[Record]:
    """Returns the records that these hold at the path of --column records=PATH."""
    path = file.reading.records
    return (inner for record in records for inner in records_at(record, path.split("."))) if path else records


def selected(file: DialogueFile, records: Records) -> Records:
    """Returns the records that --drop-if leaves, with each dotted path that --column names as a key."""
    dotted = {field: path for field, path in file.reading.columns.items() if "." in path}
    paths = {field: path for field, path in dotted.items() if any(values_of(each, path) for each in records.opening)}
    return Records(file, _selected(file, records, paths)) if paths or file.reading.drop_if else records


def _selected(file: DialogueFile, records: Records, paths: dict[str, str]) -> Iterator[Record]:
    for record in records:
        cells = {path: values_of(record, path) for path in paths.values()}
        for field, path in paths.items():
            if len(cells[path]) > 1 and field not in _LISTS:
                raise UserError(
                    f"{record.source}: {path} leads through a list to several values. If each item is a message, give "
                    "the list's path as --column records=PATH, and the other paths from an item."
                )
        try:
            met = [each for each in file.reading.drop_if if file.meets(each, values_of(record, each.column))]
        except ValueError as problem:
            file.malformed(record.source, problem)
            continue
        if met:
            file.notes.add_routine("record(s) are left out by --drop-if", record.source)
        elif isinstance(record.value, dict):
            values = {path: found if len(found) > 1 else next(iter(found), None) for path, found in cells.items()}
            yield record._replace(value=record.value | values)
        else:
            yield record
