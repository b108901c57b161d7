"""From a table's batches to records. Every table format ends here."""

import re

from numpy.typing import ArrayLike

from rlpipe.data.arrays import Indices
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path, label
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.tables.batch import TableBatch
from rlpipe.ingest.tables.cells import Cells
from rlpipe.ingest.tables.columns import Columns, FirstCells
from rlpipe.ingest.tables.layouts import long_channels, own_time_channels, partial_channels
from rlpipe.ingest.tables.quality import QualityColumns
from rlpipe.ingest.tables.readings import ReadingsTable
from rlpipe.ingest.tables.roles import find_roles
from rlpipe.ingest.tables.wide import WideTable
from rlpipe.text import some

FEW_COLUMNS = 8


class TableLoader:
    def __init__(self, writer: DecodedFileWriter, decimal: str | None = ".") -> None:
        self.writer = writer
        self.labels: list[str] = []
        """The columns that name a row's episode, agent or tag."""
        self.used: set[Path] = set()
        self._decimal = decimal
        self._paths: dict[Path, None] = {}
        self._cells: dict[Path, Cells] = {}
        self._table: WideTable | ReadingsTable | None = None
        self._quality: QualityColumns | None = None
        writer.header.table = True

    def choose(self, first_rows: Columns) -> set[str]:
        """Give the columns their roles, and return the names of those that are needed."""
        self.writer.sample = sample = FirstCells(first_rows)
        self._paths = dict.fromkeys(sample)
        self._table = table = self._shape(sample)
        roles = self.writer.header.roles
        self.labels = [name for role in ("episode", "agent", "tag") for name in roles.get(role, [])]
        unused = (label(path) for path in sample if path not in table.used)
        self.writer.header.unused = [name for name in unused if name not in self.writer.header.tags]
        self._quality = QualityColumns(sample, table.used, table.measured, self.writer)
        self.used = {*table.used, *self._quality.judges}
        return {path[0] for path in self.used}

    def _shape(self, sample: FirstCells) -> WideTable | ReadingsTable:
        """A row is a step, or else it holds single readings."""
        data, writer = self.writer.settings, self.writer
        channels = long_channels(sample, data) if data.columns.tag or data.columns.value else []
        if channels := channels or own_time_channels(sample, data):
            return ReadingsTable(channels, sample, writer)
        try:
            return WideTable(sample, writer)
        except InputError as error:
            lacking = re.search(r"no column (matches|has)", str(error))
            if lacking and writer.one_of_several:
                channels = partial_channels(sample, writer)
            if channels := long_channels(sample, data) or channels:
                return ReadingsTable(channels, sample, writer)
            text = str(error)
            if lacking and list(sample)[:2] == [("0",), ("1",)]:
                text += " In a table with no header row, they are named by position, from 0."
            if lacking and 2 < len(sample) <= FEW_COLUMNS:
                text += " If each row holds one reading of one tag, name its columns in "
                text += "data.columns.tag, value and time."
            raise type(error)(text) from None

    def add(self, columns: Columns, rows: Indices, **more: ArrayLike) -> None:
        """`rows` are the batch's places in the file, and `more` are further fields."""
        if not len(rows):
            return
        if self._table is None:
            self.choose(columns)
        elif late := [path for path in columns if path not in self._paths]:
            self._refuse_late_roles(late, rows)
        assert self._table
        assert self._quality
        batch = TableBatch(columns, rows, self._cells_of, self._table.held)
        self._quality.judge(batch)
        if isinstance(self._table, ReadingsTable):
            self._table.add(batch)
        else:
            self.writer.add(**self._table.fields(batch), **more)

    def finish(self) -> None:
        self.writer.mark_losses()
        if self._quality:
            self._quality.finish()

    def _cells_of(self, path: Path) -> Cells:
        assert self._table
        if path not in self._cells:
            measured = path in self._table.measured
            self._cells[path] = Cells(label(path), self.writer, self._decimal, measured)
        return self._cells[path]

    def _refuse_late_roles(self, late: list[Path], rows: Indices) -> None:
        self._paths |= dict.fromkeys(late)
        if isinstance(self._table, ReadingsTable):
            return
        settings = self.writer.settings
        taken = find_roles(list(self._paths), settings.columns, settings.reward is not None).taken
        if needed := [label(path) for path in late if path in taken]:
            raise InputError(
                f"{some(needed)} first appear after row {rows[0]:,}. Give every row the same keys."
            )
