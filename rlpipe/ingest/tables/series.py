"""Sorting a table's single readings into a series for each tag, and counting those left out."""

from dataclasses import dataclass

import numpy as np

from rlpipe.data.arrays import LOST, Array, Flags, Indices
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path
from rlpipe.ingest.checks.selection import LOST_READING
from rlpipe.ingest.decoded import NO_ID, Mark
from rlpipe.ingest.log import Log, how_to_read_times, unplaced
from rlpipe.ingest.tables.clock import settle_times
from rlpipe.ingest.tables.grid import nearest
from rlpipe.ingest.tables.keeping import NOT_KEPT
from rlpipe.ingest.tables.ordering import cuts_at_repeated_hours
from rlpipe.ingest.tables.sentinels import sentinels_among
from rlpipe.ingest.tables.spelling import missing_values_with
from rlpipe.text import count

ROUND_SPACINGS = np.array([1, 2, 3, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1800, 3600, 86400])


@dataclass
class Series:
    rows: Indices
    """Where its readings lie in the log."""
    times: Array
    values: Array
    """`LOST` where a reading is known to be wrong."""
    used: Flags
    held: bool = False

    def at(self, moments: Array, half_step: float, bridge: float) -> Indices:
        """The reading for each of the sorted moments, or -1."""
        start, stop = np.searchsorted(self.times, [moments[0] - half_step, moments[-1] + half_step])
        start = max(start - 1, 0)
        times, values = self.times[start : stop + 2], self.values[start : stop + 2]
        if self.held:
            found = np.searchsorted(times, moments + 2e-6 * half_step, "right") - 1
            return np.where(found >= 0, found + start, -1)
        ticks, points = ((each - moments[0]) / (2 * half_step) for each in (times, moments))
        found = nearest(ticks, np.ones(len(ticks), bool), points, bridge)
        if (spoilt := (found >= 0) & (values[found] == LOST)).any():
            good = nearest(ticks, values != LOST, points[spoilt], 0)
            found[spoilt] = np.where(good >= 0, good, found[spoilt])
        return np.where(found >= 0, found + start, -1)


def gather(
    log: Log, tags: dict[Path, int], numeric: dict[Path, bool]
) -> dict[int, dict[Path, Series]]:
    """Each episode's series. `numeric` says of each tag that needs numbers if it is measured."""
    settle_times(log)
    rows_of = _rows_of_tags(log, tags)
    times, values = log.computed.pop("time"), log.column("value")
    rejected = log.marked(Mark.NOT_KEPT)
    ids = log.column("episode") if "episode" in log else None
    episodes: dict[int, dict[Path, Series]] = {}
    for path, tag in tags.items():
        rows = rows_of.pop(path)
        own, refused = values[rows], rejected[rows]
        log.findings.drop(refused.sum(), NOT_KEPT)
        log.findings.drop(((own == LOST) & ~refused).sum(), LOST_READING)
        own[refused] = LOST
        if path in numeric:
            _lose_bad_values(log, path, tag, rows, own)
            if log.data.sentinels == "drop":
                lost = sentinels_among(log, path[0], rows, own, numeric[path], log.findings)
                log.findings.drop(lost.sum(), LOST_READING)
                own[lost] = LOST
        else:
            own[own != LOST] = 0
        for episode, places in _groups(ids[rows]) if ids is not None else [(0, slice(None))]:
            series = _in_order(log, rows[places], times[rows[places]], own[places])
            episodes.setdefault(episode, {})[path] = series
    return episodes


