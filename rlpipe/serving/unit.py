"""One controlled unit: its controller, its guards, and its rows in the log."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rlpipe.control import Status
from rlpipe.data.service_log import CONTROL, Tags
from rlpipe.policy.controller import Answer, LiveController
from rlpipe.serving.guards.sensors import is_number
from rlpipe.serving.guards.watch import Watch
from rlpipe.serving.served import Served
from rlpipe.serving.step_log import Cell, StepLog


@dataclass
class Step:
    """A row of the log."""

    when: float
    readings: Mapping[str, Any]
    mode: str
    served: Served | None
    status: str
    reason: str | None
    proposed: Mapping[str, float]
    applied: Mapping[str, Any] | None
    """None where only the actuator's position at the next step can tell."""
    last_reward: float | None = None
    terminated: bool = False


class Unit:
    """`host` and `connect` both step a policy through this, once a period."""

    def __init__(self, name: str, log: StepLog) -> None:
        self.name, self._log, self._watch = name, log, Watch(name)
        self._controller: LiveController | None = None
        self._unfit: Iterable[str] = ()
        self._steps, self._overruled = 0, True
        self._new_episode()

    def reset(self) -> None:
        """The next step has no past, for the controller and in the log."""
        self.forget()
        self._watch.gap()
        self._new_episode()

    def forget(self) -> None:
        """The controller misses a step that the log has."""
        self._controller = None

    def unfit(self, served: Served, readings: Mapping[str, Any]) -> str | None:
        """Between steps, why the policy could not act now."""
        if hand_back := served.guards.hand_backs.of(self.name):
            return hand_back.reason
        return self._watch.unfit(served.guards, readings)[1]

    def decide(
        self, served: Served, readings: Mapping[str, Any], fault: str | None = None
    ) -> Answer:
        """With a `fault` of the caller's, as with one that the guards find, the action is held."""
        controller = self._controller = self._controller or LiveController(
            served.graph, served.action
        )
        if controller.network.graph is not served.graph:
            controller.swap(served.graph, served.action)
        self._unfit, unfit = self._watch.before_step(served.guards, readings)
        fault, hand_back = unfit or fault, served.guards.hand_backs.of(self.name)
        self._overruled = bool(fault or hand_back)
        demand = Status.HELD if fault else Status.CLONE if hand_back else Status.OK
        mask = [readings.get(name) for name in served.masks]
        believed = {**readings} | dict.fromkeys(self._unfit)
        answer = controller.step(believed, mask if mask and None not in mask else None, demand)
        if hand_back:
            return answer._replace(reason=hand_back.reason)
        return answer._replace(reason=f"{fault}, so the action is held.") if fault else answer

    def record(self, tags: Tags, step: Step) -> None:
        """After every step, once it is known what was applied."""
        served, readings = step.served, {**step.readings} | dict.fromkeys(self._unfit)
        values = [_cell(readings.get(name)) for name in tags.readings]
        applied = {name: _cell((step.applied or {}).get(name)) for name in tags.actions}
        self._log.add(
            tags,
            step.when,
            (
                *(self.name, self._episode, self._steps, step.mode),
                *((served.version, served.weights[:12]) if served else (None, None)),
                *(step.status, step.reason, step.last_reward, 1 if step.terminated else None),
                *values,
                *applied.values(),
                *[step.proposed.get(name) for name in tags.actions],
                *[_cell(readings.get(name)) for name in (*tags.actions, *tags.others)],
            ),
        )
        in_control = step.mode == CONTROL and not self._overruled
        self._watch.after_step(readings | applied, in_control, step.last_reward)
        self._steps, self._unfit, self._overruled = self._steps + 1, (), True
        # Ingest drops such a row, and must not join its neighbours.
        if None in values or (step.applied is not None and None in applied.values()):
            self._new_episode()

    def _new_episode(self) -> None:
        self._episode, self._steps = f"e{uuid.uuid4().hex[:15]}", 0


def _cell(value: Any) -> Cell:
    if is_number(value):
        return int(value) if isinstance(value, bool) else value
    return value if isinstance(value, str) else None
