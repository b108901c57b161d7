"""A table's time column as seconds."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from rlpipe.data.arrays import Array, Indices
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.tables.cells import Cells, distinct, is_text
from rlpipe.ingest.tables.spelling import parse_number, tidy

DAY_AND_MONTH = r"^(\d{1,2})([/.-])\s?(\d{1,2})\2\s?(\d{4}|\d{2})(?!\d)[,T\s]*(.*)$"
CLOCK = r"^(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))?\s*([AaPp][Mm])?$"
EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")  # In nanoseconds, far dates would overflow.


def read_times(arrays: list[Any], cells: Cells, rows: Indices) -> tuple[Array, Array]:
    """The times with the day before the month, and with the month first. Mostly they are equal."""
    writer, array = cells.writer, arrays[0]
    if len(arrays) == 1 and pa.types.is_temporal(array.type) and not pa.types.is_time(array.type):
        dated = not pa.types.is_duration(array.type)
        values = array.to_pandas()
        writer.header.dated |= dated
        spans = pd.to_datetime(values, utc=True) - EPOCH if dated else values
        seconds = spans.dt.total_seconds().to_numpy(float)
        return seconds, seconds
    if len(arrays) == 1 and not writer.settings.time_format and _is_numeric(array):
        seconds = cells.numbers(array, rows)[:, 0].astype(float)
        return seconds, seconds
    pieces = [np.array([tidy(t) for t in texts], object)[at] for texts, at in map(distinct, arrays)]
    texts = pd.Series(pieces[0], dtype="str")
    for piece in pieces[1:]:
        texts = texts + " " + pd.Series(piece, dtype="str")
    return _parse(texts.str.strip(), writer)


def _is_numeric(array: Any) -> bool:
    if not is_text(array):
        return not pa.types.is_time(array.type)
    texts = [text for text in distinct(array[:200])[0] if text.strip()]
    return 2 * sum(parse_number(text, ".") is not None for text in texts) >= len(texts)


def _parse(texts: "pd.Series[str]", writer: DecodedFileWriter) -> tuple[Array, Array]:
    if pattern := writer.settings.time_format:
        writer.header.dated = True
        try:
            seconds = _seconds(texts, pattern)
        except ValueError as error:
            raise InputError(f"data.time_format: {error}") from None
        return seconds, seconds
    texts = texts.str.replace(r"(:\d\d),(\d+)", r"\1.\2", regex=True)
    texts = texts.str.replace("[\u00a0\u202f]", " ", regex=True)
    if texts[:200].str.match(CLOCK).any():
        clock = texts.str.extract(CLOCK)
        hours, minutes, rest = (clock[n].astype(float).to_numpy() for n in range(3))
        half = clock[3].str.lower()
        hours = np.where(half.isna(), hours, hours % 12 + 12 * (half == "pm").to_numpy())
        seconds = 3600 * hours + 60 * minutes + np.nan_to_num(rest)
        return seconds, seconds
    writer.header.dated = True
    short = texts.str.match(r"\d{1,2}[/.-]\s?\d{1,2}[/.-]").to_numpy()
    day_first = np.full(len(texts), np.nan)
    day_first[~short] = _any_spelling(texts[~short])
    month_first = day_first.copy()
    if short.any():
        one, mark, other, year, clock = (
            c for _, c in texts[short].str.extract(DAY_AND_MONTH).items()
        )
        dates = one + "/" + other + "/" + year
        for seconds, order in ((day_first, "%d/%m"), (month_first, "%m/%d")):
            days = np.fmax(_seconds(dates, f"{order}/%Y"), _seconds(dates, f"{order}/%y"))
            seconds[short] = days + _any_spelling(("1970-01-01 " + clock).str.strip())
        # Nobody puts the month first with dots.
        dotted = np.flatnonzero(short)[(mark == ".").to_numpy()]
        month_first[dotted] = day_first[dotted]
    return day_first, month_first


def _any_spelling(texts: "pd.Series[str]") -> Array:
    seconds = _seconds(texts, "ISO8601")
    # The slow parser would take a missing year from today's date.
    again = (
        np.isnan(seconds) & texts.str.contains(r"\d{4}|\d-[A-Za-z]{3}-\d\d", na=False).to_numpy()
    )
    with warnings.catch_warnings(action="ignore"):
        seconds[again] = _seconds(texts[again], "mixed")
    return seconds


def _seconds(texts: "pd.Series[str]", pattern: str) -> Array:
    times = pd.to_datetime(texts, format=pattern, utc=True, errors="coerce")
    return (times - EPOCH).dt.total_seconds().to_numpy(float, copy=True)
