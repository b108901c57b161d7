"""The columns of a table with a step on each row, as the fields of its records."""

import re
from collections.abc import Callable

import numpy as np

from rlpipe.data.arrays import Array
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path, globbed, label, named, plain, unknown_column
from rlpipe.formulas.expression import Variable, expressions_of, variables_of
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.names import FIELDS
from rlpipe.ingest.tables.batch import TableBatch
from rlpipe.ingest.tables.columns import FirstCells
from rlpipe.ingest.tables.roles import FLAG_ROLES, find_roles
from rlpipe.spaces.specs import ObservationPart, ObservationSpec

MEASURED_ROLES = ("observation", "next_observation", "action", "reward")


def column_of(variable: Variable, paths: list[Path], setting: str) -> tuple[Path, Variable]:
    """The column, and the variable as it applies to that."""
    name, entry = variable.column, variable.entry
    if entry is not None and len(numbered := named(f"{name}[{entry}]", paths)) == 1:
        return numbered[0], variable._replace(entry=None)
    if len(found := named(name, paths)) != 1:
        why = f"{name!r} is several columns." if found else unknown_column(name, paths)
        quotes = " Text needs quotation marks: mode == 'AUTO'." if setting == "data.keep" else ""
        raise InputError(f"in {setting}, {why}{quotes}")
    return found[0], variable


class WideTable:
    def __init__(self, sample: FirstCells, writer: DecodedFileWriter) -> None:
        settings, paths = writer.settings, list(sample)
        self._writer = writer
        roles = find_roles(paths, settings.columns, settings.reward is not None, sample)
        self.roles = {FIELDS.get(role, role): each for role, each in roles.columns.items()}
        expressions = expressions_of(settings)
        setting_of = {v: each.setting for each in expressions.values() for v in each.variables}
        self.extra = [column_of(v, paths, setting_of[v]) for v in variables_of(expressions)]
        self.held: set[Path] = set()
        for pattern in settings.hold:
            if not (held := named(pattern, paths) or globbed(pattern, paths)):
                raise InputError(f"data.hold: {unknown_column(pattern, paths)}")
            self.held |= set(held)
        extra = [path for path, _ in self.extra]
        self._sources = self.roles | ({"extra": extra} if extra else {})
        self.used = roles.taken | set(extra)
        self.measured = {path for role in MEASURED_ROLES for path in self.roles.get(role, [])}
        self.measured |= set(extra) - roles.taken
        """Where data.missing_values applies, which it must not to a step or a flag."""
        writer.header.roles = {role: list(map(label, each)) for role, each in self._sources.items()}
        for text in roles.warnings:
            writer.note("warning", "column-guess", text)

    def fields(self, batch: TableBatch) -> dict[str, Array]:
        fields: dict[str, Array] = {"row": batch.rows, "marks": np.zeros(len(batch.rows), np.uint8)}
        for role, paths in self.roles.items():
            if role == "time":
                fields |= batch.times(paths)
            else:
                fields[role] = (batch.ids if role in ("episode", "agent") else batch.numbers)(paths)
            if role in FLAG_ROLES and (empty := np.isnan(fields[role])).any():
                text = f"empty cells of {label(paths[0])!r} are read as false."
                self._writer.note("info", "empty-flags", text)
                fields[role] = np.where(empty, 0, fields[role])
        if self.extra:
            columns = [batch.variable(path, each) for path, each in self.extra]
            fields["extra"] = np.stack(columns, axis=1)
        if not self._writer.header.rows:
            self.describe(lambda path: batch.cells(path).width)
        return fields

    def describe(self, width: Callable[[Path], int]) -> None:
        """Tell the header what the observation is made of, and which entries are held."""
        header, paths = self._writer.header, self.roles["observation"]
        widths = list(map(width, paths))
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
            names = tuple(
                label(path) if size == 1 else f"{label(path)}[{entry}]"
                for path, size in zip(paths, widths, strict=True)
                for entry in range(size)
            )
            mapped = self._writer.settings.columns.observation is not None
            header.observation = ObservationSpec.vector(
                sum(widths), names if mapped or not numbered else None
            )
        for name in ("observation", "action", "reward", "mask", "extra", "episode"):
            held = [path in self.held for path in self._sources.get(name, [])]
            if any(held):
                single = name in ("extra", "episode")
                widths = [1 if single else width(path) for path in self._sources[name]]
                header.held[name] = np.repeat(held, widths).tolist()
