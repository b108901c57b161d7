"""From a table's batches to records. Every table format ends here."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from rlpipe.data.arrays import Array, Indices
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import NO_ID, DecodedFileWriter
from rlpipe.ingest.findings import some
from rlpipe.ingest.names import FIELDS, plain
from rlpipe.ingest.tables.cells import Cells, identifiers
from rlpipe.ingest.tables.columns import Columns, as_arrow
from rlpipe.ingest.tables.expression import Variable, expressions_of, variables_of
from rlpipe.ingest.tables.roles import Path, find_roles, globbed, label, named, unknown_column
from rlpipe.spaces import ObservationPart, ObservationSpec

FLAG_ROLES = ("terminated", "truncated", "done")


class TableLoader:
    def __init__(self, writer: DecodedFileWriter, decimal: str | None = ".") -> None:
        self.writer = writer
        self._decimal = decimal
        self._paths: list[Path] = []
        self._roles: dict[str, list[Path]] = {}
        self._extra: list[tuple[Path, int | None]] = []
        self._held: set[Path] = set()
        self._cells: dict[Path, Cells] = {}
        writer.header.table = True

    def choose(self, columns: Iterable[Path]) -> set[str]:
        """Give the columns their roles, and return the names of those that are needed."""
        settings, header = self.writer.settings, self.writer.header
        self._paths = paths = list(columns)
        roles = find_roles(paths, settings.columns, settings.reward is not None)
        self._roles = roles.columns
        variables = variables_of(expressions_of(settings.reward, settings.terminal))
        self._extra = [self._column_of(variable) for variable in variables]
        for pattern in settings.hold:
            if not (held := named(pattern, paths) or globbed(pattern, paths)):
                raise InputError(f"data.hold: {unknown_column(pattern, paths)}")
            self._held |= set(held)
        header.roles = {
            FIELDS.get(role, role): [label(path) for path in columns]
            for role, columns in self._roles.items()
        }
        if self._extra:
            header.roles["extra"] = [label(path) for path, _ in self._extra]
        used = roles.taken | {path for path, _ in self._extra}
        header.unused = [label(path) for path in paths if path not in used]
        for doubt in roles.doubts:
            self.writer.note("warning", "column-guess", doubt)
        return {path[0] for path in used}

    def _column_of(self, variable: Variable) -> tuple[Path, int | None]:
        name, entry = variable
        if entry is not None and len(numbered := named(f"{name}[{entry}]", self._paths)) == 1:
            return numbered[0], None
        found = named(name, self._paths)
        if len(found) != 1:
            why = f"{name!r} is several columns." if found else unknown_column(name, self._paths)
            raise InputError(f"in data.reward or data.terminal, {why}")
        return found[0], entry

    def add(self, columns: Columns, rows: Indices) -> None:
        """`rows` are the batch's places in the file."""
        if not len(rows):
            return
        if not self._roles:
            self.choose(list(columns))
        elif late := [path for path in columns if path not in self._paths]:
            self._refuse_late_roles(late, rows)
        batch = _Batch(self, columns, rows)
        fields = {
            FIELDS.get(role, role): batch.field(role, paths)
            for role, paths in self._roles.items()
            if role != "time"
        }
        if "time" in self._roles:
            from rlpipe.ingest.tables.times import read_times  # Only here is pandas needed.

            paths = self._roles["time"]
            arrays = [batch.array(path) for path in paths]
            fields["time"], fields["month_first"] = read_times(arrays, self.cells(paths[0]), rows)
        if self._extra:
            fields["extra"] = np.stack([batch.entry(*each) for each in self._extra], axis=1)
        if not self.writer.header.rows:
            self._describe()
        self.writer.add(row=rows, **fields)

    def cells(self, path: Path) -> Cells:
        if path not in self._cells:
            self._cells[path] = Cells(label(path), self.writer, self._decimal)
        return self._cells[path]

    def _refuse_late_roles(self, late: list[Path], rows: Indices) -> None:
        settings = self.writer.settings
        self._paths = self._paths + late
        roles = find_roles(self._paths, settings.columns, settings.reward is not None)
        if needed := [label(path) for path in late if path in roles.taken]:
            raise InputError(
                f"{some(needed)} first appear after row {rows[0]:,}. Give every row the same keys."
            )

    def _describe(self) -> None:
        header, paths = self.writer.header, self._roles["observation"]
        widths = [self.cells(path).width for path in paths]
        one_map = len({path[0] for path in paths}) == 1 and all(len(path) > 1 for path in paths)
        numbered = all(re.fullmatch(r"[a-z_]+(_\d+)*", plain(label(path))) for path in paths) and (
            len({re.sub(r"_\d+", "", plain(label(path))) for path in paths}) == 1
        )
        if one_map and not (numbered and set(widths) == {1}):
            parts = [
                ObservationPart(
                    path=tuple(int(k) if k.isdecimal() else k for k in p[1:]), shape=(w,)
                )
                for p, w in zip(paths, widths, strict=True)
            ]
            header.observation = ObservationSpec(parts=tuple(parts))
        else:
            mapped = self.writer.settings.columns.observation is not None
            names = tuple(self._entries("observation")) if mapped or not numbered else None
            header.observation = ObservationSpec.vector(sum(widths), names)
        sources = {FIELDS.get(role, role): paths for role, paths in self._roles.items()}
        sources["extra"] = [path for path, _ in self._extra]
        for name in ("observation", "action", "reward", "mask", "extra", "episode"):
            held = [path in self._held for path in sources.get(name, [])]
            if any(held):
                single = name in ("extra", "episode")
                widths = [1 if single else self.cells(path).width for path in sources[name]]
                header.held[name] = np.repeat(held, widths).tolist()

    def _entries(self, role: str) -> list[str]:
        return [
            label(path) if self.cells(path).width == 1 else f"{label(path)}[{entry}]"
            for path in self._roles[role]
            for entry in range(self.cells(path).width)
        ]


class _Batch:
    def __init__(self, loader: TableLoader, columns: Columns, rows: Indices) -> None:
        self._loader, self._columns, self._rows = loader, columns, rows

    def array(self, path: Path) -> Any:
        if path not in self._columns:
            return pa.nulls(len(self._rows))
        return as_arrow(self._columns[path])

    def _numbers(self, path: Path) -> Array:
        return self._loader.cells(path).numbers(self.array(path), self._rows)

    def entry(self, path: Path, entry: int | None) -> Array:
        values = self._numbers(path)
        if (entry or 0) >= values.shape[1] or (entry is None and values.shape[1] > 1):
            raise InputError(
                f"column {label(path)!r} has {values.shape[1]} values. In an expression, choose "
                f"one of them, as in {label(path)}[0]."
            )
        return values[:, entry or 0]

    def field(self, role: str, paths: list[Path]) -> Array:
        if role in ("episode", "agent"):
            pieces = [identifiers(self.array(path)) for path in paths]
            combined = pieces[0]
            for piece in pieces[1:]:
                combined = combined * 1_000_000_007 + piece
            return np.where((np.array(pieces) == NO_ID).any(0), NO_ID, combined)
        # Stacking whole columns and turning them once is several times quicker than filling rows.
        values = np.concatenate([self._numbers(path).T for path in paths]).T
        if role in FLAG_ROLES and (empty := np.isnan(values)).any():
            text = f"empty cells of {label(paths[0])!r} are read as false."
            self._loader.writer.note("info", "empty-flags", text)
            return np.where(empty, 0, values)
        return values
