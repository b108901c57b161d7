"""A log in order: the records of one file, or of several that make one table."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array, Flags, Indices
from rlpipe.data.dataset import blocks
from rlpipe.ingest.decoded import DecodedFile, FileInfo, Mark
from rlpipe.ingest.findings import Findings, Level, Place, on_bad_rows
from rlpipe.text import count


class LogFile(NamedTuple):
    label: str
    first: int
    """The number of its first record."""
    lines: bool
    """Its places are line numbers."""


@dataclass
class Log:
    decoded: DecodedFile
    files: list[LogFile]
    data: DataSettings
    """The settings that are still to be applied to it."""
    findings: Findings
    order: Indices | None = None
    """The records to use, where that is not all of them as they lie."""
    computed: dict[str, Array] = field(default_factory=dict)
    """Fields that are in order already, and that stand in for the records' own."""
    open_ended: bool = False
    """`end` marks only breaks in the record, so there may be other ends between them."""
    windowed: bool = True
    permutations: dict[str, Indices] = field(default_factory=dict)
    """They put the entries of `observation` and `action` in the dataset's order."""
    cuts: list[float] = field(default_factory=list)
    """Times across which no transition may reach."""
    rows_read: int = field(init=False)

    def __post_init__(self) -> None:
        self.rows_read = self.header.rows + sum(self.header.dropped.values())

    @property
    def header(self) -> FileInfo:
        return self.decoded.header

    def __len__(self) -> int:
        return self.header.rows if self.order is None else len(self.order)

    def __contains__(self, name: str) -> bool:
        return name in self.computed or name in (self.decoded.dtype.names or ())

    def width(self, name: str) -> int:
        return int(self.decoded.dtype[name].shape[0])

    def column(self, name: str) -> Array:
        """One narrow field of every row."""
        if name in self.computed:
            return self.computed[name]
        values = self.decoded.column(name)
        return values if self.order is None else values[self.order]

    def record_numbers(self, rows: Indices) -> Indices:
        """Where these rows lie among the records."""
        return rows if self.order is None else self.order[rows]

    def values(self, name: str, rows: Indices) -> Array:
        """One field of some rows."""
        return np.asarray(self.decoded.records()[name][self.record_numbers(rows)])

    def flag(self, name: str) -> Array:
        return self.column(name) > 0 if name in self else np.zeros(len(self), bool)

    def marked(self, mark: Mark) -> Array:
        return np.asarray(self.column("marks") & mark.value > 0)

    def flagged(self) -> Array:
        """Whether a row has an end flag of any kind."""
        return np.asarray(self.flag("terminated") | self.flag("truncated") | self.flag("done"))

    def keep(self, rows: Array) -> None:
        """Narrow or reorder the log, by a mask or by row numbers."""
        self.order = (np.arange(len(self)) if self.order is None else self.order)[rows]
        self.computed = {name: values[rows] for name, values in self.computed.items()}

    def drop(self, rows: Flags, reason: str) -> None:
        if rows.any():
            self.findings.drop(rows.sum(), reason)
            self.keep(~rows)

    def cut_out(self, rows: Flags, reason: str) -> None:
        """Drop them from a log in order, whose episodes then end before them."""
        if rows.any():
            self.computed["end"] = self.flag("end") | np.append(rows[1:], False)
        self.drop(rows, reason)

    def lose(self, rows: Flags, reason: str) -> None:
        """Drop them from a log in its files' order. Their neighbours there are marked."""
        if rows.any():
            self.computed["marks"] = marks = self.column("marks").copy()
            marks[:-1][rows[1:]] |= Mark.BEFORE_LOSS.value
            marks[1:][rows[:-1]] |= Mark.AFTER_LOSS.value
        self.drop(rows, reason)

    def note(self, level: Level, kind: str, text: str, *where: Any) -> None:
        """A finding about it. `where` is as for `place`."""
        self.findings.add(level, kind, text, self.place(*where))

    def note_bad_rows(self, text: str, *where: Any) -> None:
        level, advice = on_bad_rows(self.data)
        self.note(level, "bad-rows", text + advice, *where)

    def blocks(self) -> Iterator[tuple[slice, dict[str, Array], dict[str, Array]]]:
        """Each block's place, its fields, and those of the rows one later (or of the last row)."""
        records = self.decoded.records()
        whole = records.view(f"V{records.itemsize}")  # Gathering plain bytes is far quicker.
        for block in blocks(len(self), records.itemsize):
            rows = np.minimum(np.arange(block.start, block.stop + 1), len(self) - 1)
            taken = whole[self.record_numbers(rows)].view(records.dtype)
            fields = {name: taken[name] for name in records.dtype.names or ()}
            fields |= {name: values[rows] for name, values in self.computed.items()}
            for role, permutation in self.permutations.items():
                for name in {role, f"next_{role}"} & fields.keys():
                    fields[name] = fields[name][:, permutation]
            yield (
                block,
                {name: values[:-1] for name, values in fields.items()},
                {name: values[1:] for name, values in fields.items()},
            )

    def file_numbers(self) -> Indices:
        if "file" in self.computed:
            return self.computed["file"]
        records = self.record_numbers(np.arange(len(self)))
        return np.searchsorted([file.first for file in self.files], records, "right") - 1

    def place(self, row: int | None = None, role: str | None = None, entry: int = 0) -> Place:
        """Where a row, and an entry of one of its fields, came from."""
        place = Place(column=self.column_name(role, entry) if role else None)
        if row is None:
            others = len(self.files) - 1
            place.file = self.files[0].label + (f" and {others:,} more" if others else "")
            return place
        index = int(row if self.order is None else self.order[row])
        if "file" in self.computed:
            place.file, first, lines = self.files[self.computed["file"][row]]
        else:
            place.file, first, lines = next(f for f in reversed(self.files) if f.first <= index)
        record = self.decoded.records()[index]
        if "row" in self.computed:
            number = int(self.computed["row"][row])
        else:
            number = int(record["row"]) if "row" in self else index - first
        place.episode = int(record["group"]) if "group" in self else None
        place.line, place.row = (number, None) if lines else (None, number)
        return place

    def column_name(self, role: str, entry: int = 0) -> str:
        if (permutation := self.permutations.get(role.removeprefix("next_"))) is not None:
            entry = int(permutation[entry])
        names = self.header.roles.get(role) or [role]
        if role in ("episode", "time", "tag"):
            return " + ".join(names)
        if role == "value" and len(names) > 1:
            return " or ".join(names)
        shape = () if role in self.computed else self.decoded.dtype[role].shape
        if len(names) == (shape[0] if shape else 1):
            return names[entry]
        return f"{names[0] if len(names) == 1 else role}[{entry}]"


def unplaced(log: Log, role: str, rows: Flags) -> str:
    text = f"the {role} is missing or cannot be read, in {count(rows.sum(), 'row')}."
    return text + how_to_read_times(log) * (role == "time")


def how_to_read_times(log: Log) -> str:
    first = f" The first is {log.header.first_time!r}." if log.header.first_time else ""
    return f"{first} data.time_format says how dates are written, in strptime's notation."
