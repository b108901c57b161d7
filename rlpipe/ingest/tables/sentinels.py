"""Finding the numbers that stand for a lost reading, such as -9999."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlpipe.data.arrays import LOST, Array, Flags, Indices
from rlpipe.formulas.lost import is_sentinel
from rlpipe.ingest.findings import Findings
from rlpipe.ingest.log import Log

VERY_FAR = 50
"""A value that comes again this many ranges away from all others is a sentinel, usual or not."""
SAMPLE_ROWS = 20_000


def _is_usual(values: Array) -> Flags:
    return is_sentinel(values, 1, 1)


def find_sentinels(values: Array, measured: bool) -> tuple[Array, float, float]:
    """The sentinels, and the lowest and highest of the other values.

    An action is not `measured`, and may well jump to one far value again and again.
    """
    levels, counts = np.unique(values[np.isfinite(values)].astype(float), return_counts=True)
    size = len(levels)
    # Up to three values at either end may be sentinels. The most that fit are taken.
    for low, high in sorted(np.ndindex(4, 4), key=sum, reverse=True)[:-1]:
        if low + high >= size:
            continue
        odd = np.r_[:low, size - high : size]
        least, most = levels[low], levels[size - high - 1]
        apart = np.maximum(least - levels[odd], levels[odd] - most)
        repeated = (counts[odd] > 1) & (apart > VERY_FAR * (most - least)) & (size > 20)
        # A fan that is off reads 0, and that is no sentinel.
        repeated &= (levels[odd] != 0) & (counts[odd] < 0.2 * counts.sum()) & measured
        found = is_sentinel(levels[odd], least, most) | repeated
        if found.all() and not _is_usual(np.array([least, most])).all():
            return levels[odd], least, most
    return levels[:0], np.nan, np.nan


def sentinels_among(
    log: Log, name: str, rows: Indices, values: Array, measured: bool, findings: Findings
) -> Flags:
    """`values` are the readings of one column or tag, in these rows of the log."""
    found, least, most = find_sentinels(values, measured)
    lost = np.isin(values, found)
    if len(rows := rows[lost]):
        places = [log.place(int(row)) for row in rows[:4]]
        numbers = [str(each.line or each.row) for each in places if each.file == places[0].file]
        more = f" and {len(rows) - len(numbers):,} more" if len(rows) > len(numbers) else ""
        text = (
            f"{' and '.join(f'{value:.7g}' for value in found)} in "
            f"{'line' if places[0].line else 'row'}{'s' * (len(rows) > 1)} {', '.join(numbers)}"
            f"{more} is read as a lost reading, since the others lie from {least:.6g} to "
            f"{most:.6g}. If it is real, set `data.sentinels: keep`."
        )
        findings.add("warning", "stand-in", text, places[0].model_copy(update={"column": name}))
    return lost


def lose_sentinels(log: Log, wanted: Flags, scratch: Path) -> None:
    """Among the wanted rows of a table's observations, actions and expressions' columns."""
    seen, roles = set(), log.header.roles
    for role in ("observation", "next_observation", "action", "extra"):
        for entry in _with_outliers(log, role) if role in log else ():
            if (name := log.column_name(role, entry)) in roles.get("reward", []):
                continue
            rows = np.flatnonzero(wanted)
            records = log.record_numbers(rows)
            values = log.decoded.records()[role][records, entry]
            once = Findings() if name in seen else log.findings
            lost = sentinels_among(log, name, rows, values, name not in roles["action"], once)
            seen.add(name)
            if lost.any():
                if log.decoded.path != scratch:  # The records may be the cache's own.
                    shutil.copyfile(log.decoded.path, scratch)
                    log.decoded = replace(log.decoded, path=scratch)
                np.memmap(scratch, log.decoded.dtype, "r+")[role][records[lost], entry] = LOST


def _with_outliers(log: Log, role: str) -> Iterator[int]:
    """The entries that are worth sorting."""
    values = log.decoded.records()[role]
    ends = np.array([np.fmin.reduce(values), np.fmax.reduce(values)], float)
    sample = np.sort(values[:: 1 + len(values) // SAMPLE_ROWS], axis=0).astype(float)
    known = np.maximum((~np.isnan(sample)).sum(0) - 1, 0)
    lower, upper = (sample[(known * q).astype(int), np.arange(len(known))] for q in (0.2, 0.8))
    with np.errstate(invalid="ignore"):
        far = ~(np.maximum(lower - ends[0], ends[1] - upper) <= VERY_FAR * (upper - lower))
        yield from map(int, np.flatnonzero(far | _is_usual(ends).any(0)))
