"""Tables in Parquet and Arrow files, RLlib's included, a batch at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlpipe.errors import InputError, as_damage
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.tables.columns import SAMPLE_ROWS, Columns, flatten_arrow
from rlpipe.ingest.tables.loader import TableLoader

BATCH_VALUES = 2_000_000


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _schema(path: Path) -> Any:
    with as_damage(pa.ArrowException, OSError), pa.OSFile(str(path)) as source:
        return pq.read_schema(source) if is_parquet(path) else _open_arrow(source).schema


def _open_arrow(source: Any) -> Any:
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)


def batches_of(
    path: Path, writer: DecodedFileWriter, columns: Collection[str], rows: int = 65536
) -> Iterator[Any]:
    """Record batches with those of `columns` that the file has."""
    names = [name for name in _schema(path).names if name in columns]
    with as_damage(pa.ArrowException, OSError), pa.OSFile(str(path)) as source:
        if is_parquet(path):
            # With its defaults, pyarrow's memory grows with the file.
            file = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 18)
            values = _count_values(file.metadata, set(names))
            writer.reserve(4 * values * (rows > SAMPLE_ROWS))
            most = max(1, BATCH_VALUES * file.metadata.num_rows // max(values, 1))
            yield from file.iter_batches(min(most, rows), columns=names, use_threads=False)
            return
        if isinstance(batches := _open_arrow(source), pa.ipc.RecordBatchFileReader):
            batches = map(batches.get_batch, range(batches.num_record_batches))
        for batch in batches:
            batch.validate(full=True)
            for start in range(0, len(batch), rows):
                yield batch.slice(start, rows).select(names)


def _count_values(metadata: Any, names: set[str]) -> int:
    chunks = (
        metadata.row_group(group).column(column)
        for group in range(metadata.num_row_groups)
        for column in range(metadata.num_columns)
    )
    return sum(
        chunk.num_values
        for chunk in chunks
        if not names.isdisjoint((chunk.path_in_schema, chunk.path_in_schema.split(".")[0]))
    )


def _columns(batch: Any) -> Columns:
    return flatten_arrow(zip(batch.schema.names, batch.columns, strict=True))


def read(path: Path, writer: DecodedFileWriter) -> None:
    schema = _schema(path)
    if schema.names == ["item"]:
        raise InputError(
            "it holds whole RLlib episodes, serialised in one column. Record them again with "
            "`output_write_episodes=False` and `output_compress_columns=[]`."
        )
    container = "Parquet" if is_parquet(path) else "Arrow"
    writer.header.format = f"RLlib {container}" if "eps_id" in schema.names else container
    load([path], writer)


def load(paths: list[Path], writer: DecodedFileWriter, left_out: Collection[str] = ()) -> None:
    """Files with the same columns, as one table."""
    loader = TableLoader(writer)
    fields = [field for field in _schema(paths[0]) if field.name not in left_out]
    needed = {field.name for field in fields}
    # Maps show their keys only in their rows, so a table with any is read whole.
    if not any("map<" in str(field.type) for field in fields):
        empty = flatten_arrow((field.name, pa.nulls(0, field.type)) for field in fields)
        flat = {field.name for field in fields if not field.type.num_fields}
        first = next(map(_columns, batches_of(paths[0], writer, flat, SAMPLE_ROWS)), {})
        needed = loader.choose({key: first.get(key, values) for key, values in empty.items()})
    start = 0
    for batch in (batch for path in paths for batch in batches_of(path, writer, needed)):
        loader.add(_columns(batch), np.arange(start, start := start + len(batch)))
    loader.finish()
