"""Finding the header among a text table's first rows, and how the rows below it are laid out."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError
from rlpipe.formulas.columns import plain
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.names import READING_NAMES, USUAL, usual
from rlpipe.ingest.tables.spelling import is_date, is_value
from rlpipe.text import tidy

SAMPLE_ROWS = 200
FEW_ROWS = 12
MOST_COLUMNS = 100_000
USUAL_NAMES = set(" ".join([*USUAL.values(), *READING_NAMES.values()]).split())
ABOUT_TIME = re.compile("time|date|stamp|zeit|datum|fecha|hora|heure|temps$|tijd|^ts?$")
Row = tuple[int, list[str]]
"""A line's number and its cells."""


@dataclass
class TableHeader:
    line: int
    cells: list[str]
    """As they are written."""
    names: list[str]
    """One for each cell of a row."""
    body: list[list[str]]
    """The first rows below it."""
    continued: set[int] = field(default_factory=set)
    """The places in a row of cells that are the rest of the cell before them."""

    def rows_of_values(self) -> list[list[str]]:
        """Those of the first rows that are no units, comments or footers."""
        if len(self.body) > FEW_ROWS and len(set(map(len, self.body))) == 1:
            return list(filter(_has_value, self.body[:FEW_ROWS])) + self.body[FEW_ROWS:]
        return list(filter(_has_value, self.body))


def _has_value(cells: list[str]) -> bool:
    return any(map(is_value, cells))


def filled(cells: list[str]) -> int:
    return len(list(filter(str.strip, cells)))


def name_in(cell: str) -> str:
    return " ".join(tidy(cell).split())


