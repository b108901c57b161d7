"""Reading a plan: a table like the log, whose later rows leave the readings empty."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError
from rlpipe.formulas.columns import entries_named
from rlpipe.ingest.convert import seconds_per_unit
from rlpipe.ingest.decode import read_logs
from rlpipe.ingest.decoded import Mark
from rlpipe.ingest.findings import Findings, log_warnings
from rlpipe.ingest.log import Log
from rlpipe.ingest.sources import Source
from rlpipe.plant.log import PlantLog
from rlpipe.spaces.specs import reading_names

MOST_ROWS = 100_000


@dataclass(frozen=True)
class Plan:
    table: pd.DataFrame
    """The observations and then the actions, with NaN where a cell is empty.

    Derived observations are 0, since no model sees them.
    """
    times: dict[str, Any]
    """The time column, if there is one."""
    stretches: list[tuple[int, int, int]]
    """Of each that has something to predict: its first row, its last full one, and its end."""


def read_plan(file: Path, data: DataSettings, logged: PlantLog, period: float | None) -> Plan:
    """It is read as the log is, and must say all that the model needs."""
    if not file.is_file():
        raise InputError(f"There is no plan at {file}.")
    names, action = [*reading_names(logged.spaces.observation.logged)], logged.spaces.action
    predicted = {names[n] for n in logged.predicted}
    held = {names[n] for pattern in data.hold for n in entries_named(pattern, names)}
    held |= {action.labels[n] for each in data.hold for n in entries_named(each, action.labels)}
    columns = data.columns.changed(reward=[], next_observation=[])
    data = data.changed(columns=columns, hold=sorted(held - predicted), bad_rows="error")
    data = data.changed(reward=None, terminal=None, keep=None)
    with tempfile.TemporaryDirectory(prefix="rlpipe-") as scratch:
        findings = Findings()
        log, *others = read_logs([Source(file, file.name, True)], data, Path(scratch), findings)
        findings.refuse_errors()
        log_warnings(findings.as_list())
        if others or not log.header.table or len(log) > MOST_ROWS:
            raise InputError(f"{file.name}: a plan is one table of at most {MOST_ROWS:,} rows.")
        parts = (
            _values(log, "observation", names),
            pd.DataFrame(0.0, range(len(log)), [*logged.spaces.observation.derived.names]),
            _values(log, "action", list(action.labels)),
        )
        table = pd.concat(parts, axis=1).replace([np.inf, -np.inf], np.nan)
        _check_period(log, period)
        return Plan(table, _times(log, data), _stretches(log, table, logged))


def _values(log: Log, role: str, wanted: list[str]) -> pd.DataFrame:
    own = log.header.roles[role]
    values = pd.DataFrame(np.array(log.column(role)))
    if values.shape[1] != len(wanted):
        raise InputError(f"{log.place()}: its {role} is {own}, and the log's is {wanted}.")
    return values.set_axis(own if {*own} == {*wanted} else wanted, axis=1)[wanted]


def _check_period(log: Log, period: float | None) -> None:
    if period and (unit := seconds_per_unit(log)) and len(log) > 1:
        own = float(np.median(np.diff(log.column("time")))) * unit
        if abs(own - period) > 0.05 * period:
            raise InputError(
                f"{log.place()}: its rows are {own:g} s apart, and the model takes steps of "
                f"{period:g} s. Give it a row for each step."
            )


def _times(log: Log, data: DataSettings) -> dict[str, Any]:
    if "time" not in log.computed:
        return {}
    times = log.column("time")
    if log.header.dated:
        dates = (
            pd.to_datetime(times, unit="s", utc=True).round("us").tz_convert(data.timezone or "UTC")
        )
        zoned = (log.decoded.column("marks") & Mark.ZONED.value).any()
        times = (dates if zoned else dates.tz_localize(None)).astype(str).to_numpy()
    return {log.header.roles["time"][0]: times}


def _stretches(log: Log, table: pd.DataFrame, logged: PlantLog) -> list[tuple[int, int, int]]:
    action, values, found = logged.spaces.action, table.to_numpy(), []
    full = ~np.isnan(values[:, logged.predicted]).any(1)
    given = [n for n in logged.seen if n < logged.readings and n not in logged.predicted]
    given += range(logged.readings, values.shape[1])
    ends = (np.flatnonzero(log.flag("end")) + 1).tolist()
    for first, end in zip([0, *ends], ends, strict=False):
        if not full[first:end].any():
            where = "after a gap in time, " * bool(first)
            raise InputError(f"{log.place(first)}: {where}no row has every reading to start from.")
        start = first + int(np.flatnonzero(full[first:end])[-1])
        if start == end - 1:
            continue
        for row, column in np.argwhere(np.isnan(values[start : end - 1, given]))[:1]:
            raise InputError(
                f"{log.place(start + row)}: {table.columns[given[column]]} is empty. A plan gives "
                "every action and load, and leaves only the readings to the model."
            )
        found.append((first, start, end))
    for column, part in enumerate(action.parts, logged.readings):
        if part.values and len(odd := _others(values[:, column], part.values)):
            place, name = log.place(int(odd[0])), table.columns[column]
            raise InputError(f"{place}: {name} is {values[odd[0], column]:g}, but it is {part}.")
    if not found:
        raise InputError(f"{log.place()}: its last row has every reading, so none is to predict.")
    return found


def _others(values: NDArray[Any], allowed: tuple[float, ...]) -> NDArray[Any]:
    return np.flatnonzero(~np.isclose(values[:, None], allowed).any(1) & ~np.isnan(values))
