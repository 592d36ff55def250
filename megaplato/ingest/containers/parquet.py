"""The rows of a Parquet file."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.containers.file import InputFile, Record


def parquet_records(file: InputFile) -> Iterator[Record]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file.path) as table:
            rows = chain.from_iterable(_in_microseconds(batch).to_pylist() for batch in table.iter_batches(4096))
            yield from (Record(f"{file.path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, ValueError) as error:
        raise UserError(f"{file.path} cannot be read as Parquet: {error}") from None
    file.advance(file.path.stat().st_size)


def _in_microseconds(batch: Any) -> Any:
    """Python's times are no finer."""
    import pyarrow as pa

    fields = [f.with_type(pa.timestamp("us", f.type.tz)) if pa.types.is_timestamp(f.type) else f for f in batch.schema]
    return batch.cast(pa.schema(fields), safe=False)