def find_header(rows: list[Row], settings: DataSettings) -> TableHeader | None:
    """The header is a row of words that is as wide as the rows of values below it."""
    if any(len(cells) > MOST_COLUMNS for _, cells in rows[:1]):
        raise InputError(f"it has over {MOST_COLUMNS:,} columns, the limit for a table.")
    body = [cells for _, cells in rows]
    if body and {filled(body[0])} == set(map(len, body)):
        body = body[:FEW_ROWS]  # There is no title to look past.
    body = list(filter(_has_value, body)) or body
    if not body:
        return None
    typical = sorted(body, key=filled)[len(body) // 2]
    width, usual_values = max(2, filled(typical)), sum(map(is_value, typical))
    given = {plain(name) for _, names in settings.columns for name in names or ()}
    ranked: list[tuple[bool, bool, tuple[int, int], int, int]] = []
    for index, (_, cells) in enumerate(rows):
        size, values = filled(cells), sum(map(is_value, cells))
        words = {plain(cell) for cell in cells} - {""}
        known = [stem for word in words if (stem := word.rstrip("_0123456789")) in USUAL_NAMES]
        # pandas calls an array's columns 0, 1, 2.
        numbered = {"0", "1"} <= set(cells) and len(known) > 1
        numbered &= not any(rank[0] for rank in ranked)
        if size >= 2 and (values < size / 2 or numbered):
            unlike_a_row = numbered or (values < usual_values and not any(map(is_date, cells)))
            # Units such as s and A are usual names too.
            telling = (len(words & given), sum(len(stem) > 1 for stem in known))
            ranked.append((size >= width - 1, unlike_a_row, telling, len(words), -index))
            if size >= width and not unlike_a_row and any(all(rank[:2]) for rank in ranked):
                break
        elif values >= max(2, size / 2) and size >= width:
            break
    if not ranked:
        return None
    wide_enough, _, telling, _, place = max(ranked)
    if not (wide_enough or telling[0] or telling[1] > 1):
        return None
    line, cells = rows[-place]
    names = list(map(name_in, cells))
    names[0] = names[0].lstrip("# ") or names[0]  # NumPy's savetxt writes it as a comment.
    return TableHeader(line, cells, names, [cells for _, cells in rows[1 - place :]])


def fit_to_rows(header: TableHeader, delimiter: str, writer: DecodedFileWriter) -> None:
    """Where the rows all have more cells than the header, find out which the extra ones are."""
    body = header.rows_of_values()
    ((width, often),) = Counter(map(len, body)).most_common(1) or [(0, 0)]
    rows = [cells for cells in body if len(cells) == width]
    named = len(header.names)
    if width <= named or often < max(2, 0.8 * len(body)):
        return
    if not any(filled(cells[named:]) for cells in rows):
        return
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    while not any(columns[-1]):
        columns.pop()
    extra = len(columns) - named
    if len(continued := _continued(columns, delimiter)) == extra:
        header.continued = continued
        for place in sorted(continued):
            header.names.insert(place, "")
        text = "a cell of each row holds the separator without quotation marks, and is read whole."
    elif extra == 1 and (index := _index_name(columns, header.names, writer.settings)) is not None:
        header.names.insert(0, index)
        text = "each row starts with a cell that the header does not name."
    elif delimiter == "," and _may_be_split_numbers(columns, extra):
        raise InputError(
            f"each row has {len(columns)} cells, but the header has {named}, as when numbers hold "
            "commas. Save it with semicolons between the cells, or give each column a name."
        )
    else:
        header.names += [""] * extra
        text = f"the header names {named} columns, which are taken to be a row's first of {width}."
    writer.note("warning", "layout", text)


def _all(pattern: str, column: list[str]) -> bool:
    return all(re.fullmatch(pattern, cell) for cell in column)


def _continued(columns: list[list[str]], delimiter: str) -> set[int]:
    """Lists, and dates with their times."""
    pairs = [(r".*\d[-/.]\d+[-/.]\d+", r"\d+:\d\d.*"), (r".*\d:\d\d.*", "[AaPp][Mm]")]
    pairs += [(r"[A-Za-z]{3,9}\.? \d\d?", r"\d{4}( .*)?")]
    pairs += [(r".*\d:\d\d:\d\d", r"\d{3}")] if delimiter == "," else []
    continued, depth = set(), 0
    for place, (before, column) in enumerate(pairwise(columns), 1):
        depth += sum(map(before[0].count, "[(")) - sum(map(before[0].count, "])"))
        if depth > 0 or any(_all(one, before) and _all(other, column) for one, other in pairs):
            continued.add(place)
    return continued


def _index_name(columns: list[list[str]], names: list[str], settings: DataSettings) -> str | None:
    """R and pandas can write row names, and leave them out of the header."""
    given = [*(settings.columns.time or ()), *(settings.columns.step or ())]
    name = plain(names[0])
    timed = ABOUT_TIME.search(name) or name in map(plain, given)
    if is_date(columns[0][0]):
        return None if timed or not is_value(columns[-1][0]) else "timestamp"
    if not any(columns[0]):
        return ""
    if not _all("[0-9]{1,18}", columns[0]) or not _rises(columns[0], 1):
        return None
    counts_too = is_date(columns[1][0]) or (
        _all("[0-9]{1,18}", columns[1]) and _rises(columns[1], 0)
    )
    return "" if counts_too or not (timed or name in usual("step") + usual("episode")) else None


def _rises(column: list[str], least: int) -> bool:
    """It mostly counts up in ones, or for a `least` of 0 stays the same."""
    steps = [int(after) - int(before) for before, after in pairwise(column)]
    return sum(least <= step <= 1 for step in steps) > 0.75 * len(steps)


def _may_be_split_numbers(columns: list[list[str]], extra: int) -> bool:
    no_dots = not any(_all(r"-?\d*\.\d+", [cell]) for column in columns for cell in column)
    rest = r"\d+" if no_dots else r"\d{3}(\.\d*)?"
    splits = [_all(r"-?\d+", one) and _all(rest, other) for one, other in pairwise(columns)]
    return sum(splits) >= extra
