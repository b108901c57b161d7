"""Putting a table's rows in order, and telling which belong together."""

from dataclasses import dataclass

import numpy as np

from rlpipe.data.arrays import Array, Flags, Indices, apart
from rlpipe.data.dataset import blocks
from rlpipe.errors import InputError
from rlpipe.ingest.checks.ends import starts_of
from rlpipe.ingest.log import Log
from rlpipe.text import count

VALUES = ("observation", "action", "reward", "extra", "value")
HOUR = 3600
ORDERLY = 1 / 3
"""A counter that falls in a smaller share of rows is restarting. Shuffled, it falls in half."""


@dataclass
class _Sorted:
    order: Indices
    last: Flags
    repeated: Flags
    """The following row has the same episode, and the same step or time."""
    conflicts: Indices
    """Those of them whose values differ."""


def put_in_order(log: Log, key: str | None) -> None:
    """Sort the log, and give it `end`, and `repeated` where it has a key."""
    ids = log.column("episode") if "episode" in log else np.zeros(len(log), np.int64)
    found = _by_key(log, ids, key) if key else _by_appearance(log, ids)
    order, last, repeated = found.order, found.last, found.repeated
    if ((np.diff(order) > 0) | last[:-1]).all():
        # Each episode's rows were in order, so the episodes keep the order of their first rows.
        starts = starts_of(last)
        if (np.diff(order[starts]) < 0).any():
            firsts = np.repeat(order[starts], np.diff(starts, append=len(order)))
            moves = np.argsort(firsts, kind="stable")
            order, last, repeated = order[moves], last[moves], repeated[moves]
    elif key and not repeated.any():
        text = f"rows are not in order, and are sorted by {log.column_name(key)!r}."
        log.note("info", "sorted", text)
    if (np.diff(order) != 1).any():
        log.keep(order)
    log.computed |= {"end": last, "repeated": repeated}


def is_too_coarse(log: Log, key: str) -> bool:
    """Whether different rows share a value of the key, although the file has them in its order."""
    keys = log.column(key)
    groups = [log.column("episode")] if "episode" in log else []
    inside = ~_changes(log.file_numbers(), *groups)[:-1]
    rows = np.flatnonzero(inside & (keys[1:] == keys[:-1]))
    if differ(log, rows, rows + 1).sum() <= (len(keys) / 5 if key == "step" else 0):
        return False
    return not (inside & (keys[1:] < keys[:-1])).any()


def _changes(*columns: Array) -> Flags:
    """Whether the following row differs in any of the columns. The last row has none."""
    changed: Flags = np.append(np.any([each[1:] != each[:-1] for each in columns], axis=0), True)
    return changed


def differ(log: Log, rows: Indices, others: Indices, pairs: dict[str, str] | None = None) -> Flags:
    """Whether fields of `rows` and of `others` disagree. An empty cell agrees with anything."""
    pairs = pairs or {name: name for name in VALUES if name in log}
    found = np.zeros(len(rows), bool)
    for block in blocks(len(rows), log.decoded.dtype.itemsize):
        for mine, theirs in pairs.items():
            found[block] |= apart(log.values(mine, rows[block]), log.values(theirs, others[block]))
    return found


def _sort(log: Log, groups: list[Array], keys: Array) -> _Sorted:
    last = _changes(*groups)
    starts = starts_of(last)
    separate = np.unique(np.stack([group[starts] for group in groups]), axis=1).shape[1]
    if separate == len(starts) and ((keys[1:] > keys[:-1]) | last[:-1]).all():
        return _Sorted(np.arange(len(keys)), last, np.zeros_like(last), np.zeros(0, np.int64))
    order = np.lexsort([keys, *groups[::-1]])
    last = _changes(*(group[order] for group in groups))
    repeated = ~last & ~_changes(keys[order])
    rows = np.flatnonzero(repeated)
    return _Sorted(order, last, repeated, rows[differ(log, order[rows], order[rows + 1])])


