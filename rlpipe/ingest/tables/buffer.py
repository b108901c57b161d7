"""A text table's good rows on their way to the loader, with marks where others were lost."""

from typing import Any

import numpy as np
import pyarrow as pa

from rlpipe.data.arrays import Array, Indices
from rlpipe.ingest.decoded import Mark
from rlpipe.ingest.tables.columns import flatten_arrow
from rlpipe.ingest.tables.header import Header
from rlpipe.ingest.tables.loader import TableLoader


class RowBuffer:
    def __init__(self, header: Header, loader: TableLoader, delimiter: str) -> None:
        self._continued, self._loader, self._delimiter = header.continued, loader, delimiter
        self.names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
        self.places = [n for n in range(len(self.names)) if n not in header.continued]
        """Those of the columns that are needed."""
        self.lines: list[int] = []
        self.rows: list[list[str]] = []
        self._losses: list[int] = []
        """The places in `rows` of those that follow lost ones."""
        self._block: tuple[list[Any], Indices, Array] | None = None
        """Columns that come before `rows`, whose last mark depends on what follows."""

    def mark_loss(self) -> None:
        self._losses.append(len(self.rows))

    def columns(self, rows: list[list[str]]) -> list[list[str]]:
        columns = []
        for place in self.places:
            stop = place + 1
            while stop in self._continued:
                stop += 1
            if stop == place + 1:
                columns.append([cells[place] for cells in rows])
            else:
                columns.append([self._delimiter.join(cells[place:stop]) for cells in rows])
        return columns

    def add_columns(self, columns: list[Any], first_line: int) -> None:
        marks = np.zeros(len(columns[0]), np.uint8)
        marks[0] = Mark.AFTER_LOSS.value * (len(self.rows) in self._losses)
        self.flush()
        self._losses = []
        self._block = columns, first_line + np.arange(len(marks)), marks

    def flush(self, spare: int = 0) -> None:
        """Hand on the rows but the last `spare`, whose marks depend on what follows."""
        size = len(self.rows) - spare
        marks = np.zeros(len(self.rows) + 2, np.uint8)
        losses = np.array(self._losses, np.int64)
        marks[losses] |= Mark.BEFORE_LOSS.value
        marks[losses + 1] |= Mark.AFTER_LOSS.value
        if self._block:
            self._block[2][-1] |= marks[0]
            self._load(*self._block)
            self._block = None
        if size:
            arrays = [pa.array(cells, pa.string()) for cells in self.columns(self.rows[:size])]
            self._load(arrays, np.array(self.lines[:size]), marks[1 : size + 1])
        del self.rows[:size], self.lines[:size]
        self._losses = [place - size for place in self._losses if place >= size]

    def _load(self, columns: list[Any], lines: Indices, marks: Array) -> None:
        names = (self.names[place] for place in self.places)
        self._loader.add(flatten_arrow(zip(names, columns, strict=True)), lines, marks)
