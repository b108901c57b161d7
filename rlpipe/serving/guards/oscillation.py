"""Noticing that an action swings in a large, regular and lasting cycle of the loop's own making."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlpipe.data.arrays import Array

CYCLES = 5
LONGEST_PERIOD = 250
"""In steps."""
_LEAST_SHARE, _LEAST_DEVIATIONS = 0.1, 2
"""A swing counts from this share of the action's range, or from so many logged deviations."""
_ABOVE_LOGGED = 1.5
_SIZES = (1, 3)
"""Swings are followed at two sizes, so that a ripple does not hide a larger cycle under it."""
_JITTER, _DECAY = 0.2, 0.8
_CYCLING, _DRIVING = 0.6, 0.3
"""The share of its variance that lies at the period, for the action and for a cause of it."""
_MOST_LOGGED = 100_000


class Cycle(NamedTuple):
    period: float
    low: float
    high: float


class Swings:
    """An action's latest turning points. A turn counts once it has come back by `size`."""

    __slots__ = ("_extreme", "_sign", "_size", "_turns")

    def __init__(self, size: float) -> None:
        self._size, self._sign, self._extreme = size, 1, -np.inf
        self._turns: deque[tuple[int, float]] = deque(maxlen=2 * CYCLES + 1)

    def add(self, step: int, value: float) -> Cycle | None:
        """The cycle that this value completes."""
        ahead = self._sign * (value - self._extreme)
        if ahead > 0:
            self._extreme = value
        if ahead > -self._size:
            return None
        self._turns.append((step, self._extreme))
        self._sign, self._extreme = -self._sign, value
        return self._cycle() if len(self._turns) > 2 * CYCLES else None

    def _cycle(self) -> Cycle | None:
        steps, values = np.array(self._turns).T
        periods, swings = steps[2:] - steps[:-2], abs(np.diff(values))
        period = float(periods.mean())
        regular = abs(periods - period).max() <= _JITTER * period + 0.5
        lasting = swings[-2:].min() >= _DECAY * np.median(swings)
        if not (regular and lasting and period <= LONGEST_PERIOD):
            return None
        return Cycle(period, *sorted(values[-2:].tolist()))


def least_swing(logged: Array, width: float) -> float:
    """For an action with this log and range. What the logging controller did is no alarm."""
    deviation = float(logged.std()) if len(logged) else 0
    least = min(_LEAST_SHARE * width, _LEAST_DEVIATIONS * deviation or width)
    swings = Swings(least)
    cycles = (swings.add(*each) for each in enumerate(logged[-_MOST_LOGGED:].tolist()))
    sizes = [each.high - each.low for each in cycles if each]
    # A short spell of it in the log was a fault as well.
    return max(least, _ABOVE_LOGGED * float(np.median(sizes)) if len(sizes) > 10 * CYCLES else 0)


class Oscillation:
    """For one unit. Its causes are signals that may rightly make an action cycle."""

    def __init__(self, least_swings: Sequence[float], causes: int) -> None:
        self._swings = [[Swings(size * least) for size in _SIZES] for least in least_swings]
        self._signals = np.zeros((CYCLES * LONGEST_PERIOD, len(least_swings) + causes), np.float32)
        self._steps = 0

    def add(self, signals: Sequence[float]) -> tuple[int, Cycle] | None:
        """From the actions and then the causes: the action that oscillates, by place, and how."""
        self._signals[self._steps % len(self._signals)] = signals
        self._steps += 1
        for place, sizes in enumerate(self._swings):
            for cycle in filter(None, [each.add(self._steps, signals[place]) for each in sizes]):
                shares = self._shares_at(cycle.period)
                if shares[place] >= _CYCLING and (shares[len(self._swings) :] < _DRIVING).all():
                    return place, cycle
        return None

    def _shares_at(self, period: float) -> Array:
        """Of each signal's variance in the last cycles, the share that has this period."""
        steps = np.arange(self._steps - int(CYCLES * period), self._steps)
        signals = self._signals[steps % len(self._signals)].astype(float)
        signals -= signals.mean(0)
        at_period = abs(np.exp(2j * np.pi * steps / period) @ signals) ** 2 * 2 / len(steps)
        return np.asarray(at_period / np.maximum((signals**2).sum(0), 1e-300))
