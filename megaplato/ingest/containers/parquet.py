"""The rows of a Parquet file."""

from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
from pyarrow import parquet

from megaplato.errors import UserError
from megaplato.ingest.containers.archives import open_stored
from megaplato.ingest.containers.file import InputFile, Record

_BATCH_ROWS = 512  # few, since each row may repeat a long system prompt


def parquet_records(file: InputFile) -> Iterator[Record]:
    try:
        # Python opens the file, since Arrow takes only names that are UTF-8.
        with open_stored(file.path, file.archive) as stream, parquet.ParquetFile(stream) as table:
            rows = chain.from_iterable(_in_microseconds(batch).to_pylist() for batch in table.iter_batches(_BATCH_ROWS))
            for number, row in enumerate(rows, 1):
                yield Record(f"{file.name}, row {number}", row)
    except (pa.ArrowException, ValueError) as error:
        raise UserError(f"{file.name} cannot be read as Parquet: {error}") from None
    file.advance(file.size or 0)


def _in_microseconds(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Rounds times to microseconds, since Python's are no finer."""
    fields = [
        field.with_type(pa.timestamp("us", field.type.tz)) if pa.types.is_timestamp(field.type) else field
        for field in batch.schema
    ]
    return batch.cast(pa.schema(fields), safe=False)
