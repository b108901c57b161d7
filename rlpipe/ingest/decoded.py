"""One decoded file: what a reader makes of it, as fixed-size records on disk.

A reader calls `DecodedFileWriter.add` with blocks of these fields, and decides nothing else:

    observation, action     vectors. An observation with images ends with their key.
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
They also have `marks`. A table with one reading on each row has `tag`, `value` and `text` in place
of the observation, action and reward, until `tables.pivot` has turned it. The service's
log has `unit`, and `probe`: the test step on each action, in the order of their sorted names.
"""

import enum
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array, check_lengths
from rlpipe.data.dataset import blocks
from rlpipe.data.image_store import ImageStore
from rlpipe.errors import InputError
from rlpipe.ingest.findings import Level, on_bad_rows
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec

NO_ID = int(np.iinfo(np.int64).min)
TEXT_PER_BYTE = 8
"""A number takes 4 bytes once decoded, and seldom more than 32 as text."""
VECTORS = ("observation", "next_observation", "action", "mask", "next_mask", "extra", "probe")
TYPES = {
    **dict.fromkeys(("reward", "step", "time", "month_first", "extra", "value"), "<f8"),
    **dict.fromkeys(("row", "group", "episode", "agent", "unit", "tag"), "<i8"),
    "marks": "u1",
    "text": "<i2",
    "idle": "?",
}
MOST_NOTES = 100
MOST_ASIDE = 1_200_000
"""Lines that are no rows, beyond ten for each row. A spreadsheet may save a million blank ones."""


class Mark(enum.IntFlag):
    """What is known about a table's row besides its cells."""

    BEFORE_LOSS = 1
    """Rows are lost between it and the file's next."""
    AFTER_LOSS = 2
    ZONED = 4
    """Its time states its zone."""
    NOT_KEPT = 8


