"""The guards of one policy, and what they remember of each unit."""

from array import array
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from rlpipe.config.control import ControlPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.data.service_log import Tags
from rlpipe.formulas.lost import Row
from rlpipe.serving.baseline import Baseline
from rlpipe.serving.guards.hand_backs import HandBacks
from rlpipe.serving.guards.oscillation import CYCLES, Oscillation, least_swing
from rlpipe.serving.guards.rewards import BLOCK, RunningRecord
from rlpipe.serving.guards.screen import Screen
from rlpipe.serving.guards.sensors import Sensor, is_number
from rlpipe.spaces.action import Action

_LONGEST = 100_000
"""An episode that goes on for longer is cut, to bound its memory."""


class Guards:
    """`dataset` is the log that the policy learned from."""

    def __init__(
        self,
        settings: ControlPipeline,
        action: Action,
        tags: Tags,
        dataset: Dataset | None,
        period: float | None,
        baseline: Baseline,
        hand_backs: HandBacks,
    ) -> None:
        self.tags, self.hand_backs, enabled = tags, hand_backs, settings.service.guards
        self.alarm: Callable[[str | None, str], None] = hand_backs.add
        """Told the unit, or None for all, and the cause."""
        self.screen = screen = Screen(settings, tags, dataset)
        # A robot that walks cycles by design, and one that has learned leaves its log far behind.
        of_a_plant = bool(period or not settings.env)
        self.sensed = {
            name: screen.behaviours[name]
            for name in tags.readings
            if of_a_plant and enabled.sensors and name in screen.behaviours
        }
        self.least_swings: dict[str, float] = {}
        self.causes = [*screen.exogenous]
        """A switch cycles by design, and the amounts rightly follow it."""
        logged = (
            dataset.table[:, dataset.layout.action] if dataset else np.zeros((0, action.columns))
        )
        for name, part, values in zip(tags.actions, action.parts, logged.T, strict=True):
            if part.values or part.min_hold > 1:
                self.causes.append(name)
            elif of_a_plant and enabled.oscillation and part.high > part.low:
                # Hunting between two neighbouring steps is how a stepped amount holds a level.
                least = least_swing(values, part.high - part.low)
                self.least_swings[name] = max(least, 1.5 * (part.step or 0))
        self.record = RunningRecord(baseline, settings, tags)


class Watch:
    """One unit's. What it knows of the sensors outlives a change of champion."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._guards: Guards | None = None
        self._sensors: defaultdict[str, Sensor] = defaultdict(Sensor)
        self._rows: deque[Row] = deque()
        self._oscillation: Oscillation | None = None
        self._block = array("d")

    def unfit(self, guards: Guards, readings: Row) -> tuple[dict[str, str], str | None]:
        """Each reading that is not believed, with its fault, and why the policy may not act.

        It only looks, and so may be asked between steps.
        """
        faults = guards.screen.codes(readings)
        faults |= {name: fault for name in guards.sensed if (fault := self._sensors[name].fault)}
        seen = (*guards.tags.readings, *guards.tags.actions)
        if reasons := [f"{name} {faults[name]}" for name in seen if name in faults]:
            return faults, "; ".join(reasons)
        return faults, guards.screen.not_kept([*self._rows, {**readings} | dict.fromkeys(faults)])

    def before_step(self, guards: Guards, readings: Row) -> tuple[dict[str, str], str | None]:
        """`unfit`, for readings that are a period after the last."""
        if guards is not self._guards:
            self._guards, self._rows = guards, deque(self._rows, guards.screen.reach)
            self._oscillation, self._block = None, array("d")
        for name, usual in guards.sensed.items():
            value = readings.get(name)
            if is_number(value) and not guards.screen.code(name, value):
                self._sensors[name].read(value, usual)
            else:
                self._sensors[name].miss()
        return self.unfit(guards, readings)

    def after_step(
        self, row: Row, in_control: bool, last_reward: float | None, probing: bool = False
    ) -> None:
        """`row` has the readings that are believed, and the actions that were applied."""
        self._rows.append(row)
        if (guards := self._guards) is None:
            return
        self._block.extend(cells := guards.record.cells(row, in_control, last_reward))
        if len(self._block) >= len(cells) * (_LONGEST if guards.record.by_episode else BLOCK):
            self._hand_in()
        if (in_control or probing) and guards.least_swings:
            self._note_swings(guards, row)

    def gap(self) -> None:
        """The next step does not follow on the last."""
        self._hand_in()
        self._rows.clear()
        for sensor in self._sensors.values():
            sensor.pause()

    def _hand_in(self) -> None:
        guards, block, self._block = self._guards, self._block, array("d")
        if not (guards and block) or guards.hand_backs.of(None):
            return
        if cause := guards.record.add(block):
            guards.alarm(None, cause)

    def _note_swings(self, guards: Guards, row: Row) -> None:
        names, least = [*guards.least_swings], [*guards.least_swings.values()]
        self._oscillation = self._oscillation or Oscillation(least, len(guards.causes))
        signals: list[Any] = [row.get(name) for name in (*names, *guards.causes)]
        if all(map(is_number, signals)) and (found := self._oscillation.add(signals)):
            place, cycle = found
            self._oscillation = None
            guards.alarm(
                self._unit,
                f"the loop oscillates. {names[place]} has swung between {cycle.low:.4g} and "
                f"{cycle.high:.4g} for {CYCLES} cycles of {cycle.period:.0f} steps.",
            )
