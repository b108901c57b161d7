"""One controlled unit: its controller, its guards, and its rows in the log."""

import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rlpipe.control import Status
from rlpipe.data.service_log import CONTROL, PROBE, Tags
from rlpipe.policy.controller import Answer, LiveController
from rlpipe.serving.experiments.probe import Probe, Values
from rlpipe.serving.experiments.trial import Trial
from rlpipe.serving.guards.sensors import is_number
from rlpipe.serving.guards.watch import Watch
from rlpipe.serving.served import Served, Watched
from rlpipe.serving.step_log import StepLog
from rlpipe.spaces.action import Action
from rlpipe.text import Cell


@dataclass
class Step:
    """A row of the log."""

    when: float
    readings: Mapping[str, Any]
    mode: str
    served: Watched | None
    status: str
    reason: str | None
    proposed: Mapping[str, float]
    applied: Mapping[str, Any] | None
    """None where only the actuator's position at the next step can tell."""
    last_reward: float | None = None
    terminated: bool = False
    experiment: Probe | Trial | None = None
    """The one that it is part of."""


@dataclass(frozen=True)
class Order:
    action: Values | None
    """None where the plant's own controller is to act."""
    mode: str
    """`policy`, `baseline` or `probe`."""


class Unit:
    """`host` and `connect` both step a policy through this, once a period."""

    def __init__(self, name: str, log: StepLog) -> None:
        self.name, self._log, self._watch = name, log, Watch(name)
        self._controller: LiveController | None = None
        self._unfit: Iterable[str] = ()
        self._steps, self._overruled = 0, True
        self._position: dict[str, float] = {}
        self._held: dict[str, int] = {}
        """For how many steps each action has stood there."""
        self._ordered = False
        """Whether the last action was the service's."""
        self._new_episode()

    def reset(self) -> None:
        """The next step has no past, for the controller and in the log."""
        self.forget()
        self._watch.gap()
        self._position, self._held = {}, {}
        self._new_episode()

    def forget(self) -> None:
        """The controller misses a step that the log has."""
        self._controller = None

    def unfit(self, served: Watched, readings: Mapping[str, Any]) -> str | None:
        """Between steps, why the policy could not act now."""
        if hand_back := served.guards.hand_backs.of(self.name):
            return hand_back.reason
        return self._watch.unfit(served.guards, readings)[1]

    def decide(
        self,
        served: Watched,
        readings: Mapping[str, Any],
        fault: str | None = None,
        ahead: Mapping[str, Sequence[Any]] | None = None,
        when: float | None = None,
    ) -> Answer:
        """With a `fault` of the caller's, as with one that the guards find, the action is held."""
        self._unfit, unfit = self._watch.before_step(served.guards, readings)
        fault, hand_back = unfit or fault, served.guards.hand_backs.of(self.name)
        self._overruled = bool(fault or hand_back)
        believed = {**readings} | dict.fromkeys(self._unfit)
        if isinstance(served, Served):
            demand = Status.HELD if fault else Status.CLONE if hand_back else Status.OK
            mask = [readings.get(name) for name in served.masks]
            known = mask if mask and None not in mask else None
            coming, controller = _believed(served, ahead or {}), self._controller_of(served)
            answer = controller.step(believed, known, demand, ahead=coming, time=when)
        else:
            self.forget()
            answer = _held(served.tags, believed)
        if hand_back:
            return Answer(answer.action, "fallback", hand_back.reason)
        if fault:
            return Answer(answer.action, "fallback", f"{fault}, so the action is held.")
        return answer

    def _controller_of(self, served: Served) -> LiveController:
        self._controller = self._controller or LiveController(served.graph, served.action)
        if self._controller.network.graph is not served.graph:
            self._controller.swap(served.graph, served.action)
        return self._controller

    def order(self, step: Step, own: Values | None) -> Order:
        """Who acts, after `decide`. `own` is what the plant's own controller would do, if known."""
        assert step.served is not None
        served, experiment = step.served, step.experiment
        order = Order(None, "baseline")
        if trial := experiment if isinstance(experiment, Trial) else None:
            trial.keep_limits(self.name, {**step.readings} | dict.fromkeys(self._unfit))
        if step.status == "ok" and isinstance(served, Served):
            if served.version:
                order = Order(step.proposed, "baseline" if trial else "policy")
            elif trial and trial.active and trial.has_candidate(self.name):
                order = Order(step.proposed, "policy")
        if step.status == "ok" and (experiment or own):
            self._note_position(served.tags, step.readings, step.proposed)
            if isinstance(experiment, Probe):
                order = self._probed(experiment, step.readings, order, own)
            if own and order.action is None and self._ordered:
                order = Order(self._eased(served.action, own), order.mode)
        self._ordered = order.action is not None
        return order

    def _probed(self, probe: Probe, readings: Values, order: Order, own: Values | None) -> Order:
        """Without `own`, a step moves the actuator, and its controller goes on from there."""
        base = order.action or own or self._position
        limit = partial(self._limited, probe.watched.action)
        stepped, backed_off = probe.stepped(self.name, readings, base, self._position, limit)
        return Order(stepped or order.action, order.mode if backed_off and not stepped else "probe")

    def _eased(self, action: Action, own: Values) -> Values | None:
        """`max_move` and `min_hold` hold until the plant's own controller is reached."""
        eased, free = self._limited(action, own), action.apply(_row(own, action))
        return None if np.allclose(_row(eased, action), free) else eased

    def _limited(self, action: Action, wanted: Values) -> Values:
        rows = (_row(each, action) for each in (wanted, self._position, self._held))
        parts = zip(action.labels, action.parts, action.apply(*rows).tolist(), strict=True)
        return {name: int(value) if part.whole else value for name, part, value in parts}

    def _note_position(self, tags: Tags, readings: Mapping[str, Any], otherwise: Values) -> None:
        for name in tags.actions:
            position = told if is_number(told := readings.get(name)) else otherwise[name]
            stands = math.isclose(position, self._position.get(name, math.nan), rel_tol=1e-6)
            self._position[name], self._held[name] = position, self._held[name] + 1 if stands else 1

    def record(self, tags: Tags, step: Step) -> None:
        """After every step, once it is known what was applied."""
        served, experiment = step.served, step.experiment
        readings = {**step.readings} | dict.fromkeys(self._unfit)
        if experiment:
            tags, marks = experiment.marks(self.name, tags)
            readings |= marks
        values = [_cell(readings.get(name)) for name in tags.readings]
        applied = {name: _cell((step.applied or {}).get(name)) for name in tags.actions}
        policy = (served.version, served.weights[:12]) if isinstance(served, Served) else None
        self._log.add(
            tags,
            step.when,
            (
                *(self.name, self._episode, self._steps, step.mode),
                *(policy or (None, None)),
                *(step.status, step.reason, step.last_reward, 1 if step.terminated else None),
                *values,
                *applied.values(),
                *[step.proposed.get(name) if policy else None for name in tags.actions],
                *[_cell(readings.get(name)) for name in (*tags.actions, *tags.others)],
            ),
        )
        if isinstance(experiment, Trial) and step.applied != {}:
            experiment.observe(self.name, readings, applied, step.last_reward)
        in_control = step.mode == CONTROL and not self._overruled
        self._watch.after_step(readings | applied, in_control, step.last_reward, step.mode == PROBE)
        self._steps, self._unfit, self._overruled = self._steps + 1, (), True
        # Ingest drops such a row, and must not join its neighbours.
        if None in values or (step.applied is not None and None in applied.values()):
            self._new_episode()

    def _new_episode(self) -> None:
        self._episode, self._steps = f"e{uuid.uuid4().hex[:15]}", 0


def _believed(served: Served, ahead: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    """The coming values that the policy needs, with None for each code for a lost reading."""
    code = served.guards.screen.code
    return {
        each.column: [
            None if code(each.column, value) else value
            for value in ahead.get(each.column, ())[: each.steps]
        ]
        for each in served.signature.derived.ahead
    }


def _held(tags: Tags, readings: Mapping[str, Any]) -> Answer:
    """In place of a policy's answer, where there is none."""
    position = {name: readings[name] for name in tags.actions if is_number(readings.get(name))}
    if lost := [n for n in (*tags.readings, *tags.actions) if not is_number(readings.get(n))]:
        return Answer(position, "fallback", f"No finite reading of {', '.join(lost)}.")
    return Answer(position, "ok", None)


def _row(values: Values, action: Action) -> Any:
    return np.array([values[name] for name in action.labels], float)


def _cell(value: Any) -> Cell:
    if is_number(value):
        return int(value) if isinstance(value, bool) else value
    return value if isinstance(value, str) else None
