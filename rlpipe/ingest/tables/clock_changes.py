"""Local clocks, which show one hour twice in autumn, and are sometimes set back."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from rlpipe.data.arrays import Array, Flags, Indices
from rlpipe.data.dataset import blocks
from rlpipe.ingest.log import Log
from rlpipe.ingest.tables.ordering import HOUR, differ
from rlpipe.text import count


def in_utc(log: Log, local: Flags, zone: str) -> None:
    """Convert the `local` rows. In the hour that comes twice, the order of the rows decides."""
    times = log.computed["time"]
    repeat = np.zeros(len(times), np.float32)
    skipped = np.zeros(len(times), bool)
    for block in blocks(len(times), 8):
        rows = np.flatnonzero(local[block] & (np.abs(times[block]) < 9e9)) + block.start
        summer, winter = (_offsets(times[rows], zone, first) for first in (True, False))
        skipped[rows], repeat[rows] = np.isnan(summer), np.abs(summer - winter)
        times[rows] -= np.maximum(summer, winter)
    if skipped.any():
        text = (
            f"{count(skipped.sum(), 'time')} fall in the hour that {zone} skips in spring. If the "
            "logger's clock does not change with the seasons, leave out data.timezone."
        )
        log.note("warning", "clock-change", text, int(skipped.argmax()), "time")
    twice = np.flatnonzero(repeat > 0)
    if not len(twice):
        return
    series, unknown = _series(log)[twice], np.zeros(len(times), bool)
    for run in np.split(np.arange(len(twice)), np.flatnonzero(np.diff(twice) > 1) + 1):
        rows = twice[run]
        second = _second_hour(times, rows, series[run], sparse="tag" in log)
        if second is None:
            unknown[rows] = True
        else:
            times[rows] += second * repeat[rows]
    if unknown.any():
        text = (
            f"{count(unknown.sum(), 'row')} lie in the hour that comes twice when clocks go back, "
            "and their order does not show in which of the two. They are dropped."
        )
        log.note("warning", "clock-change", text, int(unknown.argmax()))
        log.lose(unknown, "in the hour that comes twice")


def _offsets(times: Array, zone: str, first: bool) -> Array:
    import pandas as pd

    clock = pd.DatetimeIndex(np.floor(times).astype("datetime64[s]"))
    moments = clock.tz_localize(zone, ambiguous=np.full(len(times), first), nonexistent="NaT")
    return np.asarray((clock - moments.tz_convert(None)).total_seconds())


def _series(log: Log) -> Indices:
    """Equal for the rows of one episode and tag."""
    series = log.column("episode") * 31 if "episode" in log else np.zeros(len(log), np.int64)
    if "tag" in log:
        series += log.column("tag")
    return series


def _second_hour(times: Array, rows: Indices, series: Indices, sparse: bool) -> Flags | None:
    """Which of these neighbouring rows came after the clock went back, if that can be told."""
    first, last = max(rows[0] - 1, 0), min(rows[-1] + 1, len(times) - 1)
    edges = times[last] <= times[rows[-1]] and times[first] >= times[rows[0]]
    way = -1 if edges and times[last] < times[first] else 1  # A file may have the newest row first.
    own, series = times[rows][::way], series[::way]
    falls = np.diff(own, prepend=own[0]) < 0
    if not np.ptp(own):  # An hourly log: each series has the one time twice.
        falls[:] = True
        falls[np.unique(series, return_index=True)[1]] = False
        if falls.any():
            return falls[::way]
    if falls.sum() == 1:
        return (np.cumsum(falls) > 0)[::way]
    starts_there, ends_there = (rows[0] == 0, rows[-1] == len(times) - 1)[::way]
    if not falls.any() and (starts_there or ends_there or sparse):
        return np.full(len(rows), starts_there)
    return None


def undo_setbacks(log: Log) -> None:
    """Where the clock was set back, later times are moved on, so that sorting mixes no rows."""
    times = log.computed["time"]
    found = sorted(_setbacks(log), key=lambda each: -times[each[1]])
    while found:
        # Each tag, episode and overlapping export shows the same change.
        latest = times[found[0][1]]
        same = [each for each in found if times[each[0][-1]] >= latest]
        found = [each for each in found if times[each[0][-1]] < latest]
        earlier = np.concatenate([rows for rows, _, _ in same])
        _, after, usual = min(same, key=lambda each: each[2])
        start = min(times[earlier].min(), *(times[row] for _, row, _ in same))
        shift = times[earlier].max() + usual - start
        if seasonal := abs(shift - HOUR) <= max(usual, 60):
            shift = HOUR
        moved = times >= start
        moved[earlier] = False
        times[moved] += shift
        log.cuts = [cut + shift for cut in log.cuts] + ([] if seasonal else [start + shift])
        text = (
            "the clock goes back by an hour, which is read as the end of summer time. "
            "data.timezone names the clock's zone."
            if seasonal
            else f"the clock goes back by {shift:g} s, and the episode is cut there."
        )
        log.note("warning", "clock-change", text, after)


def _setbacks(log: Log) -> Iterator[tuple[Indices, int, float]]:
    """The rows whose times come again with other values, the row after them, and the usual step."""
    times = log.computed["time"]
    if not (times[1:] < times[:-1]).any():
        return
    series = _series(log)
    order = np.argsort(series, kind="stable")
    series.sort()
    firsts = [file.first for file in log.files[1:]]
    for rows in np.split(order, np.flatnonzero(series[1:] != series[:-1]) + 1):
        records = log.record_numbers(rows)
        for own in np.split(rows, np.unique(np.searchsorted(records, firsts))):
            yield from _setbacks_in(log, own[np.isfinite(times[own])])


def _setbacks_in(log: Log, rows: Indices) -> Iterator[tuple[Indices, int, float]]:
    times = log.computed["time"][rows]
    if 2 * (times[1:] < times[:-1]).sum() > len(times):
        rows, times = rows[::-1], times[::-1]
    steps = np.diff(times)
    falls = np.flatnonzero(steps < 0) + 1
    if not 0 < len(falls) <= max(2, len(rows) / 200) or not (steps > 0).any():
        return
    usual = float(np.median(steps[steps > 0]))
    for (start, fall), stop in zip(pairwise([0, *falls]), [*falls[1:], len(rows)], strict=True):
        earlier = start + np.flatnonzero(times[start:fall] > times[fall] - usual / 2)
        later = fall + np.flatnonzero(times[fall:stop] < times[fall - 1] + usual / 2)
        if min(len(earlier), len(later)) < 2:
            continue
        near = np.interp(times[later], times[earlier], earlier).round().astype(np.int64)
        apart = np.abs(times[near] - times[later])
        # Rows that fill a hole, or that repeat others, were only written out of order.
        clash = (apart < 0.6 * usual) & differ(log, rows[near], rows[later])
        revised = not apart.any() and times[fall - 1] - times[fall] > HOUR
        if clash.sum() >= max(2, len(later) / 4) and not revised:
            yield rows[earlier], int(rows[fall]), usual
