"""A policy in service: named readings in, named actions out, and its own history. No torch."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from time import time as wall_clock
from typing import Any, Literal, NamedTuple

import numpy as np

from rlpipe.control import Readings, Status
from rlpipe.errors import InputError
from rlpipe.policy.foresight import derived_values
from rlpipe.policy.network_controller import Graph, NetworkController
from rlpipe.policy.signature import Signature, image_inputs
from rlpipe.spaces.action import Action
from rlpipe.spaces.images import ImagePart, Pixels
from rlpipe.spaces.nesting import Path, taken_from
from rlpipe.spaces.specs import Floats, ObservationPart, ObservationSpec

_LARGEST = float(np.finfo(np.float32).max)


class Answer(NamedTuple):
    action: dict[str, float]
    """By name. A part that is always a whole number is an int."""
    status: Literal["ok", "fallback"]
    reason: str | None
    """Why it fell back."""


class LiveController:
    """One unit's. Call `step` once in each period of the log, and `reset` after a pause."""

    def __init__(self, graph: Graph, action: Action | None = None) -> None:
        self.network = NetworkController(graph, action)
        self.reset()

    def reset(self) -> None:
        """Forget the history, and where the actuator stands. It may have only just got there."""
        self._state = self.network.start(np.zeros((1, 0, 0)), held=0)
        self._asked = -math.inf

    def swap(self, graph: Graph, action: Action | None = None) -> None:
        """Go on with another policy, from the same position and as much history as fits it."""
        network = NetworkController(graph, action)
        self.network, self._state = network, network.taken_over(self._state, self.network)

    def step(
        self,
        readings: Any,
        mask: Any = None,
        demand: Status = Status.OK,
        *,
        ahead: Mapping[str, Any] | None = None,
        time: datetime | float | None = None,
    ) -> Answer:
        """`readings` maps names to numbers, or is an observation as the environment gives it.

        An action's name among them says where the actuator stands. Other names are ignored.
        `ahead` has the coming values of each column in `data.known_ahead`, from the next step on.
        `time` is for a policy that sees the clock. By default it is now.
        """
        signature, action = self.network.signature, self.network.action
        given = _by_name(readings, signature)
        values = {name: _number(given, name) for name in signature.readings}
        told = {name: _number(given, name) for name in action.labels if name in given}
        position = np.array([[told.get(name, math.nan) for name in action.labels]])
        self._check(position[0], needed=isinstance(readings, Mapping))
        lost = [name for name, value in (values | told).items() if math.isnan(value)]
        images = {}
        for name, part in image_inputs(signature.images).items():
            if (image := _image(readings, part)) is None:
                lost.append(part.label)
            images[name] = np.zeros((1, *part.shape), np.uint8) if image is None else image
        if signature.discrete and mask is None:
            mask = given.get("action_mask")
        derived, unknown = derived_values(signature.derived, ahead, self._when(time))
        observation = np.array([[*values.values(), *derived]], np.float32)
        fault = f"No finite reading of {', '.join(lost)}" if lost else unknown
        mask, demand = _mask(mask, signature), Status.HELD if fault else demand
        seen = Readings(observation, position - signature.space.start, mask, images)
        _, self._state, (status,) = self.network.step(self._state, seen, demand)
        parts = zip(action.labels, action.parts, self._last(), strict=True)
        applied = {name: int(value) if part.whole else value for name, part, value in parts}
        reason = _reason(signature, status, fault, observation[0])
        return Answer(applied, "fallback" if reason else "ok", reason)

    def for_env(self, action: Mapping[str, float]) -> Any:
        """An answer's action in the structure of the environment's own space."""
        space = self.network.signature.space
        return space.for_env(np.array([action[name] for name in space.labels]) - space.start)

    def _when(self, time: datetime | float | None) -> datetime | float | None:
        if time is not None or not self.network.signature.derived.clock:
            return time
        now, period = wall_clock(), self.network.action.period or 0
        if abs(now - self._asked) < period / 10:
            raise InputError(
                f"This policy sees the clock, and is stepped far more often than once in "
                f"{period:g} s. A simulation must give its `time`."
            )
        self._asked = now
        return now

    def _last(self) -> list[float]:
        return list(self.network.last_action(self._state)[0].tolist())

    def _check(self, position: Floats, needed: bool) -> None:
        signature, action = self.network.signature, self.network.signature.space
        # An environment's actuator starts where it did in training, and a plant's may be anywhere.
        needed &= bool(signature.moves or signature.known_low or self.network.action.remembers)
        parts = zip(action.parts, action.labels, position, self._last(), strict=True)
        for part, name, told, own in parts:
            if math.isnan(told) and math.isnan(own) and needed and part.name:
                raise InputError(
                    f"Say where the actuator stands, under {name!r}. This policy moves it from "
                    "there, and does not guess at a first step or after a gap."
                )
            if part.values and not (math.isnan(told) or part.has(np.array(told))):
                raise InputError(f"The reading {name!r} is {told:g}, which is none of the actions.")


