"""Some rows of a table, whose columns are read as numbers, names or times as they are asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.data.arrays import LOST, Array, Flags, Indices
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path, label
from rlpipe.formulas.expression import Variable
from rlpipe.formulas.lost import SPREADSHEET_ERRORS
from rlpipe.ingest.decoded import NO_ID, Mark
from rlpipe.ingest.tables.cells import Cells, distinct, identifiers
from rlpipe.ingest.tables.columns import Columns, as_arrow
from rlpipe.ingest.tables.spelling import MISSING
from rlpipe.text import folded


class TableBatch:
    def __init__(
        self, columns: Columns, rows: Indices, cells: Callable[[Path], Cells], held: set[Path]
    ) -> None:
        self._columns, self.rows, self.cells, self.held = columns, rows, cells, held
        self._times: dict[tuple[Path, ...], dict[str, Array]] = {}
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

    def coalesce(self, paths: list[Path]) -> None:
        """Give the first of these columns, in each row, the first of their cells that is filled."""
        if len(paths) > 1:
            texts = [self.array(path).cast(pa.string()) for path in paths]
            words = (pc.utf8_lower(pc.utf8_trim_whitespace(each)) for each in texts)
            empty = (pc.is_in(each, pa.array(sorted(MISSING))) for each in words)
            self._columns[paths[0]] = pc.coalesce(
                *map(pc.if_else, empty, [None] * len(texts), texts)
            )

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

        if (key := tuple(paths)) not in self._times:
            found = read_times(list(map(self.array, paths)), self.cells(paths[0]), self.rows)
            marks = found.zoned * np.uint8(Mark.ZONED.value)
            self._times[key] = {"time": found[0], "month_first": found[1], "marks": marks}
        return self._times[key]
