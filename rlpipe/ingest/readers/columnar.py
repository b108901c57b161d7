"""Tables in Parquet and Arrow files, RLlib's included."""

from pathlib import Path

import numpy as np

from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.probe import Probe


def recognises(probe: Probe) -> bool:
    return probe.head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"))


def read(path: Path, writer: DecodedFileWriter) -> None:
    import pyarrow as pa

    from rlpipe.ingest.readers.arrow import batches_of, first_rows, is_parquet, schema_of
    from rlpipe.ingest.tables.columns import flatten_arrow
    from rlpipe.ingest.tables.loader import TableLoader

    schema = schema_of(path)
    if schema.names == ["item"]:
        raise InputError(
            "it holds whole RLlib episodes, serialised in one column. Record them again with "
            "`output_write_episodes=False` and `output_compress_columns=[]`."
        )
    container = "Parquet" if is_parquet(path) else "Arrow"
    writer.header.format = f"RLlib {container}" if "eps_id" in schema.names else container
    loader = TableLoader(writer)
    needed = None
    # Maps show their keys only in their rows, so a table with any is read whole.
    if "map<" not in str(schema.types):
        empty = flatten_arrow((field.name, pa.nulls(0, field.type)) for field in schema)
        first = first_rows(path, [field.name for field in schema if not field.type.num_fields])
        needed = loader.choose({key: first.get(key[0], values) for key, values in empty.items()})
    start = 0
    for batch in batches_of(path, writer, needed):
        columns = flatten_arrow(zip(batch.schema.names, batch.columns, strict=True))
        loader.add(columns, np.arange(start, start := start + len(batch)))
    loader.finish()