def _by_name(readings: Any, signature: Signature) -> Mapping[str, Any]:
    names, parts = signature.readings, signature.observation.logged.parts
    if not isinstance(readings, Mapping):
        return dict(zip(names, _one(parts, readings), strict=True)) if names else {}
    found, start = dict(readings), 0
    if "action" in readings and not signature.action_names:
        whole = [ObservationPart(shape=(len(signature.actions),))]
        found |= zip(signature.actions, _one(whole, np.ravel(readings["action"])), strict=True)
    for part in () if all(name in readings for name in names) else parts:
        if (value := _at(readings, part.path or ("observation",))) is not None:
            found |= zip(
                names[start:], _one([ObservationPart(shape=part.shape)], value), strict=False
            )
        start += part.size
    return found


def _image(readings: Any, image: ImagePart) -> Pixels | None:
    """By its name, or in its place in an observation. None where it is missing."""
    by_name = isinstance(readings, Mapping) and (image.label in readings or not image.path)
    if (value := _at(readings, (image.label,) if by_name else image.path)) is None:
        return None
    if (array := image.checked_bytes(value)).shape != image.shape:
        raise InputError(f"A controller takes one image at a time, not {array.shape}.")
    return array[None]


def _at(whole: Any, path: Path) -> Any:
    with contextlib.suppress(InputError):
        return taken_from(whole, path)


def _one(parts: Sequence[ObservationPart], observation: Any) -> list[float]:
    with np.errstate(over="ignore"):
        flat = ObservationSpec(parts=parts).flatten(observation)
    if flat.ndim != 1:
        raise InputError(f"A controller takes one observation at a time, not {flat.shape[:-1]}.")
    return list(flat.tolist())


def _number(readings: Mapping[str, Any], name: str) -> float:
    """NaN for whatever is missing, or is not finite as a float32."""
    value = readings.get(name)
    if value is None:
        return math.nan
    if type(value) is not float:
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if not isinstance(value, int | float):
            raise InputError(f"The reading {name!r} should be a number, not {value!r:.60}.")
    return float(value) if -_LARGEST <= value <= _LARGEST else math.nan


def _mask(mask: Any, signature: Signature) -> Floats | None:
    if mask is None:
        return None
    if not signature.discrete:
        raise InputError("An `action_mask` needs discrete actions, and these are continuous.")
    try:
        flags = (np.asarray(mask, np.float32) > 0).astype(np.float32)
    except (TypeError, ValueError, OverflowError):
        flags = np.zeros((), np.float32)
    count = signature.space.size if signature.choices else flags.size
    if flags.shape != (count,) or not flags.any():
        raise InputError(f"`action_mask` should be {count} flags, of which at least one is set.")
    return flags[None]


def _reason(
    signature: Signature, status: int, fault: str | None, observation: Floats
) -> str | None:
    if status == Status.HELD:
        return f"{fault or 'The policy gives no action'}, so the action is held."
    if status == Status.OK:
        return None
    low, high = np.array([signature.known_low, signature.known_high], np.float32)
    far = np.flatnonzero((observation < low) | (observation > high))
    readings = ", ".join(f"{signature.observation_names[n]} = {observation[n]:g}" for n in far)
    return f"Far outside the logged range: {readings}. The clone of the logging controller acts."