class FileInfo(BaseModel):
    """What a file says about its records."""

    format: str = ""
    observation: ObservationSpec = ObservationSpec(parts=())
    action: Action | None = None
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
    zoned: bool = False
    """Its times are true instants: they state their zone, or `data.timezone` does."""
    yearless: bool = False
    first_time: str = ""
    """As it is written, for messages."""
    held: dict[str, list[bool]] = {}
    """For each entry of a field, whether an empty cell repeats the last value."""
    fields: list[tuple[str, str, tuple[int, ...]]] = []
    rows: int = 0
    dropped: dict[str, int] = {}
    """Rows that have no record, by reason."""
    passed_over: dict[str, int] = {}
    """Lines that are no rows, by what they are."""
    tags: dict[str, int] = {}
    """Of a table with one reading on each row: each tag's number in the records."""
    tag_paths: dict[str, str] = {}
    """For a tag that is named by the end of a path in a title, the whole path."""
    words: dict[int, str] = {}
    """By that number, a tag's first value that is no number."""
    applied: list[str] = []
    """The parts of data.keep that its single readings were judged by."""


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
        with self.path.open("rb", buffering=0) as file:  # Given a path, NumPy would resolve it.
            return np.asarray(np.memmap(file, self.dtype, "r", shape=(self.header.rows,)))

    def images(self) -> ImageStore:
        return ImageStore(self.header.observation.pixels, _images_beside(self.path), False)

    def column(self, name: str) -> Array:
        """A copy of one field. Only a part of the file is mapped at a time."""
        values = np.empty(self.header.rows, self.dtype[name])
        for block in blocks(len(values), self.dtype.itemsize // 4):
            values[block] = self.records()[name][block]
        return values


def _images_beside(records: Path) -> Path:
    return records.with_name(f"{records.name}.images")


class DecodedFileWriter:
    def __init__(self, path: Path, settings: DataSettings, spent: int = 0) -> None:
        self.path = path
        self.settings = settings
        self.header = FileInfo()
        self.sample: Mapping[tuple[str, ...], list[str]] = {}
        """A table's first cells, by column."""
        self.name = ""
        self.one_of_several = False
        """Other files or sheets may hold the tags that it lacks."""
        self.names: list[str] = []
        self.title: list[str] = []
        """What the file or sheet is called, and the cells above its header. They may name a tag."""
        self.sections: list[DecodedFileWriter] = []
        self.losses: list[int] = []
        """The lines, or rows, of a table at which rows are lost."""
        self._spent = spent
        self._aside = 0
        self._noted: Counter[str] = Counter()
        self._images: ImageStore | None = None
        path.write_bytes(b"")

    def images(self, spec: ObservationSpec) -> ImageStore:
        self._images = self._images or ImageStore(spec.pixels, _images_beside(self.path))
        return self._images

    def section(self, name: str) -> "DecodedFileWriter":
        """A writer for a part of the file that is a log of its own."""
        path = self.path.with_name(f"{self.path.name}.{len(self.sections)}")
        spent = self.sections[-1]._spent if self.sections else self._spent
        self.sections.append(section := DecodedFileWriter(path, self.settings, spent))
        section.name = name
        return section

    def parts(self) -> list["DecodedFileWriter"]:
        return [each for each in (self, *self.sections) if each.header.rows]

    def note(self, level: Level, kind: str, text: str) -> None:
        if self._noted[kind] < MOST_NOTES and (level, kind, text) not in self.header.notes:
            self._noted[kind] += 1
            self.header.notes.append((level, kind, text))

    def drop(self, reason: str, rows: int = 1) -> None:
        self.header.dropped[reason] = self.header.dropped.get(reason, 0) + rows
        self._set_aside(rows)

    def lose_line(self, line: int, reason: str) -> None:
        self.losses.append(line)
        self.drop(reason)

    def bad_line(self, line: int, why: str) -> None:
        level, advice = on_bad_rows(self.settings)
        text = f"{'line' if self.header.lines else 'row'} {line} {why}.{advice}"
        self.note(level, "bad-rows", text)
        self.lose_line(line, "a damaged line")

    def mark_losses(self) -> None:
        if self.losses and self.header.rows:
            records = np.memmap(self.path, np.dtype(self.header.fields), "r+")
            after = np.searchsorted(records["row"], self.losses)
            records["marks"][after[after > 0] - 1] |= Mark.BEFORE_LOSS.value
            records["marks"][after[after < len(records)]] |= Mark.AFTER_LOSS.value

    def pass_over(self, what: str, lines: int = 1, characters: int = 0) -> None:
        self.header.passed_over[what] = self.header.passed_over.get(what, 0) + lines
        self._set_aside(lines + characters // 256)

    def _set_aside(self, lines: int) -> None:
        # They take no room, so data.max_gigabytes would never stop a compressed file of them.
        self._aside += lines
        if self._aside > MOST_ASIDE + 10 * self.header.rows:
            raise InputError(
                f"it holds little else than blank, damaged or other lines that are no rows. The "
                f"limit is {MOST_ASIDE:,} of them, and ten more for each row."
            )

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
            name, _, _ = min(set(layout) ^ set(self.header.fields))
            raise InputError(
                f"{name} appears, goes missing or changes its size after the first "
                f"{self.header.rows:,} rows. Every step needs the same fields and sizes."
            )
        self.header.fields = layout
        rows = len(arrays["observation" if "observation" in arrays else "tag"])
        check_lengths({name: len(array) for name, array in arrays.items()}, rows)
        self.reserve(rows * np.dtype(layout).itemsize)
        records = np.empty(rows, layout)
        with np.errstate(over="ignore"):  # What float32 cannot hold is found as infinite later.
            for name, array in arrays.items():
                records[name] = array
        with self.path.open("ab") as file:
            file.write(records.data)
        self._spent += records.nbytes + rows * self.header.observation.pixels
        self.header.rows += rows


def shaped(name: str, array: Array) -> Array:
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(f"{name} should be an array of numbers, but holds {array.dtype}.")
    width = math.prod(array.shape[1:])
    if not width:
        raise InputError(f"{name} has no values in its rows.")
    if name in VECTORS:
        return array.reshape(len(array), width)
    if width != 1:
        raise InputError(f"{name} should have one value for each step, but has {width}.")
    return array.reshape(len(array))


def check_size(size: int, settings: DataSettings) -> None:
    if size > settings.max_gigabytes * 1e9:
        raise InputError(
            f"the logs take at least {size / 1e9:.3g} GB once decoded, and the limit is "
            f"{settings.max_gigabytes:g} GB. Raise data.max_gigabytes, or name fewer files."
        )
