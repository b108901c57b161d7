"""One decoded file: what a reader makes of it, as fixed-size records on disk.

A reader calls `DecodedFileWriter.add` with blocks of these fields, and decides nothing else:

    observation, action     vectors
    reward
    next_observation        where the file stores it
    terminated, truncated   flags, where the file tells a true end from a cut-off
    done                    a flag for an end of either kind
    end                     set on an episode's last row, where the layout itself shows it
    idle                    the row only supplies an observation, as a closing row does
    mask, next_mask         the allowed choices
    row, group              the place in the file, where it is not the record's own number

Tables add `episode`, `agent`, `step`, `time`, `month_first` (the other reading of a date such as
01/02) and `extra` (the columns that expressions use), and leave the cutting to `tables.arrange`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array, check_lengths
from rlpipe.errors import InputError
from rlpipe.ingest.findings import Level
from rlpipe.spaces import ActionSpec, ObservationSpec

NO_ID = int(np.iinfo(np.int64).min)
TEXT_PER_BYTE = 8
"""A number takes 4 bytes once decoded, and seldom more than 32 as text."""
VECTORS = ("observation", "next_observation", "action", "mask", "next_mask", "extra")
TYPES = {
    **dict.fromkeys(("reward", "step", "time", "month_first", "extra"), "<f8"),
    **dict.fromkeys(("row", "group", "episode", "agent"), "<i8"),
    "idle": "?",
}


class FileInfo(BaseModel):
    """What a file says about its records."""

    format: str = ""
    observation: ObservationSpec = ObservationSpec(parts=())
    action: ActionSpec | None = None
    """The action space, where the file declares all of it."""
    action_kind: Literal["continuous", "discrete"] | None = None
    """Where the file declares it, if only through the type of an array."""
    roles: dict[str, list[str]] = {}
    unused: list[str] = []
    notes: list[tuple[Level, str, str]] = []
    env: str | None = None
    time_limit: int | None = None
    reference_scores: tuple[float, float] | None = None
    checked: bool = False
    """rlpipe wrote it, so settings that reinterpret a log's flags and actions do not apply."""
    table: bool = False
    """Its rows may be in any order, and its episodes may go on in other files."""
    lines: bool = False
    """`row` holds line numbers."""
    dated: bool = False
    """`time` holds seconds since 1970."""
    held: dict[str, list[bool]] = {}
    """For each entry of a field, whether an empty cell repeats the last value."""
    fields: list[tuple[str, str, tuple[int, ...]]] = []
    rows: int = 0


@dataclass(frozen=True)
class DecodedFile:
    label: str
    header: FileInfo
    path: Path

    @property
    def dtype(self) -> np.dtype[np.void]:
        return np.dtype(self.header.fields)

    def records(self) -> Array:
        """Mapped anew on each call, so that a thousand files are not all held open."""
        return np.asarray(np.memmap(self.path, self.dtype, "r", shape=(self.header.rows,)))


class DecodedFileWriter:
    def __init__(self, path: Path, settings: DataSettings, spent: int = 0) -> None:
        self.path = path
        self.settings = settings
        self.header = FileInfo()
        self._spent = spent
        path.write_bytes(b"")

    def note(self, level: Level, kind: str, text: str) -> None:
        if (level, kind, text) not in self.header.notes:
            self.header.notes.append((level, kind, text))

    def reserve(self, size: int) -> None:
        """Refuse now if `size` more bytes would pass the limit."""
        check_size(self._spent + size, self.settings)

    def reserve_text(self, characters: int) -> None:
        """Refuse now if this much text in all stands for more than the limit."""
        check_size(characters // TEXT_PER_BYTE, self.settings)

    def add(self, **fields: ArrayLike) -> None:
        arrays = {name: shaped(name, np.asarray(values)) for name, values in fields.items()}
        layout = [(name, TYPES.get(name, "<f4"), arrays[name].shape[1:]) for name in sorted(arrays)]
        if self.header.fields and layout != self.header.fields:
            raise InputError(_change_of_layout(self.header, layout))
        self.header.fields = layout
        rows = len(arrays["observation"])
        check_lengths({name: len(array) for name, array in arrays.items()}, rows)
        self.reserve(rows * np.dtype(layout).itemsize)
        records = np.empty(rows, layout)
        with np.errstate(over="ignore"):  # What float32 cannot hold is found as infinite later.
            for name, array in arrays.items():
                records[name] = array
        with self.path.open("ab") as file:
            file.write(records.data)
        self._spent += records.nbytes
        self.header.rows += rows


def shaped(name: str, array: Array) -> Array:
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(f"{name} should be an array of numbers, but holds {array.dtype}.")
    width = int(np.prod(array.shape[1:]))
    if not width:
        raise InputError(f"{name} has no values in its rows.")
    if name in VECTORS:
        return array.reshape(len(array), width)
    if width != 1:
        raise InputError(f"{name} should have one value for each step, but has {width}.")
    return array.reshape(len(array))


def _change_of_layout(header: FileInfo, layout: list[tuple[str, str, tuple[int, ...]]]) -> str:
    before, after = (
        {name: f"{shape[0] if shape else 1} values" for name, _, shape in fields}
        for fields in (header.fields, layout)
    )
    name = next(name for name in before | after if before.get(name) != after.get(name))
    return (
        f"{name} has {before.get(name, 'no values')} in the first {header.rows:,} rows, "
        f"and then {after.get(name, 'none')}. Every step needs the same fields and sizes."
    )


def check_size(size: int, settings: DataSettings) -> None:
    if size > settings.max_gigabytes * 1e9:
        raise InputError(
            f"the logs take at least {size / 1e9:.3g} GB once decoded, and the limit is "
            f"{settings.max_gigabytes:g} GB. Raise data.max_gigabytes, or name fewer files."
        )