def _groups(ids: Indices) -> list[tuple[int, Indices]]:
    order = np.argsort(ids, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
    return [(int(ids[group[0]]), group) for group in groups]


def _rows_of_tags(log: Log, tags: dict[Path, int]) -> dict[Path, Indices]:
    ids, known = log.column("tag"), np.sort(list(tags.values()))
    codes = np.searchsorted(known, ids).clip(max=len(known) - 1).astype(np.int32)
    unnamed, wanted = ids == NO_ID, known[codes] == ids
    del ids
    log.findings.drop((~wanted & ~unnamed).sum(), "a reading of a tag that is not used")
    missing = {"tag": unnamed, "time": wanted & np.isnan(log.computed["time"])}
    if "episode" in log:
        missing["episode"] = wanted & ~missing["time"] & (log.column("episode") == NO_ID)
    for role, rows in missing.items():
        if rows.any():
            log.note_bad_rows(unplaced(log, role, rows), int(rows.argmax()), role)
            log.findings.drop(rows.sum(), "no tag, episode or time")
            wanted &= ~rows
    codes[~wanted] = len(known)
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[: len(known)])
    found = {}
    for path, tag in tags.items():
        code = int(np.searchsorted(known, tag))
        if code >= len(groups) or not len(groups[code]):
            raise InputError(
                f"{log.place()}: no row has a value of {path[0]!r} and a time that can be read."
                + how_to_read_times(log)
            )
        found[path] = groups[code]
    return found


def _lose_bad_values(log: Log, path: Path, tag: int, rows: Indices, values: Array) -> None:
    bad = ~(values <= np.finfo(np.float32).max)
    if not bad.any():
        return
    others = int(bad.sum()) - 1
    text = f"the reading of {path[0]!r} is missing or no number"
    text += f", as in {count(others, 'more row')}." if others else "."
    if word := log.header.words.get(tag):
        setting = missing_values_with(log.data, [word])
        text += f" If {word!r} stands for a lost reading, set `{setting}`."
    log.note_bad_rows(text, int(rows[bad.argmax()]), "value")
    log.findings.drop(bad.sum(), "a bad value")
    values[bad] = LOST


def _in_order(log: Log, rows: Indices, times: Array, values: Array) -> Series:
    """Of readings with one time, the last that is not lost is used."""
    if not (times[1:] > times[:-1]).all():
        order = np.lexsort([values != LOST, times])
        rows, times, values = rows[order], times[order], values[order]
        again = np.append(times[1:] == times[:-1], False)
        counted = again & (values != LOST)
        clash = np.flatnonzero(counted & ~np.isclose(values, np.roll(values, -1), 1e-4, 1e-5))
        log.findings.drop(counted.sum(), "a duplicate of another row")
        if len(clash):
            place = log.place(int(rows[clash[0] + 1]))
            text = f"{count(len(clash), 'reading')} have the tag and time of another, but not its"
            if len(clash) > max(12, len(rows) / 5):
                raise InputError(
                    f"{place}: {text} value. If they are of several systems, name the column that "
                    "tells them apart in data.columns.episode, or choose one with data.keep."
                )
            log.findings.add("warning", "overlap", f"{text} value. The later is used.", place)
            log.cuts += cuts_at_repeated_hours(times, clash) if log.header.dated else []
        rows, times, values = rows[~again], times[~again], values[~again]
    return Series(rows, times, values, np.zeros(len(rows), bool))


def usual_spacing(series: list[Series]) -> float:
    """The interval at which most readings come, rounded unless it is exact."""
    steps = np.concatenate([np.diff(each.times[:100_000]) for each in series]).round(6)
    if not len(steps):
        return 1.0
    usual = float(np.quantile(steps, 0.5, method="lower"))
    if (steps == usual).mean() > 0.5 and (steps < usual).mean() < 0.1 and usual > 0:
        return usual
    near = ROUND_SPACINGS[np.abs(np.log(ROUND_SPACINGS / max(usual, 1e-6))).argmin()]
    return float(near) if 0.8 < near / max(usual, 1e-6) < 1.25 else float(f"{usual:.2g}") or 1e-6


def only_on_change(series: list[Series], spacing: float) -> bool:
    """Whether a tag, over all episodes, is silent too often to be sampled at this spacing."""
    steps = np.concatenate([np.diff(each.times) for each in series])
    return len(steps) < 2 or bool((steps > 1.5 * spacing).mean() > 0.2)
