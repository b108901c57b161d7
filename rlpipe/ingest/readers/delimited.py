"""CSV and TSV, as programs write them and as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.errors import IncompleteLogError, NotALogError
from rlpipe.ingest.findings import some
from rlpipe.ingest.names import USUAL, plain
from rlpipe.ingest.readers.probe import Probe
from rlpipe.ingest.readers.text import lines_of, open_text, sample_of
from rlpipe.ingest.tables.spelling import decimal_marks, parse_number, tidy

DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
BATCH_CELLS = 400_000
SAMPLE_ROWS = 200
USUAL_NAMES = set(" ".join(USUAL.values()).split())
TOTALS = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|average):?\s*", re.IGNORECASE)
Row = tuple[int, list[str]]
"""A line's number and its cells."""


def recognises(probe: Probe) -> bool:
    return bool(probe.text.strip())


@dataclass
class Dialect:
    delimiter: str
    header_line: int
    names: list[str]
    body: list[list[str]]
    """The first rows below the header."""


def read(path: Path, writer: DecodedFileWriter) -> None:
    import pyarrow as pa

    from rlpipe.ingest.tables.columns import flatten_arrow
    from rlpipe.ingest.tables.loader import TableLoader

    dialect = _sniff(sample_of(path, writer.settings.encoding), writer)
    writer.header.format = "TSV" if dialect.delimiter == "\t" else "CSV"
    writer.header.lines = True
    loader = TableLoader(writer, _decimal_mark(dialect, writer))
    names = [name or f"column {number}" for number, name in enumerate(dialect.names, 1)]
    # A column of maps shows its keys only in its cells.
    has_maps = any(cell.startswith("{") for row in dialect.body[:20] for cell in row)
    needed = set(names) if has_maps else loader.choose([(name,) for name in dict.fromkeys(names)])
    if twice := [name for name, times in Counter(names).items() if times > 1 and name in needed]:
        raise InputError(f"line {dialect.header_line}: several columns are called {some(twice)}.")
    with open_text(path, writer.settings.encoding) as stream:
        rows = _body(_rows(lines_of(stream, writer), dialect.delimiter), dialect, writer)
        while batch := list(itertools.islice(rows, max(1, BATCH_CELLS // len(names)))):
            numbers, cells = zip(*batch, strict=True)
            columns = zip(names, zip(*cells, strict=True), strict=True)
            arrays = [
                (name, pa.array(texts, pa.string())) for name, texts in columns if name in needed
            ]
            loader.add(flatten_arrow(arrays), np.array(numbers))


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not blank."""
    if delimiter == " ":
        lines = (line.strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(cells) and (len(cells[0]) > 2 or "".join(cells).strip(" \t\xa0\x1a\0")):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}. A quotation mark may not be closed.") from None


def _sniff(sample: str, writer: DecodedFileWriter) -> Dialect:
    stated = re.match(r'"?sep=(.)', sample, re.IGNORECASE)
    candidates = []
    for delimiter in [stated[1]] if stated else DELIMITERS:
        lines = itertools.islice(io.StringIO(sample, newline=""), 20 * SAMPLE_ROWS)
        try:
            rows = list(itertools.islice(_rows(lines, delimiter), SAMPLE_ROWS))
        except InputError:
            continue
        if found := _find_header(rows, delimiter):
            candidates.append(found)
    if not candidates:
        raise NotALogError(
            "it is text, but no table with a header row was found in it. The header should name "
            "each column, with commas, semicolons or tabs between the names."
        )
    dialect = max(candidates, key=_plausibility)
    if dialect.delimiter not in ",\t":
        text = (
            f"cells are separated by {DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))}."
        )
        writer.note("info", "dialect", text)
    if dialect.header_line > 1:
        text = f"the header is on line {dialect.header_line}, and what is above it is passed over."
        writer.note("info", "dialect", text)
    return dialect


def _is_value(cell: str) -> bool:
    if re.match(r"\s*([\[{].*\d|\d+[-/.:]\d)", cell, re.DOTALL):
        return True
    return any(letter.isdigit() for letter in cell) and parse_number(cell, ".") is not None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(rows: list[Row], delimiter: str) -> Dialect | None:
    """The header is a row of words that is as wide as the rows of values below it."""
    values = [sum(map(_is_value, cells)) for _, cells in rows]
    of_values = [_filled(cells) for (_, cells), count in zip(rows, values, strict=True) if count]
    if not of_values:
        of_values = [_filled(cells) for _, cells in rows] or [0]
    width = max(2, sorted(of_values)[len(of_values) // 2])
    best: tuple[int, int, int] | None = None
    for index, (_, cells) in enumerate(rows):
        filled = _filled(cells)
        words = {plain(cell) for cell in cells}
        known = sum(word.rstrip("_0123456789") in USUAL_NAMES for word in words)
        # pandas calls an array's columns 0, 1, 2.
        numbered = best is None and {"0", "1"} <= set(cells) and known > 1
        if filled >= max(2, width - 1) and (values[index] < filled / 2 or numbered):
            best = max(best or (-1, 0, 0), (known, len(words - {""}), -index))
        elif values[index] >= max(2, filled / 2) and filled >= width:
            break
    if best is None:
        return None
    line, cells = rows[-best[2]]
    names = [" ".join(tidy(cell).split()) for cell in cells]
    names[0] = names[0].lstrip("# ") or names[0]  # NumPy's savetxt writes it as a comment.
    if delimiter == " " and names[0] == "#":
        del names[0]
    return Dialect(delimiter, line, names, [cells for _, cells in rows[1 - best[2] :]])


def _plausibility(dialect: Dialect) -> tuple[bool, bool, int]:
    fitting = [cells for cells in dialect.body if abs(len(cells) - len(dialect.names)) <= 1]
    return (
        len(fitting) >= len(dialect.body) / 2,
        dialect.delimiter != " ",
        sum(_is_value(cell) for cells in fitting[:20] for cell in cells),
    )


def _decimal_mark(dialect: Dialect, writer: DecodedFileWriter) -> str | None:
    if writer.settings.decimal:
        return writer.settings.decimal
    cells = [cell for row in dialect.body for cell in row]
    marks = decimal_marks(cells)
    if marks == {","}:
        writer.note("info", "dialect", "numbers have decimal commas. data.decimal says otherwise.")
    if len(marks) == 1:
        return marks.pop()
    # With no other evidence, only a file without commas in its numbers is beyond doubt.
    commas = any(re.search(r"\d,\d", cell) and not cell.startswith(("[", "{")) for cell in cells)
    return None if marks or commas or dialect.delimiter == ";" else "."


def _body(rows: Iterator[Row], dialect: Dialect, writer: DecodedFileWriter) -> Iterator[Row]:
    """The rows of values, each as wide as the header."""
    width = len(dialect.names)
    named = max(number for number, name in enumerate(dialect.names, 1) if name)
    labelled = bool(
        {"episode", "agent"} & {r for r, c in writer.header.roles.items() if dialect.names[0] in c}
    )
    usual = width - 1
    header: list[str] = []
    odd: list[Row] = []
    started = False
    for line, cells in rows:
        if line <= dialect.header_line:
            header = cells
            continue
        if cells == header:
            writer.note(
                "info", "dialect", "the header comes again further down, and is passed over."
            )
            continue
        is_row = labelled and _filled(cells) >= usual and any(map(_is_value, cells[1:]))
        if cells[0].startswith("#") and not cells[0][1:2].isupper() and not is_row:
            continue
        if cells[0][:1].isalpha() and TOTALS.fullmatch(cells[0]) and not is_row:
            writer.note("warning", "dialect", f"line {line} is read as totals, and passed over.")
            continue
        wordy = not (started and cells[-1]) and not any(map(_is_value, cells[:named]))
        if wordy and not started:
            writer.note("info", "dialect", f"line {line} holds no number, and is passed over.")
            continue
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"line {line} has {len(cells)} cells, but the header has {width}. A cell that "
                f"holds {DELIMITERS.get(dialect.delimiter, 'the separator')} needs quotation marks."
            )
        started = True
        if wordy or len(cells) < named:
            odd.append((line, cells))  # It may be a footer, or a row that is still being written.
            continue
        if odd:
            yield from ((number, _padded(short, width)) for number, short in odd)
            odd = []
        yield line, cells if len(cells) == width else _padded(cells, width)
    yield from _tail(odd, dialect, writer)


def _padded(cells: list[str], width: int) -> list[str]:
    return (cells + [""] * width)[:width]


def _tail(rows: list[Row], dialect: Dialect, writer: DecodedFileWriter) -> Iterator[Row]:
    width = len(dialect.names)
    often_short = sum(len(cells) < width for cells in dialect.body) > 2
    for line, cells in rows:
        if not _is_value(cells[0]) and sum(map(_is_value, cells)) <= 1:
            writer.note("info", "dialect", f"line {line} is read as a footer, and passed over.")
        elif often_short or writer.settings.bad_rows != "error":
            yield line, _padded(cells, width)
        else:
            raise IncompleteLogError(
                f"line {line} has only {len(cells)} of {width} cells, so the file may be cut "
                "short. Mend it, or set data.bad_rows to drop_rows."
            )
