"""Appending the coming values of `data.known_ahead`, and the clock, to a dataset's observations."""

from pathlib import Path
from typing import Literal

import numpy as np

from rlpipe.config.data import DataSettings, steps_of
from rlpipe.data.arrays import Array
from rlpipe.data.dataset import Dataset, DatasetWriter, Layout, blocks
from rlpipe.errors import InputError
from rlpipe.formulas.columns import matching, unknown_column
from rlpipe.ingest.checks.calendar import follows_the_clock
from rlpipe.ingest.checks.selection import Selection
from rlpipe.ingest.findings import Findings
from rlpipe.ingest.log import Log
from rlpipe.ingest.tables.grid import GAP
from rlpipe.spaces.derived import Clock, Coming, Derived
from rlpipe.spaces.specs import Spaces, reading_names
from rlpipe.text import duration, some

ClockChoice = bool | Literal["auto"]
_MOST_HELD = 0.25
"""The share of rows that may lie within a horizon of a gap, and pass without a warning."""


def derive(spaces: Spaces, chosen: list[Selection], clock: ClockChoice, out: Path | None) -> Spaces:
    """The spaces with those columns. The dataset in `out` is written anew, if it gains any."""
    data, findings = chosen[0].log.data, chosen[0].log.findings
    if not (data.known_ahead or clock):
        return spaces
    dataset, times = Dataset(out) if out else None, _times(chosen)
    plain = not (spaces.observation.nested or spaces.observation.images)
    if clock == "auto":
        clock = plain and _clock_matters(dataset, times, [each.log for each in chosen])
    elif clock:
        _check_times(chosen)
    derived = Derived(
        ahead=_coming(spaces, data, sum(int(each.used.sum()) for each in chosen)),
        clock=Clock(zone=data.timezone or "UTC") if clock else None,
    )
    if not derived:
        return spaces
    if not plain:
        raise InputError(
            "data.known_ahead and data.clock need observations that are a row of numbers, and "
            f"these are {spaces.observation}."
        )
    if taken := sorted({*derived.names} & {*reading_names(spaces.observation)}):
        raise InputError(f"rlpipe works out {some(taken)} itself. Rename that column of the log.")
    spaces = Spaces(observation=spaces.observation.with_derived(derived), action=spaces.action)
    if dataset:
        _rewrite(dataset, spaces, _columns(dataset, derived, times, findings))
    return spaces


def _coming(spaces: Spaces, data: DataSettings, rows: int) -> list[Coming]:
    names, period = reading_names(spaces.observation), spaces.action.period
    found: dict[str, Coming] = {}
    for name, horizon in data.known_ahead.items():
        if not (columns := matching(name, names)):
            why = unknown_column(name, names)
            raise InputError(f"data.known_ahead must name observations, and {why}")
        if (steps := steps_of(horizon, period, slack=0.5)) is None:  # The nearest: stamps jitter.
            raise InputError(
                f"data.known_ahead: `{name}: {horizon}` needs the time between steps, which no log "
                "gives. Give a number of steps, or name data.columns.time."
            )
        if steps > rows:
            raise InputError(
                f"data.known_ahead: {name} is known for {duration(steps, period)}, which is "
                f"longer than the log's {rows:,} steps."
            )
        found |= {column: Coming.of(column, max(steps, 1), period) for column in columns}
    return [found[name] for name in names if name in found]


def _is_dated(log: Log) -> bool:
    """Times that do not order a table are left as they were read. The service's need no more."""
    return log.header.dated and ("time" in log.computed or log.header.checked)


def _is_zoned(log: Log) -> bool:
    return log.header.zoned or log.header.checked


def _times(chosen: list[Selection]) -> Array | None:
    """Of each of the dataset's rows, if all have a date."""
    if not all(_is_dated(each.log) for each in chosen):
        return None
    times = np.concatenate([each.log.column("time")[each.used] for each in chosen])
    return times if np.isfinite(times).all() else None


def _check_times(chosen: list[Selection]) -> None:
    why = "The policy sees the clock (data.clock)"
    for each in chosen:
        if _times([each]) is None or each.log.header.yearless:
            raise InputError(
                f"{each.log.place()}: its rows have no dates. {why}, so name their column in "
                "data.columns.time."
            )
        if not _is_zoned(each.log):
            raise InputError(
                f"{each.log.place()}: its times state no zone. {why}, so give data.timezone."
            )


def _clock_matters(dataset: Dataset | None, times: Array | None, logs: list[Log]) -> bool:
    if dataset is None or times is None or any(log.header.yearless for log in logs):
        return False
    data, findings = logs[0].data, logs[0].findings
    zone = data.timezone or "UTC"
    if not (found := follows_the_clock(dataset, Clock(zone=zone).local(times), data)):
        return False
    text = f"The time of day or of the week foretells {some(found)}"
    # The service's clock could be hours off the log's.
    if unzoned := [log for log in logs if not _is_zoned(log)]:
        text += (
            ", but the policy does not see it, since the log's times state no zone. Give "
            "data.timezone, or set `data.clock: false`."
        )
        unzoned[0].note("warning", "clock", text)
        return False
    text += f", so the policy sees it, in {zone}."
    findings.add("info", "clock", text + " data.timezone names another." * (not data.timezone))
    return True


def _columns(
    dataset: Dataset, derived: Derived, times: Array | None, findings: Findings
) -> tuple[Array, Array]:
    """For each row's observation, and for its next."""
    table, layout, period = dataset.table, dataset.layout, dataset.spaces.action.period
    ends, names = dataset.stretch_ends(), reading_names(dataset.spaces.observation)
    if times is not None and period:
        apart = np.diff(times, append=np.inf)
        ends |= (table[:, layout.last] > 0) & ((apart <= 0) | (apart > GAP * period))
    # A stretch has a moment for each of its rows, and one more for its last next observation.
    after = np.flatnonzero(ends) + 1
    stretch = np.repeat(np.arange(len(after)), np.diff(after, prepend=0) + 1)
    moments, last = np.arange(len(stretch)), (after + np.arange(len(after)))[stretch]
    columns = []
    for each in derived.ahead:
        entry = names.index(each.column)
        closing = table[ends, layout.next_observation.start + entry]
        series = np.insert(table[:, entry].astype(float), after, closing)
        columns.append(each.means(series, moments, last))
        if (share := (last - moments < each.steps).mean()) > _MOST_HELD:
            text = (
                f"data.known_ahead: in {share:.0%} of the rows the log breaks off within "
                f"{duration(each.steps, period)}, and the last value of {each.column} stands in "
                "for the rest. Shorten the horizon, or bridge gaps with data.max_gap."
            )
            findings.add("warning", "known-ahead", text)
    if derived.clock:
        assert times is not None
        columns.append(derived.clock.values(np.insert(times, after, times[ends] + (period or 0))))
    values, rows = np.hstack(columns, dtype=np.float32), moments[moments < last]
    return values[rows], values[rows + 1]


def _rewrite(dataset: Dataset, spaces: Spaces, columns: tuple[Array, Array]) -> None:
    (dataset.folder / "table.f32").unlink()  # It stays mapped.
    old, (now, after) = dataset.layout, columns
    writer = DatasetWriter(dataset.folder, layout := Layout.of(spaces, old.mask is not None))
    for block in blocks(len(now), 4 * layout.width):
        first, second, rest = np.hsplit(dataset.table[block], [old.stored.stop, old.action.start])
        writer.append(np.hstack([first, now[block], second, after[block], rest]))
    writer.finish(spaces)
