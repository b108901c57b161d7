"""Observations that are worked out and not logged: a column's coming values, and the clock.

Ingest and the service both compute them here, so a policy meets in service what it learned from.
"""

from datetime import datetime
from functools import cached_property
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

Values = NDArray[np.float64]
DAY = 86400
_SPANS = 6
_QUARTER_HOUR = 900
"""Every zone changes its offset on one."""


class Coming(BaseModel, frozen=True):
    """A column's means over consecutive spans of the coming steps."""

    column: str
    ends: tuple[int, ...]
    """The last step of each span. Step 1 is a period from now."""
    names: tuple[str, ...]

    @classmethod
    def of(cls, column: str, steps: int, period: float | None) -> "Coming":
        """The spans grow, since the timing of what is far off matters less."""
        ends = sorted({max(1, round(steps * (n / _SPANS) ** 2)) for n in range(1, _SPANS + 1)})
        names = (
            f"ahead.{column} " + "-".join(_later(n, period) for n in sorted({before + 1, end}))
            for before, end in zip([0, *ends], ends, strict=False)
        )
        return cls(column=column, ends=ends, names=names)

    @property
    def steps(self) -> int:
        return self.ends[-1]

    def means(self, series: Values, now: NDArray[np.int_], last: NDArray[np.int_]) -> Values:
        """A row for each place `now` in the series. Its value at `last` is held from there on."""
        edges, last = np.array([0, *self.ends]), last[:, None]
        places = now[:, None] + edges
        sums = series.cumsum()[np.minimum(places, last)] + series[last] * (places - last).clip(0)
        return np.asarray(np.diff(sums) / np.diff(edges))


def _later(steps: int, period: float | None) -> str:
    if period is None:
        return str(steps)
    # Three digits, so that the jitter of a log's stamps does not rename a column.
    seconds = round(steps * float(f"{period:.3g}"), 3)
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= size and seconds % (size / 4) == 0:
            return f"{seconds / size:g}{unit}"
    return f"{seconds:g}s"


class Clock(BaseModel, frozen=True):
    """The time of day as a point on a circle, and whether it is Saturday or Sunday."""

    zone: str = "UTC"
    names: tuple[str, ...] = ("clock.sin", "clock.cos", "clock.weekend")

    def local(self, times: Values) -> Values:
        """Seconds since 1970, as the clock on the wall counts them."""
        zone, (quarters, which) = ZoneInfo(self.zone), np.unique_inverse(times // _QUARTER_HOUR)
        offsets = (datetime.fromtimestamp(n * _QUARTER_HOUR, zone).utcoffset() for n in quarters)
        seconds = np.array([each.total_seconds() if each else 0 for each in offsets])
        return np.asarray(times + seconds[which])

    def values(self, times: Values) -> Values:
        days, seconds = np.divmod(self.local(times), DAY)
        angle = 2 * np.pi * seconds / DAY
        return np.column_stack([np.sin(angle), np.cos(angle), is_weekend(days)])


def is_weekend(days: Values) -> NDArray[np.bool_]:
    """Days count from 1 January 1970, a Thursday."""
    return (days + 3) % 7 >= 5


class Derived(BaseModel, frozen=True):
    """They are an observation's last entries, in this order."""

    ahead: tuple[Coming, ...] = ()
    clock: Clock | None = None

    @cached_property
    def names(self) -> tuple[str, ...]:
        coming = (name for each in self.ahead for name in each.names)
        return (*coming, *(self.clock.names if self.clock else ()))

    def __bool__(self) -> bool:
        return bool(self.names)

    def __str__(self) -> str:
        seen = [f"{each.steps} coming steps of {each.column}" for each in self.ahead]
        seen += [f"the clock of {self.clock.zone}"] if self.clock else []
        return " and ".join(seen) or "nothing"
