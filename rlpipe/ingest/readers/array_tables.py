"""Named arrays as a table, where the `data` settings choose among them or compute from them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from rlpipe.data.dataset import blocks
from rlpipe.errors import IncompleteLogError, InputError, NotALogError
from rlpipe.formulas.columns import Path, label
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.hdf5 import check_written
from rlpipe.ingest.tables.columns import SAMPLE_ROWS
from rlpipe.ingest.tables.loader import TableLoader
from rlpipe.spaces.images import looks_like_image

DEEPEST = 4


class ArrayTable:
    def __init__(self, first: Mapping[str, Any], writer: DecodedFileWriter) -> None:
        """`first` has the arrays of the whole file, or of its first episode."""
        self._writer, self._loader = writer, TableLoader(writer)
        self._unread: list[str] = []
        columns = self._columns(first)
        sample: dict[Path, Any] = {
            p: _arrow(p, a[:SAMPLE_ROWS]) if len(a.shape) == 1 else [] for p, a in columns.items()
        }
        try:
            if not columns:
                raise NotALogError("it holds no array of steps.")
            self._loader.choose(sample)
        except InputError as error:
            raise type(error)(" ".join([str(error), *self._unread[:1]])) from None
        self._needed = [path for path in columns if path in self._loader.used]

    def _columns(self, arrays: Mapping[str, Any]) -> dict[Path, Any]:
        """Those with a row for each step. Some may have one more, for the final observation."""
        found = dict(self._leaves(arrays, ()))
        lengths = Counter(array.shape[0] for array in found.values())
        steps = max(lengths, key=lambda size: (size > 1, lengths[size], size), default=0)
        given = [name for _, names in self._writer.settings.columns for name in names or ()]
        columns = {}
        for path, array in found.items():
            if abs(array.shape[0] - steps) > 1:
                continue
            # A matrix is split only where its columns have different roles, as in `data[0]`.
            if len(array.shape) == 2 and any(name.startswith(f"{path[-1]}[") for name in given):
                self._writer.reserve(8 * prod(array.shape))
                for entry, values in enumerate(np.asarray(array).T):
                    columns[(*path[:-1], f"{path[-1]}[{entry}]")] = values
            else:
                columns[path] = array
        return columns

    def _leaves(self, tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if isinstance(tree, tuple):
            tree = {str(place): member for place, member in enumerate(tree)}
        if not isinstance(tree, Mapping) and not tree.dtype.names:
            yield from [(path, tree)] if tree.shape and prod(tree.shape) else []
        elif len(path) < DEEPEST:
            for key in tree if isinstance(tree, Mapping) else tree.dtype.names:
                try:
                    member = tree[key]
                except IncompleteLogError:
                    raise
                except InputError as error:  # It matters only if the array is needed.
                    self._unread.append(str(error))
                else:
                    yield from self._leaves(member, (*path, key))

    def add(self, arrays: Mapping[str, Any], episode: int | None) -> None:
        columns = self._columns(arrays)
        if missing := [label(path) for path in self._needed if path not in columns]:
            raise InputError(f"episode {episode}: {missing[0]} is missing, or has another length.")
        columns = {path: columns[path] for path in self._needed}
        rows = max(array.shape[0] for array in columns.values())
        row_bytes = 8 * sum(prod(array.shape[1:]) for array in columns.values())
        self._writer.reserve(rows * row_bytes // 2)
        for path, array in columns.items():
            check_written(array, label(path))
        for block in blocks(rows, row_bytes):
            size = block.stop - block.start
            batch = {path: _arrow(path, array[block], size) for path, array in columns.items()}
            group = {} if episode is None else {"group": np.full(size, episode)}
            self._loader.add(batch, np.arange(block.start, block.stop), **group)

    def finish(self) -> None:
        self._loader.finish()


def _arrow(path: Path, values: Any, rows: int = 0) -> Any:
    """Filled up with empty cells to `rows`."""
    if looks_like_image(values.shape[1:], str(values.dtype)):
        raise InputError(
            f"{label(path)} holds images, and these cannot be read beside data.columns or a "
            "formula. Name other arrays in data.columns.observation."
        )
    if values.dtype.kind not in "biufM":
        array = pa.array([v.decode() if isinstance(v, bytes) else str(v) for v in values.ravel()])
    else:
        array = pa.array(np.ravel(values).astype(values.dtype.newbyteorder("=")))
    if values.ndim > 1:
        array = pa.FixedSizeListArray.from_arrays(array, prod(values.shape[1:]))
    return pa.concat_arrays([array, pa.nulls(max(0, rows - len(array)), array.type)])
