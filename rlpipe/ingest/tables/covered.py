"""The service logs what the plant's own export holds too, and two connectors may log one step."""

import numpy as np

from rlpipe.data.arrays import Array, Flags
from rlpipe.ingest.checks.ends import starts_of
from rlpipe.ingest.log import Log
from rlpipe.text import count


def within(times: Array, starts: Array, stops: Array) -> Flags:
    """Whether each time lies in any of the spans, which may overlap."""
    order = np.argsort(starts)
    reach = np.maximum.accumulate(np.append(-np.inf, stops[order]))
    inside: Flags = times <= reach[np.searchsorted(starts[order], times, "right")]
    return inside


def drop_covered(logs: list[Log]) -> None:
    """Of two records of one time, the export is kept, or else the one that began first.

    But only the service's log says which moves were a probe's, so there the export gives way.
    """
    exports = [log for log in logs if log.header.dated and "unit" not in log]
    for probed in map(_probed_spans, [log for log in logs if "unit" in log]):
        for log in exports:
            covered = within(log.column("time"), *probed)
            log.cut_out(covered, "at a time that a probe's log covers")
    spans = np.concatenate([np.zeros((2, 0)), *map(_spans, filter(len, exports))], axis=1)
    for log in [log for log in logs if "unit" in log]:
        covered = within(log.column("time"), *spans) | _logged_twice(log)
        if rows := covered.sum():
            text = f"{count(rows, 'step')} are left out, as another log covers their times."
            log.note("info", "overlap", text, int(covered.argmax()))
            log.cut_out(covered, "at a time that another log covers")


def _spans(log: Log) -> Array:
    times, last = log.column("time"), log.flag("end")
    return np.stack([times[starts_of(last)], times[last]])


def _probed_spans(log: Log) -> Array:
    marked = log.column("probe").any(1)
    return _spans(log)[:, np.logical_or.reduceat(marked, starts_of(log.flag("end")))]


def _logged_twice(log: Log) -> Flags:
    times, firsts = log.column("time"), starts_of(log.flag("end"))
    starts, stops = _spans(log)
    units, reached = log.column("unit")[firsts], np.empty(len(firsts))
    reach: dict[int, float] = {}
    for episode in np.argsort(starts, kind="stable"):
        reached[episode] = reach.get(units[episode], -np.inf)
        reach[units[episode]] = max(reached[episode], stops[episode])
    twice: Flags = times < np.repeat(reached, np.diff(firsts, append=len(log)))
    return twice
