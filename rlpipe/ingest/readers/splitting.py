"""Splitting lines into cells, so that a stray quotation mark spoils no line but its own."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.tables.body import Unreadable
from rlpipe.ingest.tables.header import Row
from rlpipe.ingest.tables.spelling import is_value

CLOSING = '"\n'
OPENS_A_LIST = re.compile(r"\s*([\[{(]|array\(|tensor\()")
CLOSES_A_LIST = re.compile(r"[\]})]\s*$")
SHORTEST = 50_000
"""For fewer characters, starting Arrow's reader costs more than it saves."""


class Splitter:
    """`width` is how many cells a row has. Without a `writer`, nothing is counted or noted."""

    def __init__(
        self,
        texts: Iterable[str],
        delimiter: str,
        width: int = 2,
        writer: DecodedFileWriter | None = None,
    ) -> None:
        """Each of the `texts` ends at the end of a line."""
        self._texts = iter(texts)
        self._delimiter, self._width, self._writer = delimiter, width, writer
        self._reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        self._ahead: deque[str] = deque()
        self._padding = re.compile(rf'(?<=[^\W\d])\0+(?=[{re.escape(delimiter)}"\r\n])')
        """The NULs with which a controller fills up a word."""

    def rows(
        self, number: int = 1, take_whole: Callable[[str, int], int] = lambda *_: 0
    ) -> Iterator[Row]:
        """`take_whole` is first offered each text, and says how many lines it took: all or none."""
        # The reader is fed one line at a time. It takes CLOSING too if a quotation is still open.
        feed: list[str] = []
        reader = self._reader(iter(feed.pop, None))
        for text in self._texts:
            number += (size := take_whole(text, number))
            self._look_ahead("" if size else text)
            while self._ahead:
                feed[:] = CLOSING, (line := self._ahead.popleft())
                try:
                    cells = self._after_nuls(line) if "\0" in line else next(reader)
                except csv.Error as error:
                    cells, feed[:] = Unreadable(f"cannot be split into cells ({error})"), [CLOSING]
                cells, size = (cells, 1) if feed else self._open_quotation(number, line, cells)
                yield number, cells
                number += size

    def _look_ahead(self, text: str) -> bool:
        lines = io.StringIO(text, newline="")
        self._ahead.extend(lines if self._delimiter != " " else (f"{s.strip()}\n" for s in lines))
        return bool(text)

    def _after_nuls(self, line: str) -> list[str]:
        if "\0" not in (trimmed := self._padding.sub("", line)):
            row = next(self._reader([trimmed]))
            if len(row) >= self._width:
                return row
        rest = line.lstrip("\0").strip("\r\n")
        cells = None if "\0" in rest else next(self._reader([rest]))
        return Unreadable("holds NUL bytes, as where a logger lost power, so rows are lost", cells)

    def _open_quotation(self, number: int, line: str, cells: list[str]) -> tuple[list[str], int]:
        """The row that starts on this line, and how many lines it has."""
        taken: list[str] = []
        is_list = OPENS_A_LIST.match(cells[-1])

        def lines() -> Iterator[str]:
            yield line
            rows = int(self._is_like_a_row(line))
            while self._ahead or self._look_ahead(next(self._texts, "")):
                taken.append(more := self._ahead.popleft())
                if not is_list and (rows := rows + self._is_like_a_row(more)) > 1:
                    return
                yield more

        try:
            whole = next(self._reader(lines(), strict=True))
        except csv.Error:
            whole = []
        if whole and (not is_list or CLOSES_A_LIST.search(whole[len(cells) - 1])):
            if self._writer:
                self._writer.pass_over("the rest of a cell of several lines", len(taken))
            return whole, 1 + len(taken)
        self._ahead.extendleft(reversed(taken))
        if self._writer:
            text = f"line {number} opens a quotation mark that is not closed. It is read as text."
            self._writer.note("warning", "stray-quote", text)
        return cells[:-1] + ('"' + cells[-1].rstrip("\r\n")).split(self._delimiter), 1

    def _is_like_a_row(self, line: str) -> bool:
        cells = line.replace('"', "").split(self._delimiter)
        lacking = max(0, self._width - len(cells))
        return lacking <= 1 and sum(map(is_value, cells)) > lacking


def count_lines(text: str) -> int:
    returns = text.count("\r") - text.count("\r\n") if "\r" in text else 0
    return text.count("\n") + returns + (not text.endswith(("\n", "\r")))


def split_regular(text: str, delimiter: str, size: int, places: list[int]) -> Any:
    """The columns at these places, if each line has `size` cells as `Splitter` would find them."""
    if len(text) < SHORTEST or delimiter == " " or not delimiter.isascii():
        return None
    if "\0" in text or ' "' in text:
        return None
    text += "" if text.endswith(("\n", "\r")) else "\n"
    lines = count_lines(text)
    # A quotation mark that is open at the end swallows this row.
    data = (text + delimiter * (size - 1) + "\n").encode()
    names = list(map(str, range(size)))
    wanted = [names[place] for place in places]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != lines + 1:
        return None
    columns = [column.combine_chunks()[:lines] for column in table.columns]
    if f"{delimiter} " in text or "\n " in text or text.startswith(" "):
        columns = [pyarrow.compute.ascii_ltrim(column, " ") for column in columns]
    return columns
