"""Excel and OpenDocument workbooks. Each sheet is read as a file of its own."""

import datetime
import itertools
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from rlpipe.errors import InputError, NotALogError, as_damage
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.tables.body import Body
from rlpipe.ingest.tables.header import FEW_ROWS, SAMPLE_ROWS, Row, find_header
from rlpipe.ingest.tables.loader import TableLoader
from rlpipe.text import some

LARGEST_UNPACKED = 2 * 10**9


def read(path: Path, writer: DecodedFileWriter) -> None:
    refusals = []
    with (
        as_damage(CalamineError, zipfile.BadZipFile, zlib.error, what="the workbook"),
        _errors_as_text(path, writer) as file,
        CalamineWorkbook.from_filelike(file) as book,
    ):
        for name in (names := _sheets(book, writer.settings.sheet)):
            section = writer.section(f"sheet {name!r}")
            section.one_of_several = writer.one_of_several or len(names) > 1
            section.names = [name] if len(names) > 1 else [*writer.names, name]
            try:
                _read_sheet(book.get_sheet_by_name(name), section)
            except InputError as error:
                if writer.settings.sheet or not isinstance(error, NotALogError):
                    other = " data.sheet chooses the sheets." if len(names) > 1 else ""
                    raise type(error)(f"{section.name}: {error}{other}") from None
                refusals.append((len(section.sample), f"{section.name}: {error}"))
    if not writer.parts():
        raise NotALogError(max(refusals, key=lambda each: each[0], default=(0, "it is empty."))[1])
    for columns, why in refusals:
        writer.parts()[0].note("warning" if columns else "info", "not-a-log", f"passed over {why}")


def _errors_as_text(path: Path, writer: DecodedFileWriter) -> IO[bytes]:
    """calamine gives an error cell such as #N/A as an empty one, which would repeat a value."""
    members = zipfile.ZipFile(path).infolist() if zipfile.is_zipfile(path) else []
    writer.reserve_text(size := sum(member.file_size for member in members))
    if size > LARGEST_UNPACKED:
        raise InputError(
            f"the workbook unpacks to {size / 1e9:.3g} GB, and the limit is "
            f"{LARGEST_UNPACKED / 1e9:g} GB. Save its sheets as CSV."
        )
    if not members or any(member.filename == "xl/workbook.bin" for member in members):
        if writer.settings.hold:
            raise InputError(
                "in this format, error cells cannot be told from the empty ones that data.hold "
                "fills. Save it as .xlsx."
            )
        return path.open("rb")
    copy = tempfile.TemporaryFile(dir=writer.path.parent)  # noqa: SIM115
    with zipfile.ZipFile(path) as book, zipfile.ZipFile(copy, "w") as changed:
        for name in book.namelist():
            content = re.sub(rb"""( t=["'])e(?=["'][^<>]*>)""", rb"\1str", book.read(name))
            changed.writestr(name, content.replace(b' office:string-value=""', b""))
    copy.seek(0)
    return copy


def _sheets(book: Any, wanted: list[str] | None) -> list[str]:
    """Those named, or else all that are visible."""
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if not wanted:
        return [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
    names = {each.name.strip().casefold(): each.name for each in sheets}
    if unknown := [name for name in wanted if name.strip().casefold() not in names]:
        raise InputError(
            f"data.sheet: it has no sheet {unknown[0]!r}, only {some(list(names.values()))}."
        )
    return [names[name.strip().casefold()] for name in wanted]


def _read_sheet(sheet: Any, writer: DecodedFileWriter) -> None:
    decimal = writer.settings.decimal or "."
    last = list(itertools.islice(_rows(sheet, decimal), 2 * SAMPLE_ROWS))[-FEW_ROWS:]
    if not (header := find_header(_rows(sheet, decimal), last, writer.settings)):
        raise NotALogError("no table was found in it.")
    writer.header.format, writer.header.lines = "workbook", True
    writer.pass_over("the header", header.line)
    body = Body(header, TableLoader(writer, decimal), writer)
    body.read(itertools.islice(_rows(sheet, decimal), header.line, None))
    if not writer.header.rows:
        raise NotALogError("it holds no steps.")


def _rows(sheet: Any, decimal: str) -> Iterator[Row]:
    """Numbered as the spreadsheet shows them."""
    for number, values in enumerate(sheet.iter_rows() if sheet.start else (), 1):
        yield number, [_as_text(value, decimal) for value in values]


def _as_text(value: Any, decimal: str) -> str:
    match value:
        case float():
            return repr(value).removesuffix(".0").replace(".", decimal)
        case datetime.timedelta():
            minutes, seconds = divmod(value.total_seconds(), 60)
            return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return str(value)
