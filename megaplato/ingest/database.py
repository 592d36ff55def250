"""A scratch DuckDB database over spooled messages.

Linking, ordering, splitting and cleaning are joins and counts over all messages. DuckDB does them within a fixed amount
of memory, and spills the rest to the scratch folder. Its tables hold row numbers and hashes. The texts stay in the
spools, which queries see as the view `spooled`.
"""

import errno
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from megaplato.errors import UserError
from megaplato.ingest.spool import BATCH_ROWS, DERIVED_COLUMNS, Spool, decoded_extras, list_at
from megaplato.text.message import Message

_MEGABYTES_A_CORE = 384
_ROWS_AT_ONCE = 4096  # in a batch that passes between DuckDB and Python
_CHANGEABLE = ("text", "extras", "tools")  # the columns of `changes`, beside `row`
_RECENT_LISTS = 8  # to cache; the speakers of a thread alternate between a few lists
# In a path, DuckDB takes these for a query string, a separator or a glob, and it refuses bytes that are not UTF-8.
_MISREAD_IN_PATHS = re.compile(r"[?\\*\[\ud800-\udfff]")

_SETUP = r"""
CREATE MACRO digest(text) AS md5_number_lower(text);  -- 64 bits; unlike hash(), the same in every version of DuckDB
CREATE MACRO speaker_number(name) AS coalesce(digest(name) >> 33, -1)::INTEGER;  -- 31 bits, as a corpus stores it
CREATE MACRO is_blank(text) AS NOT regexp_matches(text, '[^\s\pZ\v\x1c-\x1f\x85]');  -- as `not text.strip()`
CREATE TABLE changes (row BIGINT, text VARCHAR, extras VARCHAR, tools VARCHAR);  -- a null leaves a value as it is
CREATE TABLE new_names (speaker VARCHAR, name VARCHAR);
"""
_OVERLAID = f"""
CREATE OR REPLACE VIEW spooled AS SELECT as_read.* REPLACE (
    {", ".join(f"coalesce(changes.{name}, as_read.{name}) AS {name}" for name in _CHANGEABLE)},
    coalesce(name, as_read.speaker) AS speaker
) FROM as_read LEFT JOIN changes USING (row) LEFT JOIN new_names USING (speaker)
"""