def _by_key(log: Log, ids: Array, key: str) -> _Sorted:
    keys, name = log.column(key), log.column_name(key)
    together = _sort(log, [ids], keys)
    if key == "time" and log.header.dated:
        return _by_date(log, ids, keys, together)
    agree = not len(together.conflicts)
    overlapping = agree and together.repeated.sum() > 1
    if ("episode" in log and key == "step" and agree) or (key == "time" and overlapping):
        return together
    if "episode" in log:
        by_file = _sort(log, [log.file_numbers(), ids], keys) if len(log.files) > 1 else together
        if not len(by_file.conflicts):
            if not agree:
                text = "episode ids repeat between the files, so each file's episodes are its own."
                log.note("info", "episode-ids", text)
            return by_file
    order = np.argsort(ids, kind="stable")
    last = _changes(ids[order])
    restarts = np.append(keys[order][1:] <= keys[order][:-1], False) & ~last
    if restarts.sum() <= ORDERLY * len(keys):
        if restarts.any():
            text = f"{name!r} goes back {count(restarts.sum(), 'time')}, and a new episode starts."
            log.note(
                "warning" if "episode" in log else "info",
                "restarts",
                text,
                order[restarts.argmax() + 1],
            )
        return _Sorted(order, last | restarts, np.zeros_like(last), together.conflicts[:0])
    if agree:
        return together
    raise InputError(_clash(log, together, key))


def _clash(log: Log, found: _Sorted, key: str) -> str:
    name = log.column_name(key)
    one, other = (log.place(found.order[found.conflicts[0] + n]) for n in (0, 1))
    return (
        f"{other}: it has the same {name!r} as {one}, but other values, so the order of the rows "
        "is not known. data.columns.episode should name the columns that tell them apart, or "
        f"`data.columns.{key}: []` takes them in the file's order."
    )


def _by_date(log: Log, ids: Array, times: Array, together: _Sorted) -> _Sorted:
    found, files = together, log.file_numbers()
    rows = together.conflicts
    between_files = files[together.order[rows]] != files[together.order[rows + 1]]
    if between_files.sum() > max(2, together.repeated.sum() / 2):
        text = (
            "the files cover the same times with other values, so they are read as separate "
            "systems and are not merged."
        )
        log.note("warning", "overlap", text)
        found = _sort(log, [files, ids], times)
    if len(found.conflicts) > max(12, len(times) / 5):
        raise InputError(_clash(log, found, "time"))
    if len(found.conflicts):
        text = (
            f"{count(len(found.conflicts), 'row')} have the time of an earlier row but other "
            "values, as when clocks go back. The later row is used."
        )
        log.note("warning", "overlap", text, found.order[found.conflicts[0] + 1])
        log.cuts += cuts_at_repeated_hours(times[found.order], found.conflicts)
    return found


def cuts_at_repeated_hours(times: Array, conflicts: Indices) -> list[float]:
    """The starts of stretches of an hour whose sorted times come again with other values."""
    steps = np.diff(times)
    usual = float(np.median(steps[steps > 0])) if (steps > 0).any() else HOUR
    twice = np.unique(times[conflicts])
    runs = np.split(twice, np.flatnonzero(np.diff(twice) > HOUR) + 1)
    return [float(run[0]) for run in runs if abs(np.ptp(run) + usual - HOUR) <= usual / 2]


def _by_appearance(log: Log, ids: Array) -> _Sorted:
    """Without a step or time column, runs of rows are joined only where they surely go on."""
    files = log.file_numbers()
    runs = _changes(ids, files)
    order = np.argsort(ids, kind="stable")
    last = _changes(ids[order])
    seams = np.flatnonzero(runs[order] & ~last)
    before, after = order[seams], order[seams + 1]
    flagged = log.flagged()
    interleaved = "episode" in log and runs.sum() > ORDERLY * len(ids) and len(seams) > 0
    if "next_observation" in log:
        joined = ~differ(log, before, after, {"next_observation": "observation"})
    elif interleaved:
        joined = files[before] == files[after]
        text = "episodes are interleaved with no step or time column, so the file's order is used."
        log.note("warning", "episode-ids", text)
    else:
        # An id that fills its file says nothing, since every file may call its episode 0.
        several_ids = np.bincount(files[runs], minlength=len(log.files)) > 1
        joined = (after == before + 1) & several_ids[files[before]]
    joined &= ~flagged[before]
    last[seams[~joined]] = True
    if (doubtful := ~joined & ~flagged[before]).any():
        same_file = (files[before] == files[after])[doubtful].any()
        text = (
            f"in {count(doubtful.sum(), 'place')} nothing shows that an episode goes on in "
            f"{'a later run of its id' if same_file else 'another file'}, so a new one starts. A "
            "step or time column would settle it."
        )
        log.note("warning" if same_file else "info", "episode-ids", text, after[doubtful][0])
    return _Sorted(order, last, np.zeros_like(last), seams[:0])
