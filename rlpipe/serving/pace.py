"""Which of a caller's requests are steps: a policy steps once a period, however it is asked."""

import math
import time
from enum import Enum, auto

_IN_A_ROW = 3
"""So many old requests mean that a clock was set back, and so many gaps that a caller is slow."""
_MISSED = 1.5
_SILENT_LEAST, _SILENT_UNTIMED = 60, 3600
_SPRINT_SECONDS = 0.25


class Turn(Enum):
    STEP = auto()
    AFTER_A_GAP = auto()
    EARLY = auto()
    """This period has had its step."""
    OUT_OF_ORDER = auto()
    TOO_SELDOM = auto()


def silence(period: float | None, forget_after: float | None) -> float:
    """The seconds after which a unit that has not been heard from starts afresh."""
    return forget_after or (max(_MISSED * period, _SILENT_LEAST) if period else _SILENT_UNTIMED)


class Pace:
    """One unit's."""

    def __init__(self) -> None:
        self.heard = time.monotonic()
        self.asked = self._stepped = self._due = math.nan
        self._behind = self._gaps = 0
        self._sprints: tuple[bool, ...] = (True,) * 4

    def turn(self, when: float | None, period: float | None, forget_after: float | None) -> Turn:
        """Of a request that comes now, with this time if it has one."""
        now = time.monotonic()
        pause, self.heard = now - self.heard, now
        self._sprints = (*self._sprints[1:], pause < min(_SPRINT_SECONDS, (period or 0) / 10))
        # Only a simulation keeps asking this quickly, and each of its requests is a period later.
        if not period or (when is None and self._sprints.count(False) <= 1):
            self.asked = self._stepped = now
            self._due = now + (period or 0)
            return Turn.AFTER_A_GAP if pause > silence(period, forget_after) else Turn.STEP
        return self._at(now if when is None else when, period, forget_after)

    def _at(self, when: float, period: float, forget_after: float | None) -> Turn:
        self._behind = self._behind + 1 if when < self._stepped - period / 2 else 0
        if 0 < self._behind < _IN_A_ROW:
            return Turn.OUT_OF_ORDER
        interval, self.asked = min(abs(when - self.asked), period), when
        longest = forget_after or _MISSED * period
        missed = self._behind or min(when - self._stepped, when - self._due + period) > longest
        if not missed and when + interval / 2 < self._due:  # A later one will be nearer to it.
            return Turn.EARLY
        # A little lateness is jitter, and does not move the next step.
        afresh = missed or math.isnan(self._due)
        self._due = period + (when if afresh else max(self._due, when - period / 4))
        self._stepped, self._behind, self._gaps = when, 0, self._gaps + 1 if missed else 0
        if self._gaps >= _IN_A_ROW:
            return Turn.TOO_SELDOM
        return Turn.AFTER_A_GAP if missed else Turn.STEP
