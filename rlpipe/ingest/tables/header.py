"""Finding the header among a text table's first rows, and how the rows below it are laid out."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice, pairwise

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
PER_TAG = re.compile(f"{ABOUT_TIME.pattern}|value|wert|qualit|status")
VALUE_NAMES = READING_NAMES["value"].split()
LONGEST_PREAMBLE = 5000
Row = tuple[int, list[str]]
"""A line's number and its cells."""


@dataclass
class TableHeader:
    line: int
    """Where there is no header, the line before the first row, and it has no `cells`."""
    cells: list[str]
    """As they are written."""
    names: list[str]
    """One for each cell of a row."""
    body: list[list[str]]
    """The first rows below it."""
    title: list[str] = field(default_factory=list)
    """The cells above it."""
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


def find_header(
    lines: Iterable[Row], last: list[Row], settings: DataSettings
) -> TableHeader | None:
    """`last` are rows from further down, which show what the table's own look like."""
    rows = list(islice(lines := (row for row in lines if filled(row[1])), SAMPLE_ROWS))
    if any(len(cells) > MOST_COLUMNS for _, cells in rows[:1]):
        raise InputError(f"it has over {MOST_COLUMNS:,} columns, the limit for a table.")
    given = {plain(name) for _, names in settings.columns for name in names or ()}
    start = 0
    if shapes := Counter(_shape(cells) for _, cells in last if _has_value(cells)):
        ((shape, _),) = shapes.most_common(1)
        if not any(_shape(cells) == shape and _has_value(cells) for _, cells in rows[-FEW_ROWS:]):
            rows += islice(lines, LONGEST_PREAMBLE)
        start = _end_of_preamble(rows, shape, given)
    rows += islice(lines, max(0, start + SAMPLE_ROWS - len(rows)))
    table = rows[start : start + SAMPLE_ROWS]
    header = _row_of_names(table, given)
    if not header or _counts_columns(header, settings, given):
        header = _by_position(rows)
    if header:
        above = [cells for line, cells in rows if line < header.line + (not header.cells)]
        header.title = [cell for cells in above[-20:] for cell in cells[:20]]
        header.names = _told_apart(header.names, above[-1] if above else [])
    return header


def _counts_columns(header: TableHeader, settings: DataSettings, given: set[str]) -> bool:
    """A title, or a first row of mostly words, looks like names. Tags may be numbers too."""
    own = [
        name for role in ("time", "tag", "value") for name in getattr(settings.columns, role) or ()
    ]
    telling = {plain(name) for name in header.names} & (USUAL_NAMES | given)
    wanted = own if telling else [*own, *(settings.columns.action or ())]
    return any(name.isdecimal() and name not in header.names for name in wanted)


def _shape(cells: list[str]) -> tuple[int, bool]:
    return len(cells), is_value(cells[0])


def _end_of_preamble(rows: list[Row], shape: tuple[int, bool], given: set[str]) -> int:
    """The place of the table's header, if what is above it looks like a table of other things."""
    worded = [n for n, (_, cells) in enumerate(rows) if filled(cells) > 1 and not _has_value(cells)]
    names = {place: {plain(cell) for cell in rows[place][1]} - {""} for place in worded}
    for place in worded:
        below = [cells for _, cells in rows[place + 1 : place + 6] if _has_value(cells)]
        if len(names[place]) < shape[0] / 2 or shape not in map(_shape, below):
            continue
        earlier = {name for other in worded if other < place for name in names[other]}
        if 2 * len(earlier & names[place]) >= len(names[place]) or len(earlier & given) > 1:
            return 0  # The same table, which has gained a column.
        usual_here, usual_earlier = (len(each & USUAL_NAMES) for each in (names[place], earlier))
        if usual_here < usual_earlier and not names[place] & given:
            continue  # A remark among the rows.
        named_later = any(len(names[other] & given) > 1 for other in worded if other > place)
        if len(names[place] & given) > 1 or not named_later:
            numeric = [other for other in range(place) if _has_value(rows[other][1])]
            return numeric[-1] + 1 if numeric else 0
    return 0


def _by_position(rows: list[Row]) -> TableHeader | None:
    shapes = Counter(_shape(cells) for _, cells in rows[-SAMPLE_ROWS:] if _has_value(cells))
    (((width, timed), _),) = shapes.most_common(1) or [((0, False), 0)]
    # A line that starts with a time or a number, as the rows do, is a row even if it is damaged.
    alike = (row for row in rows if _has_value(row[1]) and (timed or len(row[1]) == width))
    first = next((line for line, cells in alike if is_value(cells[0]) == timed), 0)
    body = [cells for line, cells in rows if line >= first][:SAMPLE_ROWS]
    if width < 2 or sum(len(cells) == width for cells in body) < max(2, 0.8 * len(body)):
        return None
    return TableHeader(first - 1, [], list(map(str, range(width))), body)


def _told_apart(names: list[str], above: list[str]) -> list[str]:
    """Each tag may have a Time, a Value and a Quality, and its own name in the row above."""
    counts, seen, tag, told = Counter(names), Counter[str](), "", []
    tagged = filled(above) > 1 and any(counts[n] > 1 and plain(n) in VALUE_NAMES for n in names)
    for place, name in enumerate(names):
        tag = name_in("".join(above[place : place + 1])) or tag
        if counts[name] > 1 and PER_TAG.search(plain(name)):
            seen[name] += 1
            name = f"{tag} {name}" if tagged else f"{name}.{seen[name] - 1}".removesuffix(".0")
        told.append(name)
    return told


def _is_title(cells: list[str]) -> bool:
    """Such as `Point name:,temp`, which names the file's one tag and no column."""
    label = cells[0].strip()
    return filled(cells) == 2 and (
        label[-1:] == ":" or plain(label) in READING_NAMES["tag"].split()
    )


def _row_of_names(rows: list[Row], given: set[str]) -> TableHeader | None:
    """The header is a row of words that is as wide as the rows of values below it."""
    body = [cells for _, cells in rows]
    if body and {filled(body[0])} == set(map(len, body)):
        body = body[:FEW_ROWS]  # There is no title to look past.
    body = list(filter(_has_value, body)) or body
    if not body:
        return None
    typical = sorted(body, key=filled)[len(body) // 2]
    width, usual_values = max(2, filled(typical)), sum(map(is_value, typical))
    ranked: list[tuple[bool, bool, tuple[int, int], int, int]] = []
    for index, (_, cells) in enumerate(rows):
        size, values = filled(cells), sum(map(is_value, cells))
        words = {plain(cell) for cell in cells} - {""}
        known = [stem for word in words if (stem := word.rstrip("_0123456789")) in USUAL_NAMES]
        # pandas calls an array's columns 0, 1, 2.
        numbered = {"0", "1"} <= set(cells) and len(known) > 1
        numbered &= not any(rank[0] for rank in ranked)
        if size >= 2 and (values < size / 2 or numbered):
            # A row whose reading is lost still has its time, which may be a plain number.
            timed = any(map(is_date, cells)) or 0 < values == usual_values - 1
            unlike_a_row = numbered or (values < usual_values and not timed)
            # Units such as s and A are usual names too.
            own = set() if _is_title(cells) else words & given
            telling = (len(own), sum(len(stem) > 1 for stem in known))
            ranked.append((size >= width - 1, unlike_a_row, telling, len(words), -index))
            if size >= width and not unlike_a_row and any(all(rank[:2]) for rank in ranked):
                break
        elif values >= max(2, size / 2) and (size >= width or any(r[2][0] > 1 for r in ranked)):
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
