"""Logs that are held in Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlpipe.data.arrays import check_lengths
from rlpipe.errors import InputError
from rlpipe.store.disk import replacing

if TYPE_CHECKING:
    import pandas as pd


def save_log(path: str | os.PathLike[str], steps: "Mapping[str, Any] | pd.DataFrame") -> Path:
    """Write steps to a Parquet file that `data.path` can name, and return its absolute path.

    `steps` is a DataFrame, or a dict of arrays with one row for each step, such as
    `observations`, `actions`, `rewards`, `terminals` and `timeouts`. An observation may be a dict
    or tuple of arrays. Names are found or mapped as for any table. The file is replaced whole.
    """
    file = Path(path).expanduser().absolute()
    if file.suffix != ".parquet":
        raise InputError(f"save_log writes Parquet, so {file.name} should end in .parquet.")
    try:
        table = as_table(steps) if isinstance(steps, Mapping) else _frame_as_table(steps)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"The steps cannot be saved as a table: {error}") from None
    with replacing(file) as part:
        pq.write_table(table, part)
    return file


def _frame_as_table(frame: "pd.DataFrame") -> Any:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"steps should be a DataFrame or a dict of arrays, not {type(frame)}.")
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("timestamp")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names = [".".join(map(str, n)).strip(".") if isinstance(n, tuple) else str(n) for n in frame]
    return pa.Table.from_pandas(frame.set_axis(names, axis=1), preserve_index=False)


def as_table(arrays: Mapping[str, Any]) -> Any:
    return pa.Table.from_struct_array(_as_struct(arrays, ""))


def _as_struct(arrays: Mapping[Any, Any], prefix: str) -> Any:
    columns = {str(key): _as_column(values, f"{prefix}{key}") for key, values in arrays.items()}
    lengths = {prefix + name: len(column) for name, column in columns.items()}
    sizes = list(lengths.values())
    check_lengths(lengths, max(sizes, key=sizes.count, default=0))
    return pa.StructArray.from_arrays(list(columns.values()), list(columns))


def _as_column(values: Any, name: str) -> Any:
    if isinstance(values, tuple):
        values = dict(enumerate(values))
    if isinstance(values, Mapping):
        return _as_struct(values, f"{name}.")
    array = np.asarray(values)
    if not array.ndim:
        raise InputError(f"{name} is one value, where one entry for each step is needed.")
    column = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column
