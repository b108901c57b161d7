"""Noticing numbers that stand for a lost reading, such as -9999."""

from collections.abc import Iterator

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array, Flags, Indices
from rlpipe.ingest.findings import Findings
from rlpipe.ingest.log import Log
from rlpipe.ingest.tables.spelling import missing_values_with

NINES = [10**digits - step for digits in range(3, 10) for step in (1, 0.1, 0.01)]
USUAL = np.array([*NINES, 999.25, 6999, 7999, 8888, 32767, 32768, 3276.7, 3276.8, 65535, 6553.5])
USUAL_IF_NEGATIVE = np.array([99, 99.9, 99.99, 127, 273.15, 327.68, 1000, 10000])
HUGE = 2**31 - 256
FAR, VERY_FAR = 3, 50
"""How far from all other readings a usual and any other stand-in lies, in their range."""
SAMPLE_ROWS = 20_000


def _is_usual(values: Array) -> Flags:
    def among(numbers: Array) -> Flags:
        return np.isin(np.abs(values).astype(np.float32), numbers.astype(np.float32))

    with np.errstate(over="ignore"):
        return among(USUAL) | (among(USUAL_IF_NEGATIVE) & (values < 0)) | (np.abs(values) >= HUGE)


def find_stand_ins(values: Array) -> tuple[list[float], float, float]:
    """The likely stand-ins, and the lowest and highest of the other readings."""
    levels, counts = np.unique(values[np.isfinite(values)].astype(float), return_counts=True)
    size = len(levels)
    # Up to three values at either end may be stand-ins. The most that fit are taken.
    for low, high in sorted(np.ndindex(4, 4), key=sum, reverse=True)[:-1]:
        if low + high >= size:
            continue
        odd = np.r_[:low, size - high : size]
        least, most = levels[low], levels[size - high - 1]
        apart = np.maximum(least - levels[odd], levels[odd] - most)
        usual = _is_usual(levels[odd]) & (apart > FAR * (most - least))
        usual &= apart > 0.25 * np.abs(levels[odd])
        repeated = (counts[odd] > 1) & (apart > VERY_FAR * (most - least)) & (size > 20)
        # A fan that is off reads 0, and that is no stand-in.
        repeated &= (levels[odd] != 0) & (counts[odd] < 0.2 * counts.sum())
        if (usual | repeated).all() and not _is_usual(np.array([least, most])).all():
            return levels[odd].tolist(), least, most
    return [], np.nan, np.nan


def report_stand_ins(
    log: Log, name: str, rows: Indices, values: Array, data: DataSettings, findings: Findings
) -> None:
    """`values` are the readings of one column or tag, in these rows of the log."""
    found, least, most = find_stand_ins(values)
    if not found:
        return
    rows = rows[np.isin(values, found)]
    places = [log.place(int(row)) for row in rows[:4]]
    numbers = [str(each.line or each.row) for each in places if each.file == places[0].file]
    more = f" and {len(rows) - len(numbers):,} more" if len(rows) > len(numbers) else ""
    shown = [f"{value:.7g}" for value in found]
    text = (
        f"{' and '.join(shown)} in {'line' if places[0].line else 'row'}{'s' * (len(rows) > 1)} "
        f"{', '.join(numbers)}{more} may stand for a lost reading, since the others lie from "
        f"{least:.6g} to {most:.6g}. It is learned from, unless you set\n  "
        f"{missing_values_with(data, [float(each) for each in shown])}"
    )
    findings.add("warning", "stand-in", text, places[0].model_copy(update={"column": name}))


def look_for_stand_ins(log: Log, wanted: Flags, data: DataSettings, findings: Findings) -> None:
    """Among the wanted rows of a table's observations, actions and expressions' columns."""
    seen = set(log.header.roles.get("reward", []))
    for role in ("observation", "action", "extra"):
        for entry in _with_outliers(log, role) if role in log else ():
            if (name := log.column_name(role, entry)) not in seen:
                seen.add(name)
                rows = np.flatnonzero(wanted)
                values = log.decoded.records()[role][:, entry]
                values = values[rows if log.order is None else log.order[rows]]
                report_stand_ins(log, name, rows, values, data, findings)


def _with_outliers(log: Log, role: str) -> Iterator[int]:
    """The entries that are worth sorting."""
    values = log.decoded.records()[role]
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    sample = np.sort(values[:: 1 + len(values) // SAMPLE_ROWS], axis=0).astype(float)
    known = np.maximum((~np.isnan(sample)).sum(0) - 1, 0)
    lower, upper = (sample[(known * q).astype(int), np.arange(len(low))] for q in (0.2, 0.8))
    with np.errstate(invalid="ignore"):
        far = ~(np.maximum(lower - low, high - upper) <= VERY_FAR * (upper - lower))
    yield from map(int, np.flatnonzero(far | _is_usual(low) | _is_usual(high)))
