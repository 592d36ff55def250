"""Applies what the user has said about records of any format: where they are, which to leave out, and dotted paths."""

from collections.abc import Iterator

from megaplato.errors import UserError
from megaplato.ingest.containers.dotted import records_at, values_of
from megaplato.ingest.containers.file import Record, UnknownFormatError
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile

_LISTS = ("context", "history", "knowledge")  # the fields that take several values


def unwrapped(file: DialogueFile, records: Iterator[Record]) -> Iterator[Record]:
    """Returns the records that these hold at the path of --column records=PATH."""
    path = file.reading.records
    return (inner for record in records for inner in records_at(record, path.split("."))) if path else records


def with_paths(file: DialogueFile, records: Records) -> Records:
    """Returns the records with each dotted path that --column names as a key."""
    dotted = {field: path for field, path in file.reading.columns.items() if "." in path}
    paths = {field: path for field, path in dotted.items() if any(values_of(each, path) for each in records.opening)}

    def flattened(record: Record) -> Record:
        values = {}
        for field, path in paths.items():
            if len(found := values_of(record, path)) > 1 and field not in _LISTS:
                raise UserError(
                    f"{record.source}: {path} leads through a list to several values. If each item is a message, give "
                    "the list's path as --column records=PATH, and the other paths from an item."
                )
            values[path] = found if len(found) > 1 else next(iter(found), None)
        return record._replace(value=record.value | values) if isinstance(record.value, dict) else record

    return Records(file, map(flattened, records)) if paths else records


def without_dropped(file: DialogueFile, records: Records) -> Records:
    """Returns the records that --drop-if leaves."""

    def stays(record: Record) -> bool:
        try:
            if not [each for each in file.reading.drop_if if file.meets(each, values_of(record, each.column))]:
                return True
            file.notes.add_routine("record(s) are left out by --drop-if", record.source)
        except ValueError as problem:
            file.malformed(record.source, problem)
        return False

    kept = Records(file, filter(stays, records)) if file.reading.drop_if else records
    if not kept.opening:
        raise UnknownFormatError(f"{file.name} holds no records that are left to read.")
    return kept
