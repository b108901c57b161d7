"""A table's time column as seconds, a batch at a time. `clock` settles what needs the whole log."""

import contextlib
import re
import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.data.arrays import Array, Flags, Indices
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import FileInfo
from rlpipe.ingest.names import TIME_UNITS
from rlpipe.ingest.tables.cells import Cells, is_text
from rlpipe.ingest.tables.spelling import parse_number
from rlpipe.text import tidy

DAY = 86400
LEAP_YEAR = 2000
"""Dates without a year are put in it."""
EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")  # In nanoseconds, far dates would overflow.
CLOCK = (
    r"^(?P<before>|.*?\D)(?P<hour>\d+):(?P<minute>\d\d?)"
    r"(?::(?P<second>\d\d?)(?:[.,:](?P<fraction>\d+))?)?"
    r"[\s\pZ]*(?:(?P<half>[AaPp])\.? ?[Mm]\b\.?)?(?P<after>.*)$"
)
CLOCK_WITHOUT_COLONS = r"^([^:]*\d[ T_])(\d\d?)[.-]?(\d\d)[.-]?(\d\d)([^:\d][^:]*)?$"
ZONE = re.compile(
    r"(?P<name>[A-Z]{1,4}\b)?\s*((?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?\b)?"
    r"\s*(\[.*\]|\(.*\))?"
)
ZONE_HOURS = {
    **dict.fromkeys(("Z", "UTC", "GMT", "WET"), 0),
    **dict.fromkeys(("CET", "MEZ", "WEST", "BST"), 1),
    **dict.fromkeys(("CEST", "MESZ", "EET"), 2),
    **{"EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
    **{"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8},
}
WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b", re.IGNORECASE)
DAY_AND_MONTH = re.compile(r"(\d\d?)([/.-])\s?(\d\d?)(?:\2\s?(\d{4}|\d\d))?", re.ASCII)
NAMED_MONTH = re.compile(r"[a-z]{3,9}[ .-]+\d\d?|\d\d?[ .-]+[a-z]{3,9}", re.IGNORECASE)
HAS_YEAR = re.compile(r"\d{4}|\d[- ][A-Za-z]{3}[- ]\d\d")
DURATION = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]+)", re.ASCII)


class Times(NamedTuple):
    day_first: Array
    month_first: Array
    """The other reading of a date such as 01/02. Mostly the two are equal."""
    zoned: Flags
    """The time states its zone."""


class _Date(NamedTuple):
    """What stands before and after a time of day."""

    day_first: float = np.nan
    month_first: float = np.nan
    zoned: bool = False
    dated: bool = False
    yearless: bool = False


def read_times(arrays: list[Any], cells: Cells, rows: Indices) -> Times:
    header, pattern, array = cells.writer.header, cells.writer.settings.time_format, arrays[0]
    if len(arrays) == 1 and not pattern and is_text(array):
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):  # Plain ISO 8601, many times quicker.
                array = array.cast(pa.timestamp("us", zone))
                break
    if len(arrays) == 1 and pa.types.is_temporal(array.type) and not pa.types.is_time(array.type):
        return _of_arrow(array, header)
    if len(arrays) == 1 and not pattern and _is_numeric(array):
        seconds = cells.numbers(array, rows)[:, 0].astype(float)
        return Times(seconds, seconds, np.zeros(len(array), bool))
    pieces = [pc.utf8_trim_whitespace(pc.fill_null(each.cast(pa.string()), "")) for each in arrays]
    if len(pieces) > 1:
        dates = pc.replace_substring_regex(pieces[0], r"[ T]00:00:00(\.0+)?$", "")
        pieces = [pc.binary_join_element_wise(dates, *pieces[1:], " ")]
    encoded = pieces[0].dictionary_encode()
    which, texts = encoded.indices.to_numpy(), encoded.dictionary
    if pc.any(pc.match_substring_regex(texts, r"^['=]|[^ -~]")).as_py():
        texts = pa.array([tidy(text) for text in texts.to_pylist()], pa.string())
    header.first_time = (
        header.first_time or "".join(list(filter(None, texts[:2].to_pylist()))[:1])[:60]
    )
    found = _by_format(texts, pattern, header) if pattern else _any_spelling(texts, header)
    return Times(found.day_first[which], found.month_first[which], found.zoned[which])


