"""The user's own controller, which `gate.baseline` names as `module:function`."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpipe.errors import InputError
from rlpipe.spaces.specs import Floats, Spaces
from rlpipe.validation.limits import action_names, reading_names


class Readings(np.ndarray[Any, Any]):
    """An observation that can also be indexed by the name of a reading or an actuator."""

    tags: Mapping[str, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.tags:
            raise KeyError(f"{key} is not among {list(self.tags)}")
        return self.tags[key] if isinstance(key, str) else np.asarray(self)[key]


@dataclass(frozen=True)
class OwnController:
    """A function from one observation to an action, or a class or a function that makes one."""

    name: str
    code: Any
    spaces: Spaces

    def start(self, position: Floats | None = None) -> Callable[[Floats], Floats]:
        """A controller for one episode: from a flat observation to a table's action columns.

        The actuator stands at `position`, or else at the middle of its range, and then at the
        controller's last action.
        """
        controller, spec = self._guarded(self._fresh), self.spaces.action
        middle = np.add(spec.low, spec.high, dtype=np.float32) / 2
        stands = position if position is not None else middle if spec.low else np.zeros(1)

        def act(observation: Floats) -> Floats:
            nonlocal stands
            seen = self._structured(observation, stands + spec.start)
            stands = self._columns(self._guarded(controller, seen))
            return stands

        return act

    def _fresh(self) -> Any:
        if inspect.isclass(self.code) or not inspect.signature(self.code).parameters:
            return self.code()
        controller = copy.deepcopy(self.code)  # An object's state must not outlast its episode.
        if hasattr(controller, "reset"):
            controller.reset()
        return controller

    def _guarded(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:
            raise InputError(
                f"gate.baseline: {self.name} raised {type(error).__name__}: {error}. It is called "
                "with one observation, and returns the action."
            ) from error

    def _structured(self, flat: Floats, position: Any) -> Any:
        """The observation as the environment gives it."""
        spec, values = self.spaces.observation, np.array(flat, np.float32)
        if not spec.nested:
            readings = values.reshape(spec.parts[0].shape).view(Readings)
            actuators = dict(zip(action_names(self.spaces), position, strict=True))
            readings.tags = actuators | dict(zip(reading_names(self.spaces), values, strict=True))
            return readings
        whole: dict[Any, Any] = {}
        for part in spec.parts:
            holder = whole
            for key in part.path[:-1]:
                holder = holder.setdefault(key, {})
            holder[part.path[-1]] = values[: part.size].reshape(part.shape)
            values = values[part.size :]
        return _with_tuples(whole)

    def _columns(self, answer: Any) -> Floats:
        spec = self.spaces.action
        try:
            named = isinstance(answer, dict)
            listed = [answer[name] for name in action_names(self.spaces)] if named else answer
            action = np.asarray(listed, np.float32).reshape(spec.columns)
        except (KeyError, TypeError, ValueError):
            action = np.full(1, np.nan, np.float32)
        if spec.kind == "discrete" and action[0] - spec.start in range(spec.size):
            return action - np.float32(spec.start)
        if spec.kind != "discrete" and np.isfinite(action).all():
            return np.asarray(np.clip(action, spec.low, spec.high), np.float32)
        raise InputError(
            f"gate.baseline: {self.name} returned {answer!r:.80}, and the actions are {spec}."
        )


def _with_tuples(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    inner = {key: _with_tuples(each) for key, each in value.items()}
    return tuple(inner.values()) if all(isinstance(key, int) for key in inner) else inner
