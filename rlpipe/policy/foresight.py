"""The derived observations of one step in service, from its coming values and its time."""

from collections.abc import Mapping
from datetime import datetime
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from rlpipe.errors import InputError
from rlpipe.spaces.derived import Clock, Coming, Derived, Values

LATEST = 4e9  # The year 2096.
_LARGEST = float(np.finfo(np.float32).max)


def derived_values(derived: Derived, ahead: Any, time: Any) -> tuple[list[float], str | None]:
    """NaN for those whose coming values are lacking, and what is lacking."""
    if derived.ahead and not isinstance(ahead, Mapping | None):
        columns = [each.column for each in derived.ahead]
        raise InputError(f"`ahead` should map each of {columns} to a list of its coming values.")
    values, faults = [], []
    for each in derived.ahead:
        coming = _numbers(each.column, (ahead or {}).get(each.column))[: each.steps]
        if fault := _fault(each, coming):
            faults.append(fault)
            values += [np.nan] * len(each.names)
        else:  # The present value counts in no span.
            series = np.append(0.0, coming.astype(np.float32))
            values += each.means(series, np.array([0]), np.array([each.steps]))[0].tolist()
    if derived.clock:
        values += derived.clock.values(np.array([_seconds(time, derived.clock)]))[0].tolist()
    return values, "; ".join(faults) or None


def _numbers(column: str, given: Any) -> Values:
    if given is None:
        return np.zeros(0)
    if (cells := np.asarray(given, object)).ndim != 1 or not all(
        isinstance(cell, Real | np.bool_ | None) for cell in cells
    ):
        raise InputError(f"`ahead` should have a list of numbers for {column}, not {given!r:.60}.")
    known = [cell if cell is not None and abs(cell) <= _LARGEST else np.nan for cell in cells]
    return np.array(known, float)


def _fault(wanted: Coming, coming: Values) -> str | None:
    if len(coming) < wanted.steps:
        return f"`ahead` has {len(coming)} of the {wanted.steps} coming values of {wanted.column}"
    if (lost := np.isnan(coming)).any():
        return f"`ahead` has no finite value of {wanted.column} for step {lost.argmax() + 1}"
    return None


def _seconds(time: Any, clock: Clock) -> float:
    """A time that states no zone is in the log's."""
    if isinstance(time, datetime):
        time = (time if time.tzinfo else time.replace(tzinfo=ZoneInfo(clock.zone))).timestamp()
    if isinstance(time, bool) or not isinstance(time, Real) or not 0 <= float(time) < LATEST:
        raise InputError(f"`time` should be a datetime or seconds since 1970, not {time!r:.60}.")
    return float(time)
