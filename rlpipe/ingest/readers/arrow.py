"""Parquet and Arrow files, a batch at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.errors import IncompleteLogError

FIRST_ROWS = 200
BATCH_VALUES = 2_000_000


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise IncompleteLogError(f"the file is cut short or damaged ({error}).") from None


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _open_arrow(source: Any) -> Any:
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)


def schema_of(path: Path) -> Any:
    with _explained(), pa.OSFile(str(path)) as source:
        return pq.read_schema(source) if is_parquet(path) else _open_arrow(source).schema


def first_rows(path: Path, names: list[str]) -> dict[str, Any]:
    with _explained(), pa.OSFile(str(path)) as source:
        if is_parquet(path):
            file = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 16)
            batches = file.iter_batches(FIRST_ROWS, columns=names, use_threads=False)
        elif isinstance(batches := _open_arrow(source), pa.ipc.RecordBatchFileReader):
            batches = map(batches.get_batch, range(batches.num_record_batches))
        for batch in batches:
            batch.validate(full=True)
            pairs = zip(batch.schema.names, batch[:FIRST_ROWS].columns, strict=True)
            return {name: values for name, values in pairs if name in set(names)}
    return {}


def batches_of(
    path: Path, writer: DecodedFileWriter, columns: Collection[str] | None = None
) -> Iterator[Any]:
    """Record batches with those of `columns` that the file has."""
    with _explained():
        if is_parquet(path):
            yield from _parquet_batches(path, writer, columns)
            return
        with pa.OSFile(str(path)) as source:
            reader = _open_arrow(source)
            is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
            names = [name for name in reader.schema.names if columns is None or name in columns]
            numbers = range(reader.num_record_batches) if is_file else ()
            for batch in map(reader.get_batch, numbers) if is_file else reader:
                batch.validate(full=True)
                for start in range(0, len(batch), 65536):
                    yield batch.slice(start, 65536).select(names)


def _parquet_batches(
    path: Path, writer: DecodedFileWriter, columns: Collection[str] | None
) -> Iterator[Any]:
    # With its defaults, pyarrow's memory grows with the file.
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 18) as file:
        names = [name for name in file.schema_arrow.names if columns is None or name in columns]
        metadata, wanted = file.metadata, set(names)
        chunks = (
            metadata.row_group(group).column(column)
            for group in range(metadata.num_row_groups)
            for column in range(metadata.num_columns)
        )
        values = sum(
            chunk.num_values
            for chunk in chunks
            if not wanted.isdisjoint((chunk.path_in_schema, chunk.path_in_schema.split(".")[0]))
        )
        writer.reserve(4 * values)
        rows = max(1, BATCH_VALUES * metadata.num_rows // max(values, 1))
        yield from file.iter_batches(min(rows, 65536), columns=names, use_threads=False)
