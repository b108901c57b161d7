"""What only the whole time column shows: day or month first, its unit, its years and its zone."""

import re
from functools import partial

import numpy as np

from rlpipe.data.arrays import Array
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import Mark
from rlpipe.ingest.findings import Level
from rlpipe.ingest.log import Log
from rlpipe.ingest.tables.clock_changes import in_utc, undo_setbacks

DAY = 86400
UNIX_TIMES = (9e8, 4.2e9)
UNIX_UNITS = {"seconds": 1, "milliseconds": 1e3, "µs": 1e6, "nanoseconds": 1e9}
SERIAL_DAYS = (36_526, 55_000)  # The years 2000 to 2050.
SERIAL_1970 = 25_569
MATLAB_1900 = 693_960
DIGITS_ONLY = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
LEAP_DAY = 951_782_400  # 29 February of the year that dates without one are put in.


def settle_times(log: Log) -> None:
    """Give the log its `time`: seconds since 1970 if it is dated, and NaN where it is unknown."""
    times, local = _day_or_month_first(log), True
    if not log.header.dated and np.isfinite(times).any():
        times, local = _dates_in_numbers(log, times)
    if log.header.yearless:
        times = _with_years(times)
    log.computed["time"] = times
    stated = log.marked(Mark.ZONED)[np.isfinite(times)].all()
    log.header.zoned = bool(log.data.timezone or stated or not local)
    if log.header.dated and local and not log.header.yearless and log.data.timezone:
        in_utc(log, ~log.marked(Mark.ZONED), log.data.timezone)
    if log.header.dated and len(log):
        undo_setbacks(log)


def _day_or_month_first(log: Log) -> Array:
    times, month_first = map(log.column, ("time", "month_first"))
    for each in (times, month_first):
        each[np.isinf(each)] = np.nan
    lost, also_lost = np.isnan(times).sum(), np.isnan(month_first).sum()
    if lost != also_lost:
        return month_first if also_lost < lost else times
    shifts = times - month_first
    if not np.fmax.reduce(shifts) > np.fmin.reduce(shifts) + 1:
        return times
    if log.header.yearless:  # A simulator's: its days follow each other.
        return min(month_first, times, key=lambda each: np.nansum(np.abs(np.diff(each))))
    from rlpipe.ingest.tables.times import formats_of

    day_first, otherwise = formats_of(log.header.first_time)
    raise InputError(
        f"{log.place(int(np.nanargmax(shifts != 0)), 'time')}: dates such as "
        f"{log.header.first_time!r} can be read with the day or the month first. Set "
        f"`data.time_format: '{day_first}'` or `data.time_format: '{otherwise}'`."
    )


def _dates_in_numbers(log: Log, times: Array) -> tuple[Array, bool]:
    """The times, and whether they are those of a local clock."""
    low, high, days = np.nanmin(times), np.nanmax(times), partial(_are_days, times[:1000])

    def dated(how: str, seconds: Array, level: Level = "info") -> Array:
        log.header.dated = True
        log.note(level, "time", f"times are read as {how}.")
        return seconds

    for name, unit in UNIX_UNITS.items():
        if UNIX_TIMES[0] < low / unit <= high / unit < UNIX_TIMES[1]:
            return dated(f"{name} since 1970", times / unit), False
    called_date = re.search("date|stamp", log.column_name("time"), re.IGNORECASE)
    if SERIAL_DAYS[0] < low <= high < SERIAL_DAYS[1] and (called_date or days()):
        how = "a spreadsheet's serial dates, which count days from 1900"
        return dated(how, np.round((times - SERIAL_1970) * DAY, 3), "warning"), True
    if SERIAL_DAYS[0] < low - MATLAB_1900 <= high - MATLAB_1900 < SERIAL_DAYS[1] and days():
        seconds = np.round((times - MATLAB_1900 - SERIAL_1970) * DAY, 3)
        return dated("MATLAB's serial dates", seconds), True
    for digits, pattern in DIGITS_ONLY.items():
        scale = 10.0 ** (digits - 4)
        if 1970 < low / scale <= high / scale < 2100 and (called_date or digits > 8):
            from rlpipe.ingest.tables.times import seconds_of  # Only here is pandas needed.

            seconds = seconds_of(np.nan_to_num(times).astype(np.int64).astype(str), pattern)
            if np.isfinite(seconds).sum() > 0.99 * np.isfinite(times).sum():
                return dated(pattern, seconds), True
    return times, False


def _are_days(times: Array) -> bool:
    """Whole seconds of a day have endless decimals, which a count of seconds has not."""
    seconds, thousandths = times * DAY, times * 1000
    whole = not (np.abs(seconds - seconds.round()) > 0.05).any()
    return whole and bool((np.abs(thousandths - thousandths.round()) > 0.01).sum() > 5)


def _with_years(times: Array) -> Array:
    """A year has 365 days unless the log has a 29 February, and January follows December."""
    later = times - LEAP_DAY
    leaps = ((later > 0) & (later < DAY)).any() or ((later == 0).any() and (later == DAY).any())
    times = times if leaps else times - DAY * (later >= DAY)
    known = np.flatnonzero(np.isfinite(times))
    steps = np.diff(times[known], prepend=times[known[:1]])
    new_years = steps < -300 * DAY
    if 2 * new_years.sum() > (steps < 0).sum():
        times[known] += np.cumsum(new_years) * (365 + leaps) * DAY
    return times
