"""A scratch database over messages that wait on disk, as Parquet."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from megaplato.errors import UserError
from megaplato.text.message import Message

_TYPES = {
    "knowledge": pa.list_(pa.string()),
    "target": pa.bool_(),
    "role": pa.int16(),
    "order": pa.float64(),
    "turn": pa.float64(),
}
_FIELDS = [each.name for each in fields(Message)]
_SCHEMA = pa.schema([("row", pa.int64()), *((name, _TYPES.get(name, pa.string())) for name in _FIELDS)])
_BATCH_ROWS, _BATCH_CHARACTERS = 2**15, 2**23
_MEGABYTES_A_CORE = 384
FILE_SHIFT = 40  # a row's number is its file's, and then its place in the file

_MACROS = r"""
CREATE MACRO digest(text) AS md5_number_lower(text);  -- unlike hash(), the same in every version
CREATE MACRO is_blank(text) AS NOT regexp_matches(text, '[^\s\pZ]');
"""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Spool:
    """Writes messages to a Parquet file, if there are any."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer: Any = None
        self._rows: list[tuple[Any, ...]] = []
        self._characters = 0
        self._values = attrgetter(*_FIELDS)

    def add(self, row: int, message: Message) -> None:
        self._rows.append((row, *self._values(message)))
        self._characters += len(message.text)
        if len(self._rows) == _BATCH_ROWS or self._characters > _BATCH_CHARACTERS:
            self._flush()

    def _flush(self) -> None:
        if self._rows:
            columns = zip(zip(*self._rows, strict=True), _SCHEMA.types, strict=True)
            self._writer = self._writer or parquet.ParquetWriter(
                self.path, _SCHEMA, use_dictionary=["split", "forum"], write_statistics=["row"]
            )
            self._writer.write_table(pa.table([pa.array(*column) for column in columns], schema=_SCHEMA))
        self._rows, self._characters = [], 0

    def close(self) -> list[Path]:
        self._flush()
        if self._writer:
            self._writer.close()
        return [self.path] if self._writer else []


class Database:
    """The view `spooled` holds the spooled messages. Users' text enters SQL only as a parameter."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, spools: Sequence[Path]) -> None:
        self._connection, self._spools = connection, spools
        connection.execute(_MACROS)
        paths = [glob.escape(str(path.resolve())) for path in spools]
        connection.read_parquet(paths, hive_partitioning=False).create_view("spooled")

    def run(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        return self._connection.execute(sql, parameters).fetchall()

    def value(self, sql: str, *parameters: object) -> Any:
        return self.run(sql, *parameters)[0][0]

    def create(self, table: str, query: str, *parameters: object) -> None:
        self.run(f"CREATE OR REPLACE TABLE {table} AS {query}", *parameters)

    def source_of(self, row: int) -> str:
        return self.value("SELECT source FROM spooled WHERE row = ?", row)

    def messages(self, query: str) -> Iterator[tuple[int, Message]]:
        """The rows of a query that has `spooled`'s columns."""
        with self._connection.sql(query).to_arrow_reader(_BATCH_ROWS) as batches:
            for batch in batches:
                for values in batch.to_pylist():
                    yield values.pop("row"), Message(**values | {"knowledge": tuple(values["knowledge"])})

    def beside_texts(self, table: str, columns: list[str]) -> Iterator[tuple[dict[str, np.ndarray], pa.RecordBatch]]:
        """Batches of a table that is sorted by row, each with those rows' spooled `columns`. No text is ever sorted."""
        for path in self._spools:
            with parquet.ParquetFile(path) as spool:
                for group in range(spool.num_row_groups):
                    spooled = spool.read_row_group(group, ["row", *columns])
                    rows = spooled["row"].to_numpy()
                    query = f"SELECT * FROM {table} WHERE row BETWEEN {rows[0]} AND {rows[-1]} ORDER BY row"
                    found: Any = self._connection.execute(query).fetchnumpy()
                    if len(found["row"]):
                        yield found, spooled.take(np.searchsorted(rows, found["row"]))


@contextmanager
def database(path: Path, spools: Sequence[Path]) -> Iterator[Database]:
    settings: Any = {
        "threads": cores(),
        "memory_limit": f"{_MEGABYTES_A_CORE * max(2, cores())}MB",
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(path, config=settings) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield Database(connection, spools)
    except (
        duckdb.IOException,
        duckdb.OutOfMemoryException,
        duckdb.TransactionException,
        duckdb.FatalException,
    ) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"There is too little disk or memory for the work in {path.parent}: {reason}") from None
    except (RuntimeError, duckdb.InterruptException) as error:
        if "interrupted" in str(error).lower():  # DuckDB's word for Ctrl-C
            raise KeyboardInterrupt from None
        raise