def cores() -> int:
    """Returns the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Database:
    """A DuckDB connection over spools. Users' text must enter a query only as a parameter, never as part of the SQL."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, folder: Path, spools: Sequence[Path]) -> None:
        """Makes the view `spooled`. `folder` holds the spools, and has no character that DuckDB would misread."""
        self._connection = connection
        self._spools = spools
        self.folder = folder
        # The texts for an address from `spooled.knowledge` or `spooled.tools`.
        self.list_at = lru_cache(_RECENT_LISTS)(partial(list_at, folder))
        connection.execute(_SETUP)
        paths = [str(folder / spool.name) for spool in spools]
        connection.read_parquet(paths, hive_partitioning=False).create_view("as_read")
        connection.execute("CREATE VIEW spooled AS FROM as_read")

    def run(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        return self._connection.execute(sql, parameters).fetchall()

    def value(self, sql: str, *parameters: object) -> Any:
        """Returns the first column of the first row."""
        return self.run(sql, *parameters)[0][0]

    def create(self, table: str, query: str, *parameters: object) -> None:
        """Makes a table of a query's result. The query may read the table that it replaces."""
        self.run(f"CREATE OR REPLACE TABLE {table} AS {query}", *parameters)

    def batches(self, sql: str, *parameters: object) -> Iterator[list[tuple[Any, ...]]]:
        """Yields a query's rows in lists of a bounded length. Other queries may run in between."""
        with self._connection.cursor() as cursor:
            cursor.execute(sql, parameters)
            while batch := cursor.fetchmany(_ROWS_AT_ONCE):
                yield batch

    def rows(self, sql: str, *parameters: object) -> Iterator[tuple[Any, ...]]:
        return chain.from_iterable(self.batches(sql, *parameters))

    def create_from(self, table: str, schema: pa.Schema, rows: Iterator[tuple[Any, ...]]) -> None:
        """Makes a table of rows that Python gives, in place of any that has that name."""
        self.run(f"DROP TABLE IF EXISTS {table}")
        self._connection.from_arrow(schema.empty_table()).create(table)
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            self._connection.from_arrow(pa.table(list(zip(*batch, strict=True)), schema=schema)).insert_into(table)

    def overlay(self, *tables: str) -> None:
        """Makes `spooled` show the values in these tables, and the speakers' `new_names`, from now on.

        Each table has a `row`, and a new `text`, `extras` or `tools` for it, which also replaces an earlier overlay's.
        """
        upsert = "WHEN MATCHED THEN UPDATE BY NAME WHEN NOT MATCHED THEN INSERT BY NAME"
        for table in tables:
            self.run(f"MERGE INTO changes USING {table} USING (row) {upsert}")
        self.create("changes", "FROM changes ORDER BY row")  # `_overlaid` looks up ranges of rows
        self.run(_OVERLAID)

    def source_of(self, row: int) -> str:
        return self.value("SELECT source FROM as_read WHERE row = ?", row)

    def messages(self, query: str) -> Iterator[tuple[int, Message]]:
        """Yields the row number and the message for each result of a query that has the columns of `spooled`."""
        with self._connection.sql(query).to_arrow_reader(BATCH_ROWS) as batches:
            for batch in batches:
                for values in batch.drop_columns(DERIVED_COLUMNS).to_pylist():
                    row = values.pop("row")
                    values["knowledge"] = self.list_at(values["knowledge"])
                    values["tools"] = self.list_at(values["tools"])
                    values["extras"] = decoded_extras(values["extras"])
                    yield row, Message(**values)

    def with_spool_columns(self, table: str, columns: list[str]) -> Iterator[tuple[dict[str, np.ndarray], pa.Table]]:
        """Yields a table in batches, each with the same rows' `columns` from the spools.

        The table must be sorted by `row`. This walks the spools in order, where a join would sort all the text.
        """
        for path in self._spools:
            with path.open("rb") as file, parquet.ParquetFile(file) as spool:
                for group in range(spool.num_row_groups):
                    spooled = spool.read_row_group(group, ["row", *columns])
                    rows = spooled["row"].to_numpy()
                    query = f"SELECT * FROM {table} WHERE row BETWEEN {rows[0]} AND {rows[-1]} ORDER BY row"
                    found: Any = self._connection.execute(query).fetchnumpy()
                    if len(found["row"]):
                        yield found, self._overlaid(spooled.take(np.searchsorted(rows, found["row"])))

    def _overlaid(self, spooled: pa.Table) -> pa.Table:
        """Returns a batch of a spool with the `changes` to its rows applied."""
        query = f"FROM changes WHERE row BETWEEN {spooled['row'][0]} AND {spooled['row'][-1]}"
        if not len(new := self._connection.sql(query).to_arrow_table()):
            return spooled
        new = new.take(compute.index_in(spooled["row"], new["row"]))
        for name in set(_CHANGEABLE).intersection(spooled.column_names):
            spooled = spooled.drop_columns(name).append_column(name, compute.coalesce(new[name], spooled[name]))
        return spooled


@contextmanager
def database(path: Path, spools: Sequence[Path]) -> Iterator[Database]:
    """Opens a new database at `path`, which must be in the same folder as the spools."""
    settings: Any = {
        "threads": cores(),
        "memory_limit": f"{_MEGABYTES_A_CORE * max(2, cores())}MB",
        "autoinstall_known_extensions": False,
    }
    folder = path.parent.resolve()
    location = str(folder / path.name)
    try:
        with ExitStack() as stack:
            if _MISREAD_IN_PATHS.search(location):
                # DuckDB follows a link to a database file, and so would see the name after all. It does not follow one
                # to its spill folder, so the tables are kept in memory here, and spill from there.
                folder = stack.enter_context(_plain_link_to(folder))
                location = ":memory:"
                settings["temp_directory"] = str(folder / f"{path.name}.tmp")
            connection = stack.enter_context(duckdb.connect(location, config=settings))
            connection.execute("SET enable_progress_bar = false")
            yield Database(connection, folder, spools)
    except (
        duckdb.IOException,
        duckdb.OutOfMemoryException,
        duckdb.TransactionException,
        duckdb.FatalException,
    ) as error:
        raise UserError(_explained(error, path.parent)) from None
    except (RuntimeError, duckdb.InterruptException) as error:
        if "interrupted" in str(error).lower():  # DuckDB's word for Ctrl-C
            raise KeyboardInterrupt from None
        raise


@contextmanager
def database_of(messages: Iterable[Message]) -> Iterator[Database]:
    """Opens a database of these messages in a temporary folder. Each message's `row` is its index."""
    with tempfile.TemporaryDirectory(prefix="megaplato-") as scratch:
        spool = Spool(Path(scratch, "messages.parquet"))
        for row, message in enumerate(messages):
            spool.add(row, message)
        with database(Path(scratch, "messages.duckdb"), spool.close()) as db:
            yield db


@contextmanager
def _plain_link_to(folder: Path) -> Iterator[Path]:
    """Yields a temporary symbolic link to the folder, at a path that DuckDB does not misread."""
    parent = "/tmp" if _MISREAD_IN_PATHS.search(tempfile.gettempdir()) else None
    with tempfile.TemporaryDirectory(prefix="megaplato-", dir=parent) as holder:
        link = Path(holder, "scratch")
        link.symlink_to(folder)
        yield link


def _explained(error: duckdb.Error, folder: Path) -> str:
    reason = str(error).partition("\n")[0].removesuffix(".")
    signs_of_full_disk = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "failed to offload"
    if any(sign in reason for sign in signs_of_full_disk):
        return (
            f"There is too little disk space for the working files in {folder}: {reason}. Free some, or put them "
            "elsewhere, with --scratch for prepare and with TMPDIR for other commands."
        )
    if isinstance(error, duckdb.OutOfMemoryException):
        return f"There is too little memory to sort and link the messages: {reason}."
    return f"The working files in {folder} cannot be used: {reason}."
