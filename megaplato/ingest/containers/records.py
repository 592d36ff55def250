"""A stream of records whose beginning can be looked at first."""

from collections.abc import Iterator
from itertools import chain

from megaplato.ingest.containers.file import OPENING, OPENING_BYTES, InputFile, Record


class Records:
    """A file's records, of which the first are kept for a look. Iterating gives them all, and can be done once."""

    def __init__(self, file: InputFile, records: Iterator[Record]) -> None:
        self.opening: list[Record] = []  # the first records, from which a format and its columns are recognised
        most_bytes = file.bytes_read + OPENING_BYTES
        for record in records:
            self.opening.append(record)
            if len(self.opening) == OPENING or (len(self.opening) > 1 and file.bytes_read > most_bytes):
                break
        self._rest = records
        self.rows = [record.value for record in self.opening if isinstance(record.value, dict)]  # the opening's objects
        self.names = list({key: None for row in self.rows for key in row})  # their keys, in order

    def __iter__(self) -> Iterator[Record]:
        return chain(self.opening, self._rest)