def _of_arrow(array: Any, header: FileInfo) -> Times:
    dated, zone = not pa.types.is_duration(array.type), getattr(array.type, "tz", None)
    header.dated |= dated
    exact = array.cast(pa.timestamp("us", zone) if dated else pa.duration("us"), safe=False)
    seconds = exact.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
    return Times(seconds, seconds, np.full(len(array), zone is not None))


def _is_numeric(array: Any) -> bool:
    if not is_text(array):
        return not pa.types.is_time(array.type)
    texts = array.filter(pc.not_equal(array, ""))[:20].to_pylist()
    return 2 * sum(parse_number(text, ".") is not None for text in texts) >= len(texts)


def _by_format(texts: Any, pattern: str, header: FileInfo) -> Times:
    header.dated, written = True, texts.to_pandas()
    if re.search("%[dj]", pattern) and not re.search("%[YyGcx]", pattern):
        header.yearless, pattern, written = True, f"%Y {pattern}", f"{LEAP_YEAR} " + written
    try:
        seconds = seconds_of(written, pattern)
    except (ValueError, re.error) as error:
        raise InputError(f"data.time_format: {error}") from None
    zoned = np.full(len(texts), bool(re.search("%z|Z", pattern)))
    if (unread := np.isnan(seconds)).any():
        midnights = written[unread].str.replace(r"(^|[^\d:])24:", r"\g<1>00:", regex=True)
        seconds[unread] = seconds_of(midnights, pattern) + DAY
        # A workbook's own dates, and other logs of the folder, are not in the format. Nor are a
        # date's seconds or zone always, and then the format still says if the day comes first.
        order = re.match(r"%([dm])\W+%[dm]", pattern)
        start = r"^\d{4}-\d\d-\d\d($|[T ]\d\d:)" + r"|\b\d\d?[/-]\d\d?[/-]\d\d" * bool(order)
        other = np.isnan(seconds) & np.asarray(pc.match_substring_regex(texts, start))
        found = _any_spelling(texts.filter(other), header)
        seconds[other] = found.month_first if order and order[1] == "m" else found.day_first
        zoned[other] = found.zoned
    return Times(seconds, seconds, zoned)


def _any_spelling(texts: Any, header: FileInfo) -> Times:
    """A log has few different dates, so only the times of day are read in bulk."""
    found = pc.extract_regex(texts, CLOCK)
    if found.null_count:
        texts = pc.replace_substring_regex(texts, CLOCK_WITHOUT_COLONS, r"\1\2:\3:\4\5")
        found = pc.extract_regex(texts, CLOCK)
    pieces = dict(zip((field.name for field in found.type), found.flatten(), strict=True))
    around = pc.binary_join_element_wise(pieces["before"], pieces["after"], "\n")
    encoded = pc.coalesce(around, texts).dictionary_encode()
    dates = np.array([_date(text) for text in encoded.dictionary.to_pylist()], float)
    day_first, month_first, zoned, dated, yearless = dates.reshape(-1, 5)[encoded.indices].T

    def number(name: str, prefix: str = "0") -> Array:
        digits = pc.binary_join_element_wise(prefix, pc.fill_null(pieces[name], ""), "")
        return np.asarray(digits.cast(pa.float64()))

    half = pc.index_in(pc.utf8_lower(pieces["half"]), pa.array(["a", "p"]))
    afternoon = half.to_numpy(zero_copy_only=False)
    hour, minute, second = number("hour"), number("minute"), number("second")
    hour = np.where(np.isnan(afternoon), hour, hour % 12 + 12 * afternoon)
    clock = 3600 * hour + 60 * minute + second + number("fraction", "0.")
    readable = np.isfinite(np.fmax(day_first, month_first))
    header.dated |= bool(2 * dated[readable].sum() > readable.sum())
    header.yearless |= bool(2 * yearless[readable].sum() > readable.sum())
    wrong = (minute > 59) | (second > 60) | (dated != header.dated) | (yearless != header.yearless)
    clock[wrong | (dated * hour > 24)] = np.nan
    # In whole microseconds, so that one moment is one number however it is written.
    micros = np.round(clock * 1e6)
    return Times((day_first * 1e6 + micros) / 1e6, (month_first * 1e6 + micros) / 1e6, zoned > 0)


