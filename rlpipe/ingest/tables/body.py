"""The lines below a text table's header. Each is a row, is damaged, or is passed over."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from rlpipe.errors import IncompleteLogError, InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.tables.columns import flatten_arrow
from rlpipe.ingest.tables.header import Row, TableHeader, filled, name_in
from rlpipe.ingest.tables.loader import TableLoader
from rlpipe.ingest.tables.spelling import is_value
from rlpipe.text import some

BATCH_CELLS = 400_000
FEWEST_ROWS = 100
MOST_WAITING = 1000
MOST_LABELS = 100_000
TOTALS = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|average):?\s*", re.IGNORECASE)
PLAIN_VALUE = r"^([-+]?\d+([.,]\d*)?([eE][-+]?\d+)?$|\d+[-/.:]\d|\d\d?[- ][A-Za-z]{3}[- ]\d\d)"
NUMBER_STARTS = frozenset("0123456789-")


class Unreadable(list[str]):
    """Stands for the cells of a line that cannot be split into any."""

    def __init__(self, why: str, rest: list[str] | None = None) -> None:
        self.why = why
        self.rest = rest
        """The cells after the damage, which may be a whole row."""


class Body:
    def __init__(
        self,
        header: TableHeader,
        loader: TableLoader,
        writer: DecodedFileWriter,
        delimiter: str = "",
    ) -> None:
        self._header, self._loader, self._writer = header, loader, writer
        self._delimiter, self._width = delimiter, len(header.names)
        self._names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
        self._places = [place for place in range(self._width) if place not in header.continued]
        """Those of the columns that are needed."""
        self._lines: list[int] = []
        self._rows: list[list[str]] = []
        sample = header.rows_of_values()
        self._lengths = _usual_lengths(sample, self._width)
        self._usual_length = (
            Counter(map(len, sample)).most_common(1)[0][0] if sample else self._width
        )
        self._sample = [self._padded(cells) for cells in sample if len(cells) in self._lengths]
        writer.title = header.title
        self._choose()
        first = [cells[0] for cells in self._sample[:10]]
        self._labelled = (
            2 * sum(map(is_value, first)) < len(first) or self._names[0] in loader.labels
        )
        """The first column holds names, and so may hold any word."""
        self._labels: set[str] = set()
        self._moves: list[int] = []
        """Where each column lies, once the header has come again in another order."""
        self._moved_width = 0
        self._started = False
        self._waiting: list[Row] = []
        """Odd lines, of which only what follows shows whether they are a footer or a title."""

    def _choose(self) -> None:
        # A column of maps shows its keys only in its cells.
        if not any(cell.startswith(("{'", '{"')) for cells in self._sample[:20] for cell in cells):
            paths = [(self._names[place],) for place in self._places]
            needed = self._loader.choose(dict(zip(paths, self._columns(self._sample), strict=True)))
            self._places = [place for place in self._places if self._names[place] in needed]
        if (roles := self._writer.header.roles).get("tag") and roles["time"][-1] in self._names:
            # A reading may lack the further columns that follow its time, as other tags fill them.
            core = [
                self._names.index(n) for r in ("tag", "time") for n in roles[r] if n in self._names
            ]
            if max(core) == self._names.index(roles["time"][-1]) >= 2:
                self._lengths |= set(range(max(core) + 1, self._width))
        counts = Counter(self._names[place] for place in self._places)
        if twice := [name for name, times in counts.items() if times > 1]:
            raise InputError(f"line {self._header.line}: several columns are called {some(twice)}.")

    def _columns(self, rows: list[list[str]]) -> Iterator[list[str]]:
        for place in self._places:
            stop = place + 1
            while stop in self._header.continued:
                stop += 1
            if stop == place + 1:
                yield [cells[place] for cells in rows]
            else:
                yield [self._delimiter.join(cells[place:stop]) for cells in rows]

    def _flush(self) -> None:
        if self._rows:
            self._load([pa.array(c, pa.string()) for c in self._columns(self._rows)], self._lines)
            del self._rows[:], self._lines[:]

    def _load(self, columns: list[Any], lines: ArrayLike) -> None:
        names = (self._names[place] for place in self._places)
        self._loader.add(flatten_arrow(zip(names, columns, strict=True)), np.asarray(lines))

    def read(self, rows: Iterable[Row]) -> None:
        width, labels = self._width, self._labels
        size = max(FEWEST_ROWS, BATCH_CELLS // width)
        lines, kept, calm = self._lines, self._rows, False
        for line, cells in rows:
            if (
                calm
                and len(cells) == width
                and (cells[0][:1] in NUMBER_STARTS or cells[0] in labels)
            ):
                lines.append(line)
                kept.append(cells)
            else:
                self._look_closer(line, cells)
                calm = self._started and not (self._waiting or self._moves)
            if len(kept) > size:
                self._flush()
        self._end()
        self._flush()
        self._loader.finish()

    def take_whole(self, split: Callable[[int, list[int]], list[Any] | None], line: int) -> int:
        """Many lines at once, if none needs a closer look. It returns how many they were.

        `split` is given a row's length and some places in it, and returns those columns.
        """
        size, places = self._usual_length, self._places
        if self._waiting or self._moves or self._header.continued or size not in self._lengths:
            return 0
        wanted = list(dict.fromkeys([0, *places, *range(self._width, size)]))
        if size < self._width or not (found := split(size, wanted)):
            return 0
        columns = dict(zip(wanted, found, strict=True))
        if any(pc.max(columns[place]).as_py() for place in range(self._width, size)):
            return 0
        valued = pc.match_substring_regex(columns[0], PLAIN_VALUE)
        words = (
            pc.unique(columns[0].filter(pc.invert(valued))).to_pylist()
            if valued.false_count
            else []
        )
        if any(word.startswith("#") or TOTALS.fullmatch(word) for word in words):
            return 0
        for place in places:
            if valued.false_count and place:
                valued = pc.or_(valued, pc.match_substring_regex(columns[place], PLAIN_VALUE))
        if valued.false_count or not set(words).isdisjoint(self._header.cells[:1]):
            return 0
        if self._labelled and len(self._labels) < MOST_LABELS:
            self._labels.update(filter(None, words))
        self._started = True
        self._flush()
        self._load([columns[place] for place in places], line + np.arange(len(valued)))
        return len(valued)

    @cached_property
    def _least_filled(self) -> int:
        return min((filled(c) for c in self._sample if not TOTALS.fullmatch(c[0])), default=2)

    @cached_property
    def _last_is_sparse(self) -> bool:
        return not all(cells[-1].strip() for cells in self._sample)

    def _look_closer(self, line: int, cells: list[str]) -> None:
        if isinstance(cells, Unreadable):
            self._unreadable(line, cells)
        elif not "".join(cells).strip(" \t\xa0\x1a"):
            self._writer.pass_over("blank", characters=len(cells) + sum(map(len, cells)))
        elif not self._is_header(line, cells):
            if self._moves and len(cells) == self._moved_width:
                cells = [cells[place] if place >= 0 else "" for place in self._moves]
            elif self._moves and any(map(is_value, cells)):
                why = f"has {len(cells)} cells, but the header above it has {self._moved_width}"
                self._unreadable(line, Unreadable(why))
                return
            self._classify(line, cells)

    def _classify(self, line: int, cells: list[str]) -> None:
        first, has_values = cells[0], any(map(is_value, cells))
        like_a_row = has_values and len(cells) in self._lengths
        named = self._labelled and like_a_row
        if first.startswith("#") and not first[1:2].isupper() and not named:
            if like_a_row and is_value(first.lstrip("# ")):
                self._writer.note("warning", "commented-out", f"line {line} is commented out.")
                self._writer.lose_line(line, "commented out")
            else:
                self._writer.pass_over("a comment", characters=sum(map(len, cells)))
        elif first not in self._labels and TOTALS.fullmatch(first):
            if named and filled(cells) >= self._least_filled:
                self._labels.add(first)  # An episode's or tag's name, unless it stays the last.
                self._waiting.append((line, cells))
            else:
                self._totals(line)
        elif not (has_values or self._started):
            self._writer.note(
                "info", "dialect", f"line {line} holds no number, and is passed over."
            )
            self._writer.pass_over("the header", characters=sum(map(len, cells)))
        elif len(cells) not in self._lengths or not (has_values or cells[-1]):
            self._waiting.append((line, cells))
            if len(self._waiting) > MOST_WAITING or (has_values and len(cells) > self._width):
                self._release()
        else:
            self._release()
            self._keep(line, cells)
            if has_values and first and len(self._labels) < MOST_LABELS and self._labelled:
                self._labels.add(first)

    def _is_header(self, line: int, cells: list[str]) -> bool:
        """Exports that were joined repeat it, and a logger that was changed may reorder it."""
        if [cells[0].lstrip("\ufeff"), *cells[1:]] == self._header.cells:
            self._moves = []
        elif any(map(is_value, cells)) or len(cells) < len(self._places):
            return False
        else:
            places = {name_in(cell): place for place, cell in enumerate(cells)}
            if any(self._names[place] not in places for place in self._places):
                return False
            self._moves = [places.get(name, -1) for name in self._names]
            self._moved_width = len(cells)
        self._end(complete=True)
        self._writer.note("info", "dialect", "the header comes again further down.")
        self._writer.pass_over("the header", characters=sum(map(len, cells)))
        self._started = False
        return True

    def _unreadable(self, line: int, cells: Unreadable) -> None:
        # What follows a stretch that was never written is whole, unless its first cell is cut.
        usual = len((self._rows or self._sample or [[""]])[-1][0])
        if cells.rest and len(cells.rest) == self._width and len(cells.rest[0]) >= usual:
            self._release()
            self._writer.note("warning", "lost-lines", f"line {line} {cells.why}.")
            self._writer.losses.append(line)
            self._look_closer(line, cells.rest)
        else:
            self._waiting.append((line, cells))
            if cells.rest != [] or len(self._waiting) > MOST_WAITING:
                self._release()

    def _totals(self, line: int) -> None:
        self._writer.note("warning", "totals", f"line {line} is read as totals, and passed over.")
        self._writer.pass_over("totals")

    def _release(self) -> None:
        for line, cells in self._waiting:
            if damage := self._damage(cells):
                self._writer.bad_line(line, damage)
            elif len(cells) == self._places[-1] + 1 and len(cells) not in self._lengths:
                text = f"line {line} has only {len(cells)} of {self._width} cells, and is dropped."
                self._writer.note("warning", "short-line", text + " The last may be cut.")
                self._writer.lose_line(line, "a short line")
            else:
                self._keep(line, cells)
        self._waiting = []

    def _damage(self, cells: list[str]) -> str | None:
        if isinstance(cells, Unreadable):
            return cells.why
        size, width = len(cells), self._width
        if size > width:
            shifted = (
                size not in self._lengths and self._last_is_sparse and cells[width - 1].strip()
            )
            if shifted or filled(cells[width:]):
                return f"has {size} cells, but the header has {width}"
        elif size not in self._lengths and size <= self._places[-1]:
            return f"has only {size} of {width} cells"
        return None

    def _end(self, complete: bool = False) -> None:
        """What waits at the table's end is a footer, or a row that is still being written."""
        waiting, self._waiting = self._waiting, []
        for line, cells in waiting:
            if isinstance(cells, Unreadable):
                self._writer.pass_over("blank")
            elif TOTALS.fullmatch(cells[0]):
                self._totals(line)
            elif (
                not is_value(cells[0])
                and cells[0] not in self._labels
                and (sum(map(is_value, cells)) <= 1)
            ):
                self._writer.note("info", "dialect", f"line {line} is no row, and is passed over.")
                self._writer.pass_over("a footer or title")
            elif (
                (damage := self._damage(cells))
                and not complete
                and (self._writer.settings.bad_rows == "error")
            ):
                raise IncompleteLogError(
                    f"line {line} {damage}, so the file may be cut short. Mend it, or set "
                    "data.bad_rows to drop_rows."
                )
            else:
                self._waiting.append((line, cells))
        self._release()

    def _keep(self, line: int, cells: list[str]) -> None:
        if len(cells) > self._width and filled(cells[self._width :]):
            self._writer.bad_line(line, str(self._damage(cells)))
            return
        self._started = True
        self._lines.append(line)
        self._rows.append(self._padded(cells))

    def _padded(self, cells: list[str]) -> list[str]:
        return cells if len(cells) == self._width else (cells + [""] * self._width)[: self._width]


def _usual_lengths(rows: list[list[str]], width: int) -> set[int]:
    """How many cells a row may have. A length that keeps coming is a layout, and not damage."""
    counts = Counter(map(len, rows))
    short = sum(often for length, often in counts.items() if length < width)
    ragged = short == len(rows) or short > max(2, len(rows) / 4)
    least = min(len(rows), max(3, len(rows) // 100 + 1))
    common = {length for length, often in counts.items() if often >= least and length > width}
    return {width, *common, *(range(2, width) if ragged else ())}
