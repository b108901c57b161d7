"""Some rows of a table, whose columns are read as numbers, names or times as they are asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from rlpipe.data.arrays import LOST, Array, Flags, Indices
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path, label
from rlpipe.formulas.expression import Variable
from rlpipe.formulas.lost import SPREADSHEET_ERRORS
from rlpipe.ingest.decoded import NO_ID, Mark
from rlpipe.ingest.tables.cells import Cells, distinct, identifiers
from rlpipe.ingest.tables.columns import Columns, as_arrow
from rlpipe.text import folded


class TableBatch:
    def __init__(
        self, columns: Columns, rows: Indices, cells: Callable[[Path], Cells], held: set[Path]
    ) -> None:
        self._columns, self.rows, self.cells, self.held = columns, rows, cells, held
        self.marks = np.zeros(len(rows), np.uint8)
        self._numbers: dict[Path, Array] = {}
        self._lost: dict[Path, Flags] = {}

    def lose(self, paths: set[Path], rows: Flags) -> None:
        """A verdict on a whole row says nothing of its empty cells, whose values may be held."""
        for path in paths:
            own = rows
            if len(paths) > 1 and path in self.held:
                texts, which = distinct(self.array(path))
                own = rows & np.array([bool(text.strip()) for text in texts])[which]
            self._lost[path] = self._lost.get(path, own) | own

    def array(self, path: Path) -> Any:
        if path not in self._columns:
            return pa.nulls(len(self.rows))
        return as_arrow(self._columns[path])

    def numbers(self, paths: list[Path]) -> Array:
        for path in paths:
            if path not in self._numbers:
                lost = self._lost.get(path)
                self._numbers[path] = self.cells(path).numbers(self.array(path), self.rows, lost)
        # Stacking whole columns and turning them once is several times quicker than filling rows.
        return np.concatenate([self._numbers[path].T for path in paths]).T

    def variable(self, path: Path, variable: Variable) -> Array:
        if variable.text is not None:
            texts, which = distinct(self.array(path))
            words = np.array([folded(text) for text in texts], object)
            same = np.where((path in self.held) & (words == ""), np.nan, words == variable.text)
            lost = np.isin(words, SPREADSHEET_ERRORS)[which] | self._lost.get(path, False)
            return np.where(lost, LOST, same[which])
        values, entry = self.numbers([path]), variable.entry
        if (entry or 0) >= values.shape[1] or (entry is None and values.shape[1] > 1):
            raise InputError(
                f"column {label(path)!r} has {values.shape[1]} values. In an expression, choose "
                f"one of them, as in {label(path)}[0]."
            )
        return values[:, entry or 0]

    def ids(self, paths: list[Path]) -> Indices:
        pieces = [identifiers(self.array(path)) for path in paths]
        combined = pieces[0]
        for piece in pieces[1:]:
            combined = combined * 1_000_000_007 + piece
        return np.where((np.array(pieces) == NO_ID).any(0), NO_ID, combined)

    def times(self, paths: list[Path]) -> dict[str, Array]:
        from rlpipe.ingest.tables.times import read_times  # Only here is pandas needed.

        found = read_times([self.array(path) for path in paths], self.cells(paths[0]), self.rows)
        self.marks[found.zoned] |= Mark.ZONED.value
        return {"time": found.day_first, "month_first": found.month_first}