@lru_cache(maxsize=4096)
def _date(text: str) -> _Date:
    before, has_clock, after = text.partition("\n")
    zone = ZONE.match(after := after.strip())
    assert zone  # All of it is optional.
    offset = 3600 * ZONE_HOURS.get(zone["name"], 0)
    if zone["sign"]:
        east = 3600 * int(zone["hours"]) + 60 * int(zone["minutes"] or 0)
        offset = east if zone["sign"] == "+" else -east
    date = re.sub("[年月]", "-", WEEKDAY.sub("", f"{before} {after[zone.end() :]}"))
    date = " ".join(re.sub(r"(\bat|(?<=\d)T)\s*$", "", date).strip(" ,.-_@:[]日").split())
    if not date:
        return _Date(-offset, -offset) if has_clock else _Date()
    if (length := DURATION.fullmatch(date)) and length[2] in TIME_UNITS:
        seconds = float(length[1]) * TIME_UNITS[length[2]]
        return _Date(seconds, seconds)
    day_first, month_first, yearless = _midnight(date)
    zoned = bool(zone["sign"]) or zone["name"] in ZONE_HOURS
    return _Date(day_first - offset, month_first - offset, zoned, True, yearless)


def _midnight(date: str) -> tuple[float, float, bool]:
    """With the day first, with the month first, and whether the year is missing."""
    if short := DAY_AND_MONTH.fullmatch(date):
        one, mark, other, year = short.groups()
        date, ending = f"{one}/{other}/{year or LEAP_YEAR}", "%y" if len(year or "") == 2 else "%Y"
        day_first = _second(date, f"%d/%m/{ending}")
        # Nobody puts the month first with dots.
        return day_first, day_first if mark == "." else _second(date, f"%m/%d/{ending}"), not year
    if yearless := bool(NAMED_MONTH.fullmatch(date)):
        date = f"{date} {LEAP_YEAR}"
    # pandas would take a missing year from today's date, and would skip the signs of damage.
    whole = HAS_YEAR.search(date) and re.fullmatch(r"[\w ,./+-]{1,60}", date)
    second = _second(date, "mixed") if whole else np.nan
    return second, second, yearless


def _second(date: str, pattern: str) -> float:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, OverflowError):
        return pd.to_datetime(date, format=pattern, utc=True).timestamp()
    return np.nan


def seconds_of(texts: Any, pattern: str) -> Array:
    times = pd.to_datetime(pd.Series(texts), format=pattern, utc=True, errors="coerce")
    return (times - EPOCH).dt.total_seconds().to_numpy(float, copy=True)


def formats_of(text: str) -> tuple[str, str]:
    """For `data.time_format`: those of a time such as this, with the day and the month first."""
    clock = " %I" if re.search(r"(?i)\d ?[ap]\.?m", text) else " %H"
    clock += ":%M" + ":%S" * (text.count(":") > 1) + ".%f" * bool(re.search(r":\d\d\.\d", text))
    clock = clock + " %p" * ("%I" in clock) if ":" in text else ""
    date = re.search(r"\d([/-])\s?\d\d?\1\s?(\d+)", text)
    mark, year = (date[1], "%y" if len(date[2]) == 2 else "%Y") if date else ("/", "%Y")
    return mark.join(["%d", "%m", year]) + clock, mark.join(["%m", "%d", year]) + clock
