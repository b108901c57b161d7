"""Telling a broken sensor from a live one, by how its reading behaves in the log."""

import math
from dataclasses import dataclass
from typing import Self, TypeGuard

import numpy as np

from rlpipe.data.arrays import Array

_GLITCHES = 5
"""So many of a log's largest changes and longest standstills may be faults themselves."""
_MARGIN = 4
"""A change or a standstill must be this many times the log's largest to be a fault."""
_LEAST_JUMP = 0.15
"""Of the logged range."""
_LEAST_STILL = 6
_STEADY = 0.9
"""A reading that stands still in this share of its steps, as a setpoint does, cannot freeze."""
_NEAR, _FAR = 0.25, 3
"""Beyond the logged range, in its own widths."""


def is_number(value: object) -> TypeGuard[float]:
    """And finite as a float32."""
    return isinstance(value, int | float) and abs(value) < 3e38


@dataclass(frozen=True)
class Behaviour:
    """What one reading does in the log."""

    low: float
    high: float
    fastest: float = math.inf
    """Its largest change in a step. A load or a setpoint has no such bound."""
    longest_still: float = math.inf
    rests: tuple[float, ...] = ()
    """Where it may stay for ever, as a fan's speed does at zero."""

    @classmethod
    def of(cls, now: Array, after: Array, exogenous: bool, steady: bool) -> Self:
        """From each step's value and the next."""
        low, high, still = float(now.min()), float(now.max()), now == after
        edges = np.flatnonzero(np.diff(still, prepend=False, append=False))
        lengths, values = edges[1::2] - edges[::2], now[edges[::2]]
        ends = np.isin(values, (low, 0, high))
        longest = _largest(lengths[~ends])
        rests = np.unique(values[ends & (lengths > 2 * longest + _LEAST_STILL)])
        moving = still[~np.isin(now, rests)]
        steady = steady or moving.sum() >= _STEADY * len(moving)
        fastest = 0 if exogenous else _largest(abs(after - now))
        return cls(
            low, high, fastest or math.inf, math.inf if steady else longest, (*rests.tolist(),)
        )

    def near(self, value: float) -> bool:
        return self._beyond(value) <= _NEAR * (self.high - self.low)

    def far(self, value: float) -> bool:
        """A reading that hardly moved in the log is measured by its size."""
        width = max(self.high - self.low, abs(self.high) / 2, abs(self.low) / 2) or 1
        return self._beyond(value) > _FAR * width

    def _beyond(self, value: float) -> float:
        return max(self.low - value, value - self.high)


def _largest(values: Array) -> float:
    rank = len(values) - 1 - _GLITCHES
    return float(np.partition(values, rank)[rank]) if rank >= 0 else 0.0


class Sensor:
    """One reading of one unit."""

    __slots__ = ("_age", "_good", "_jumped", "_last", "_still", "_trend", "fault")

    def __init__(self) -> None:
        self.fault: str | None = None
        self._good = self._last = math.nan
        self._age = self._still = 0
        self._trend, self._jumped = 0.0, False

    def miss(self) -> None:
        self._age += 1

    def pause(self) -> None:
        """After a gap a sound sensor may read anything, but a broken one is not thereby mended."""
        if not self._jumped:
            self._good = math.nan

    def read(self, value: float, usual: Behaviour) -> str | None:
        """What is wrong with this step's value."""
        self._still = self._still + 1 if value == self._last else 0
        self._last, self._age = value, self._age + 1
        frozen = self._still > _MARGIN * usual.longest_still + _LEAST_STILL
        if frozen and value not in usual.rests:
            self.fault = f"is frozen at {value:g}"
        elif not self._reachable(value, usual):
            before = "" if math.isnan(self._good) else f", coming from {self._good:g}"
            self.fault, self._jumped = f"cannot be {value:g}{before}", True
        else:
            self._trend = 0 if math.isnan(self._good) else (value - self._good) / self._age
            self.fault, self._jumped, self._good, self._age = None, False, value, 0
        return self.fault

    def _reachable(self, value: float, usual: Behaviour) -> bool:
        change = value - self._good
        if math.isnan(change):
            return not usual.far(value)
        if usual.fastest == math.inf:
            return abs(change) <= usual.high - usual.low or not usual.far(value)
        jump = max(_MARGIN * usual.fastest, _LEAST_JUMP * (usual.high - usual.low))
        if not self._jumped:  # A plant that runs away gathers speed, as no broken sensor does.
            return min(abs(change), abs(change - self._trend)) <= jump * self._age
        # A new level is believed once the plant could have got there, if the sensor is alive.
        alive = not self._still or usual.longest_still == math.inf
        arrived = alive and usual.near(value) and abs(change) <= usual.fastest * self._age
        return arrived or abs(change) <= jump
