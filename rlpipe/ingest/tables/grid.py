"""Plant logs: holding values that are logged only on change, and putting rows on a time grid."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array, Flags, Indices
from rlpipe.errors import InputError
from rlpipe.ingest.checks.ends import starts_of
from rlpipe.ingest.decoded import DecodedFile, FileInfo, check_size
from rlpipe.ingest.log import Log
from rlpipe.text import count

MEASURED = ("observation", "action", "reward", "mask", "extra")
FIXED_ROWS = ("next_observation", "terminated", "truncated", "done")
"""With any of these, rows cannot be moved onto a grid."""
PHASES = 20
GAP = 1.5
"""Rows this many usual steps apart have lost one between them."""


def latest(known: Flags) -> Indices:
    """For each row, the last known one up to it, or -1."""
    return np.maximum.accumulate(np.where(known, np.arange(len(known)), -1))


def _columns(records: Array, header: FileInfo) -> Iterator[tuple[Array, bool]]:
    """A view of each column of values, and whether it is held."""
    for name in MEASURED:
        if name in (records.dtype.names or ()):
            values = records[name] if records[name].ndim > 1 else records[name][:, None]
            held = header.held.get(name) or [False] * values.shape[1]
            yield from zip(values.T, held, strict=True)


def _in_memory(log: Log) -> Array:
    records = log.decoded.records()
    return np.array(records) if log.order is None else records[log.order]


def _replace(log: Log, records: Array, origins: Indices, path: Path) -> None:
    """Give the log new records, each of which stands for the row in `origins`."""
    computed = log.computed | {"file": log.file_numbers()}
    log.computed = {name: values[origins] for name, values in computed.items()}
    path.write_bytes(records.data)
    log.decoded = DecodedFile(
        log.decoded.label, log.header.model_copy(update={"rows": len(records)}), path
    )
    log.order = None


def hold(log: Log, path: Path) -> None:
    records, last = _in_memory(log), log.flag("end")
    first = latest(np.roll(last, 1))
    for values, held in _columns(records, log.header):
        if held:
            source = latest(~np.isnan(values))
            values[:] = np.where(source >= first, values[source], np.nan)
    _replace(log, records, np.arange(len(records)), path)


def put_on_grid(log: Log, path: Path) -> None:
    assert log.data.grid
    if "time" not in log:
        raise InputError(f"{log.place()}: data.grid needs a time column, in data.columns.time.")
    for role in FIXED_ROWS:
        if role in log:
            raise InputError(
                f"{log.place()}: data.grid moves rows, so it cannot use {log.column_name(role)!r}. "
                f"Leave out the grid, or set `data.columns.{role}: []`."
            )
    records, last = _in_memory(log), log.flag("end")
    origin = phase(log.column("time"), log.data.grid)
    ticks = (log.column("time") - origin) / log.data.grid
    pieces, size = [], 0
    for start, stop in zip(starts_of(last), np.flatnonzero(last) + 1, strict=True):
        own = slice(start, stop)
        sampled, origins, points = _sample(records[own], ticks[own], log.header, log.data, size)
        pieces.append((sampled, start + origins, points))
        size += sampled.nbytes
    gridded, origins, points = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
    require_rows(log, len(gridded), log.data.grid)
    episode = (np.cumsum(last) - last)[origins]
    unused = np.ones(len(records), bool)
    unused[origins] = False
    if filled := len(origins) - len(np.unique(origins)):
        text = (
            f"{count(filled, 'grid point')} have no row of their own, and repeat the last values."
        )
        log.note("info", "grid", text)
    log.findings.drop(unused.sum(), "between the grid's points, or a copy of another row")
    _replace(log, gridded, origins, path)
    log.computed["time"] = origin + points * log.data.grid
    log.computed["end"] = np.append(np.diff(episode) != 0, True)
    log.computed["repeated"] = np.zeros(len(gridded), bool)


def require_rows(log: Log, rows: int, spacing: float) -> None:
    if rows < 2:
        raise InputError(
            f"{log.place()}: a grid of {spacing:g} leaves {count(rows, 'row')}. It is in seconds "
            "for dates, and otherwise in the time column's own units."
        )


def phase(times: Array, spacing: float) -> float:
    """Where the grid starts: on round times, unless the log keeps to others."""
    phases = np.round(times / spacing % 1 * PHASES).astype(int) % PHASES
    counts = np.bincount(phases, minlength=PHASES)
    return 0.0 if 2 * counts[0] >= counts.max() else counts.argmax() / PHASES * spacing


def points_of(
    ticks: Array, bridge: float, row_bytes: int, data: DataSettings, spent: int = 0
) -> Array:
    """The points nearest to sorted ticks, and those in gaps of up to `bridge` steps."""
    own = np.floor(ticks + 0.5)
    steps = np.append(np.where(np.diff(ticks) <= bridge, np.diff(own), 1), 1)
    check_size(spent + int(steps.sum()) * row_bytes, data)
    repeats = steps.astype(np.int64)
    offsets = np.arange(repeats.sum()) - np.repeat(np.cumsum(repeats) - repeats, repeats)
    points = np.repeat(own, repeats) + offsets
    return np.asarray(points[np.append(True, np.diff(points) > 0)])


def nearest(ticks: Array, known: Flags, points: Array, bridge: float) -> Indices:
    """The nearest known row within half a step, else the one before a short gap, else -1."""
    rows = np.flatnonzero(known)
    rows = rows[np.append(np.diff(ticks[rows]) > 0, True)[: len(rows)]]
    ticks = np.concatenate([[-np.inf], ticks[rows], [np.inf]])
    after = np.searchsorted(ticks, points, "right")
    back, ahead = points - ticks[after - 1], ticks[after] - points
    take_next = (ahead < back) & (ahead <= 0.5)
    found = take_next | (back < 0.5) | (back + ahead <= bridge)
    return np.where(found, np.concatenate([[-1], rows, [-1]])[after - 1 + take_next], -1)


def _sample(
    records: Array, ticks: Array, header: FileInfo, data: DataSettings, spent: int
) -> tuple[Array, Indices, Array]:
    """One unbroken record's rows on the grid, the row that each is nearest to, and its point."""
    columns = list(_columns(records, header))
    all_held = all(held for _, held in columns)
    bridge = np.inf if all_held else 0.0  # The longest gap that is filled with earlier values.
    if data.max_gap and data.grid:
        bridge = data.max_gap / data.grid + 1e-9
    points = points_of(ticks, bridge, records.itemsize, data, spent)
    measured = np.any([~np.isnan(values) for values, held in columns if all_held or not held], 0)
    origins = nearest(ticks, measured, points, bridge)
    # A held value that changes in a row which is a little late belongs to that row.
    moments = points + 1e-6 if all_held else np.maximum(points + 1e-6, ticks[origins])
    before = np.searchsorted(ticks, moments, "right") - 1
    sampled = records[origins]
    for (values, held), (into, _) in zip(columns, _columns(sampled, header), strict=True):
        known = ~np.isnan(values)
        found = (
            np.append(latest(known), -1)[before] if held else nearest(ticks, known, points, bridge)
        )
        into[:] = np.where(found >= 0, values[found], np.nan)
    present = (origins >= 0) & (before >= 0)
    return sampled[present], origins[present], points[present]
