"""One controlled unit: its controller, which follows the champion, and its rows in the log."""

import math
import uuid
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rlpipe.config.control import ControlPipeline
from rlpipe.data.arrays import Array
from rlpipe.data.service_log import Tags
from rlpipe.formulas.columns import named
from rlpipe.formulas.expression import columns_read
from rlpipe.policy.controller import Answer, Controller
from rlpipe.policy.exported import ExportedPolicy
from rlpipe.serving.follower import Served
from rlpipe.serving.step_log import Cell, StepLog

MASK = "action_mask"
_LARGEST = 3e38  # Beyond it, float32 has only infinity.


def columns_named(settings: ControlPipeline) -> list[str]:
    """The columns that ingest reads besides observations and actions, as the file spells them."""
    if (data := settings.data) is None:
        return []
    return [*columns_read(data), *(data.columns.reward or [])]


def mask_names(model: ExportedPolicy) -> list[str]:
    """The readings that say which choices are allowed, where they come beside the observation."""
    sizes = [each.shape[1] for each in model.session.get_inputs() if each.name == MASK]
    return [f"{MASK}[{choice}]" for choice in range(sum(sizes))]


def tags_of(model: ExportedPolicy, further: Iterable[str]) -> Tags:
    readings, actions = model.signature.observation_names, model.signature.actions
    known = [(name,) for name in (*readings, *actions)]
    for name in (*mask_names(model), *further):
        if not named(name, known):
            known.append((name,))
    others = tuple(name for (name,) in known[len(readings) + len(actions) :])
    return Tags(tuple(readings), tuple(actions), others)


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
    applied: Mapping[str, Any]
    last_reward: float | None = None
    terminated: bool = False


class _Borrowed:
    """A model that a silent unit does not keep in memory once it has been replaced."""

    def __init__(self, model: ExportedPolicy) -> None:
        self.signature, self.masks = model.signature, mask_names(model)
        self.model = weakref.ref(model)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        model = self.model()
        assert model is not None
        return model.run(inputs)


class Unit:
    def __init__(self, name: str, log: StepLog) -> None:
        self.name, self._log = name, log
        self._controller: Controller | None = None
        self._model: _Borrowed | None = None
        self._new_episode()

    def reset(self) -> None:
        """The next step has no past, for the controller and in the log."""
        self.forget()
        self._new_episode()

    def forget(self) -> None:
        """The controller misses a step that the log has."""
        self._controller = None

    def decide(self, served: Served, readings: Mapping[str, Any]) -> Answer:
        if self._model is None or self._model.model() is not served.model:
            self._model = _Borrowed(served.model)
            if self._controller:
                self._controller.swap(self._model)
        self._controller = self._controller or Controller(self._model)
        mask = [readings.get(name) for name in self._model.masks]
        return self._controller.step(readings, mask if mask and None not in mask else None)

    def record(self, tags: Tags, step: Step) -> None:
        served, readings = step.served, step.readings
        values = [_cell(readings.get(name)) for name in tags.readings]
        values += [_cell(step.applied.get(name)) for name in tags.actions]
        self._log.add(
            tags,
            step.when,
            (
                *(self.name, self._episode, self._steps, step.mode),
                *((served.version, served.weights[:12]) if served else (None, None)),
                *(step.status, step.reason, step.last_reward, 1 if step.terminated else None),
                *values,
                *[step.proposed.get(name) for name in tags.actions],
                *[_cell(readings.get(name)) for name in (*tags.actions, *tags.others)],
            ),
        )
        self._steps += 1
        if None in values:  # Ingest drops this row, and must not join its neighbours.
            self._new_episode()

    def _new_episode(self) -> None:
        self._episode, self._steps = f"e{uuid.uuid4().hex[:15]}", 0


def _cell(value: Any) -> Cell:
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, int | float):
        return value if abs(value) < _LARGEST and not math.isnan(value) else None
    return value if isinstance(value, str) else None
