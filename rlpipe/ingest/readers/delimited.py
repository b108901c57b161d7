"""CSV and TSV, as programs write them and as spreadsheets save them."""

import functools
import itertools
import re
from collections.abc import Callable
from pathlib import Path

from rlpipe.errors import NotALogError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.splitting import Splitter, count_lines, split_regular
from rlpipe.ingest.tables.body import Body
from rlpipe.ingest.tables.header import FEW_ROWS, SAMPLE_ROWS, TableHeader, find_header, fit_to_rows
from rlpipe.ingest.tables.loader import TableLoader
from rlpipe.ingest.tables.spelling import decimal_marks, is_value
from rlpipe.ingest.text_files import open_text, sample_of, texts_of

DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
LINE_END = re.compile(r"\r\n?|\n")
TEXT_AT_ONCE = 1 << 21
TEXT_PER_COLUMN = 1000


def read(path: Path, writer: DecodedFileWriter, clean: Callable[[str], str] = str) -> None:
    """`clean` blanks the lines that a format has between its rows."""
    delimiter, header = _sniff(clean(sample_of(path, writer.settings.encoding)), writer)
    writer.header.format = "TSV" if delimiter == "\t" else "CSV"
    writer.header.lines = True
    fit_to_rows(header, delimiter, writer)
    loader = TableLoader(writer, _decimal_mark(header, delimiter, writer))
    body = Body(header, loader, writer, delimiter)

    def take_whole(text: str, line: int) -> int:
        if text.isspace():
            writer.pass_over("blank", lines := count_lines(text), len(text))
            return lines
        return body.take_whole(functools.partial(split_regular, text, delimiter), line)

    with open_text(path, writer.settings.encoding) as stream:
        above = header.line + len(LINE_END.findall(",".join(header.cells)))
        for _ in range(above):
            stream.readline()
        writer.pass_over("the header", above)
        texts = texts_of(stream, writer, max(TEXT_AT_ONCE, TEXT_PER_COLUMN * len(header.names)))
        splitter = Splitter(map(clean, texts), delimiter, len(header.names), writer)
        body.read(splitter.rows(above + 1, take_whole))


def _sniff(sample: str, writer: DecodedFileWriter) -> tuple[str, TableHeader]:
    stated = re.match(r'"?sep=([^"\r\n])', sample, re.IGNORECASE)
    last = sample[-20_000:].splitlines(keepends=True)[-FEW_ROWS:]
    candidates: list[tuple[str, TableHeader]] = []
    for delimiter in [stated[1]] if stated else filter(sample.__contains__, DELIMITERS):
        if delimiter == " " and any(_mostly_fits(header) for _, header in candidates):
            break
        rows = itertools.islice(Splitter([sample], delimiter).rows(), 40 * SAMPLE_ROWS)
        if header := find_header(rows, list(Splitter(last, delimiter).rows()), writer.settings):
            if delimiter == " " and header.names[0] == "#":
                del header.names[0]
            if header.cells or not (candidates and delimiter == " "):  # A date holds a space.
                candidates.append((delimiter, header))
    if not candidates:
        raise NotALogError(
            "it is text, but no table was found in it. Its rows should have commas, semicolons or "
            "tabs between their cells."
        )
    delimiter, header = max(candidates, key=_plausibility) if candidates[1:] else candidates[0]
    if delimiter not in ",\t":
        text = f"cells are separated by {DELIMITERS.get(delimiter, repr(delimiter))}."
        writer.note("info", "dialect", text)
    if not header.cells:
        writer.note("info", "dialect", "it has no header row, so its columns are called 0, 1, 2...")
    elif header.line > 1:
        text = f"the header is on line {header.line}, and what is above it is passed over."
        writer.note("info", "dialect", text)
    return delimiter, header


def _fitting(header: TableHeader) -> list[list[str]]:
    width = len(header.names)
    return [cells for cells in header.body if width - 1 <= len(cells) <= width + 1]


def _mostly_fits(header: TableHeader) -> bool:
    """Rows may stop short below the first ones, where some tags have no more readings."""
    fitting = _fitting(header)
    ragged = len(fitting) > 1 and fitting == header.body[: len(fitting)]
    return len(fitting) >= len(header.body) / 2 or (ragged and len(header.body[-1]) > 1)


def _plausibility(candidate: tuple[str, TableHeader]) -> tuple[bool, bool, bool, int]:
    delimiter, header = candidate
    values = sum(is_value(cell) for cells in _fitting(header)[:20] for cell in cells)
    return _mostly_fits(header), delimiter != " ", bool(header.cells), values


def _decimal_mark(header: TableHeader, delimiter: str, writer: DecodedFileWriter) -> str | None:
    if writer.settings.decimal:
        return writer.settings.decimal
    cells = list(itertools.chain.from_iterable(header.body))
    if delimiter != ";" and "," not in "".join(cells):
        return "."
    marks = decimal_marks(cells)
    if marks == {","}:
        writer.note("info", "dialect", "numbers have decimal commas. data.decimal says otherwise.")
    if len(marks) == 1:
        return marks.pop()
    # With no other evidence, only a file without commas in its numbers is beyond doubt.
    commas = any(re.search(r"\d,\d", cell) and not cell.startswith(("[", "{")) for cell in cells)
    return None if marks or commas or delimiter == ";" else "."
