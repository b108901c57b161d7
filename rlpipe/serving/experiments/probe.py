"""Carrying out a probe: test steps on top of whichever controller is in charge."""

import bisect
import math
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel

from rlpipe.data.service_log import TEST_STEP, Tags
from rlpipe.serving.experiments.running import Ending, Plan, Progress, Running
from rlpipe.serving.served import Watched

Values = Mapping[str, float]

_MARGIN = 0.25
"""It backs off within this share of the way from a reading's median to its limit."""
_SHRINK, _REGROW, _SMALLEST = 0.7, 1.1, 0.25
_NEGLIGIBLE = 0.1
"""Of a test step's size."""


class Tested(BaseModel):
    """The test steps on one action."""

    size: float
    low: float
    high: float
    """No test step takes the action beyond these."""
    starts: list[int]
    levels: list[float]
    """What is added to the controller's output from each start on."""

    def level(self, step: int) -> float:
        place = bisect.bisect_right(self.starts, step)
        return self.levels[place - 1] if place else 0.0


class Usual(BaseModel):
    """A reading in the log: its median, and all but its rarest hundredth on either side."""

    low: float
    median: float
    high: float

    @property
    def band(self) -> tuple[float, float]:
        """Where it has to stay, even with no limits."""
        room = (self.high - self.low) / 2 or math.inf
        return self.low - room, self.high + room

    def inside(self, low: float, high: float) -> tuple[float, float]:
        """Where it is not yet near these limits."""
        nearer = [(1 - _MARGIN) * edge + _MARGIN * self.median for edge in (low, high)]
        return max(low, nearer[0]), min(high, nearer[1])


class ProbePlan(Plan):
    actions: dict[str, Tested]
    readings: dict[str, Usual]
    excursions: dict[str, float] = {}
    """How far the steps are expected to move each reading."""
    cost: float | None = None
    usual_reward: float = 0.0
    """Both over its whole length."""

    def moves(self) -> list[tuple[int, str, float, float]]:
        """In order: the step, the action, its move, and the offset from then on."""
        return sorted(
            (start, name, round(level - before, 9), level)
            for name, each in self.actions.items()
            for start, level, before in zip(
                each.starts, each.levels, [0, *each.levels], strict=False
            )
        )


class Offset(BaseModel):
    """What was added to one action, and how much of it the controller has made its own.

    A PID that tracks its actuator goes on from wherever it is put, so a step is added once. A
    schedule takes no notice, so the step is added for as long as it lasts. A regression of the
    controller's moves on what was added tells which of the two it is.
    """

    base: float = math.nan
    added: float = 0.0
    """Both at the last step."""
    total: float = 0.0
    followed: float = 0.0
    squares: float = 0.0
    in_force: float = 0.0
    average: float = 0.0
    """Of that, lately."""

    @property
    def tracking(self) -> float:
        share = self.followed / self.squares if self.squares else 1
        return 1 if share > 0.75 else 0 if share < 0.05 else share

    def kept(self, base: float, position: float) -> float:
        """How much of the earlier steps this output of the controller still holds."""
        if self.added:
            taken = self.added * min(max((position - self.base) / self.added, 0), 1)
            self.total, self.added = self.total + taken, 0.0
            self.followed += taken * (base - self.base)
            self.squares += taken**2
        return self.total * self.tracking


class ProbeProgress(Progress):
    offsets: dict[str, Offset] = {}
    averages: dict[str, float] = {}
    scale: float = 1.0
    """Of the planned sizes. Each back-off lowers it, and it grows again while none is needed."""
    resumes: int = 0
    """The step at which a back-off ends."""
    done: int = 0
    back_offs: int = 0


def said_of(plan: ProbePlan, units: list[ProbeProgress]) -> str:
    done, back_offs = sum(each.done for each in units), sum(each.back_offs for each in units)
    where = f" on {len(units):,} units" if len(units) > 1 else ""
    return (
        f"{done:,} of {plan.steps * max(len(units), 1):,} steps were carried out{where}, and it "
        f"backed off {'once' if back_offs == 1 else f'{back_offs:,} times'}."
    )


class Probe(Running[ProbePlan, ProbeProgress]):
    progress_type = ProbeProgress

    def served_for(self, unit: str, champion: Watched | None) -> Watched:
        return champion or self.watched

    def marks(self, unit: str, tags: Tags) -> tuple[Tags, Mapping[str, Any]]:
        offsets = self._units[unit].offsets
        marks = {TEST_STEP + n: offsets[n].in_force if n in offsets else 0 for n in tags.actions}
        return tags.in_probe, marks

    def stepped(
        self,
        unit: str,
        readings: Values,
        base: Values,
        position: Values,
        limit: Callable[[Values], Values],
    ) -> tuple[Values | None, bool]:
        """`base` with the test steps, unless they add nothing now, and whether it is backed off."""
        own, wanted = self._units[unit], dict(base)
        backed_off = self._backs_off(own, readings)
        own.done += not backed_off
        for name, tested in self.plan.actions.items():
            offset = own.offsets.setdefault(name, Offset())
            offset.in_force = offset.kept(base[name], position[name])
            if backed_off:  # A PID has offset older steps, so taking those away would be a new one.
                level = offset.average * offset.tracking
            else:
                level = own.scale * tested.level(own.step)
                offset.average += (offset.in_force - offset.average) / self.plan.horizon
            if abs(lacking := level - offset.in_force) > _NEGLIGIBLE * tested.size:
                reach = 2 * tested.size
                low = min(base[name], max(tested.low, base[name] - reach))
                high = max(base[name], min(tested.high, base[name] + reach))
                wanted[name] = min(max(base[name] + lacking, low), high)
        if wanted == base:
            return None, backed_off
        limited = limit(wanted)
        for name, offset in own.offsets.items():
            offset.base, offset.added = base[name], limited[name] - base[name]
            offset.in_force += offset.added
        return limited, backed_off

    def _backs_off(self, own: ProbeProgress, readings: Values) -> bool:
        """It needs no model, not even a sign: what was added is taken away."""
        horizon, near = self.plan.horizon, False
        for name, usual in self.plan.readings.items():
            value, (low, high) = readings.get(name, usual.median), usual.band
            near |= not low <= value <= high
            if name in self._edges:
                before = own.averages.get(name, value)
                own.averages[name] = average = before + (value - before) / (1 + horizon / 8)
                ahead = value + 3 * (value - average)  # nearly half of the response from now
                low, high = usual.inside(*self._edges[name])
                near |= min(value, ahead) < low or max(value, ahead) > high
        if near and own.step >= own.resumes:
            own.back_offs, own.scale = own.back_offs + 1, max(_SHRINK * own.scale, _SMALLEST)
        if near:
            own.resumes = own.step + 1 + horizon // 2
        elif own.step >= own.resumes:
            own.scale = min(own.scale * _REGROW ** (1 / horizon), 1)
        return own.step < own.resumes

    def _advanced(self, own: ProbeProgress, steps: int) -> None:
        if steps > 1:  # What became of the last move cannot be seen any more.
            own.averages = {}
            for offset in own.offsets.values():
                offset.total, offset.added = offset.total + offset.added, 0.0

    def _outcome(self, ending: Ending | None) -> Ending | None:
        if ending is None:
            return None
        done = said_of(self.plan, self._files.units(ProbeProgress))
        return f"{self.record} has ended. {ending[0]} {done}", None
