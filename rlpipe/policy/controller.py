"""A policy in service: named readings in, named actions out, and its own history. No torch."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rlpipe.control import Status
from rlpipe.errors import InputError
from rlpipe.policy.signature import Signature, image_inputs
from rlpipe.spaces.images import ImagePart, Pixels
from rlpipe.spaces.specs import Floats, ObservationPart, ObservationSpec, descend

_LARGEST = float(np.finfo(np.float32).max)


class Model(Protocol):
    """A checkpoint's policy or an ONNX file's. Any number of controllers may share one."""

    @property
    def signature(self) -> Signature: ...

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]: ...


class Answer(NamedTuple):
    action: dict[str, float]
    """By name. A discrete action is an int."""
    status: Literal["ok", "fallback"]
    reason: str | None
    """Why it fell back."""


class Controller:
    """Call `step` once in each period of the log, and `reset` after a pause."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.reset()

    def reset(self) -> None:
        """Forget the history, and where the actuator stands."""
        self._state: Floats = np.zeros((1, *self.model.signature.state_shape), np.float32)
        self._last: dict[str, float] = {}

    def swap(self, model: Model) -> None:
        """Go on with another policy, from the same position and as much history as fits it."""
        old, new = self.model.signature, model.signature
        state = np.zeros((1, *new.state_shape), np.float32)
        same_actions = (old.actions, old.choices) == (new.actions, new.choices)
        known = set(new.observation_names) <= {*old.observation_names} and old.images == new.images
        if old.history and same_actions and known:
            columns = [old.observation_names.index(name) for name in new.observation_names]
            columns += range(len(old.observation_names), old.state_shape[1])
            # A longer history begins at rest. The last step has no readings yet to repeat.
            steps = np.arange(old.history - len(state[0]), old.history)
            kept = (steps >= 0) | (old.history > 1)
            state[0, kept] = self._state[0][steps[kept].clip(0)][:, columns]
        self.model, self._state = model, state

    def step(self, readings: Any, mask: Any = None) -> Answer:
        """`readings` maps names to numbers, or is an observation as the environment gives it.

        An action's name among them says where the actuator stands. Other names are ignored.
        """
        signature = self.model.signature
        given = _by_name(readings, signature)
        values = {name: _number(given, name) for name in signature.observation_names}
        told = {name: _number(given, name) for name in signature.actions if name in given}
        lost = [name for name, value in (values | told).items() if math.isnan(value)]
        images = {
            name: _image(readings, part) for name, part in image_inputs(signature.images).items()
        }
        unseen = [
            i.label
            for i, seen in zip(signature.images, images.values(), strict=True)
            if seen is None
        ]
        stands = self._last | {name: value for name, value in told.items() if name not in lost}
        position = [stands.get(name, math.nan) for name in signature.actions]

        inputs: dict[str, Any] = (
            {"observation": np.array([[*values.values()]], np.float32)} if values else {}
        )
        for (name, seen), image in zip(images.items(), signature.images, strict=True):
            inputs[name] = np.zeros((1, *image.shape), np.uint8) if seen is None else seen
        if signature.discrete:
            _check_choice(signature, told)
            mask = given.get("action_mask") if mask is None else mask
        if mask is not None:
            inputs["action_mask"] = _mask(mask, signature)
        if signature.history:
            inputs |= {"position": np.array([position], np.float32), "state": self._state}
            if lost and values:
                inputs["observation"][0, 0] = math.nan  # also where only the position is lost
        outputs = self.model.run(inputs)

        action = outputs["action"].ravel().tolist()
        status = outputs["status"].item() if signature.history else Status.OK
        reason, lost = None, lost + unseen
        if lost or status == Status.HELD or not all(map(math.isfinite, action)):
            cause = "The policy's action is not finite"
            cause = f"No finite reading of {', '.join(lost)}" if lost else cause
            reason = f"{cause}, so the action is held."
            if not (signature.discrete and status == Status.HELD):  # Else the model has held it.
                action = _held(signature, action, position, inputs)
        elif status == Status.CLONE:
            reason = _far_outside(signature, inputs["observation"][0])
        if not signature.discrete:
            action = _limited(signature, action, position)
        self._state = outputs.get("next_state", self._state)
        if lost and images:  # The model cannot tell that an image was lost.
            self._state = np.zeros_like(self._state)
        self._last = dict(zip(signature.actions, action, strict=True))
        return Answer(dict(self._last), "fallback" if reason else "ok", reason)


def _by_name(readings: Any, signature: Signature) -> Mapping[str, Any]:
    names, spec = signature.observation_names, signature.observation
    if not isinstance(readings, Mapping):
        readings_alone = ObservationSpec(parts=spec.parts)
        return dict(zip(names, _one(readings_alone, readings), strict=True)) if names else {}
    found: dict[str, Any] = {}
    if "action" in readings and not signature.action_names:
        shape = ObservationPart(path=("action",), shape=(len(signature.actions),))
        whole = _one(ObservationSpec(parts=(shape,)), {"action": np.ravel(readings["action"])})
        found |= zip(signature.actions, whole, strict=True)
    if not all(name in readings for name in names):
        start = 0
        for part in spec.parts:
            path = part.path or ("observation",)
            if _holds(readings, path):
                one_part = ObservationSpec(parts=(part.model_copy(update={"path": path}),))
                found |= zip(names[start:], _one(one_part, readings), strict=False)
            start += part.size
    return {**readings, **found} if found else readings


def _image(readings: Any, image: ImagePart) -> Pixels | None:
    """By its name, or in its place in an observation. None where it is missing."""
    if isinstance(readings, Mapping) and (image.label in readings or not image.path):
        value = readings.get(image.label)
    else:
        value = descend(readings, image) if _holds(readings, image.path) else None
    if value is None:
        return None
    if (array := image.checked_bytes(value)).shape != image.shape:
        raise InputError(f"A controller takes one image at a time, not {array.shape}.")
    return array[None]


def _holds(value: Any, path: tuple[str | int, ...]) -> bool:
    with contextlib.suppress(KeyError, IndexError, TypeError):
        for key in path:
            value = value[key]
        return value is not None
    return False


def _one(spec: ObservationSpec, observation: Any) -> list[float]:
    with np.errstate(over="ignore"):
        flat = spec.flatten(observation)
    if flat.ndim != 1:
        raise InputError(f"A controller takes one observation at a time, not {flat.shape[:-1]}.")
    values: list[float] = flat.tolist()
    return values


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


def _check_choice(signature: Signature, told: dict[str, float]) -> None:
    first, last = signature.choices or (-math.inf, math.inf)
    for name, value in told.items():
        if not (math.isnan(value) or (value.is_integer() and first <= value <= last)):
            raise InputError(f"The reading {name!r} is {value:g}, which is none of the actions.")


def _mask(mask: Any, signature: Signature) -> Floats:
    if not signature.discrete:
        raise InputError("An `action_mask` needs discrete actions, and these are continuous.")
    try:
        flags = (np.asarray(mask, np.float32) > 0).astype(np.float32)
    except (TypeError, ValueError, OverflowError):
        flags = np.zeros((), np.float32)
    count = signature.choices[1] - signature.choices[0] + 1 if signature.choices else flags.size
    if flags.shape != (count,) or not flags.any():
        raise InputError(f"`action_mask` should be {count} flags, of which at least one is set.")
    return flags[None]


def _held(
    signature: Signature, action: list[float], position: list[float], inputs: dict[str, Floats]
) -> list[float]:
    """With no position to hold, the policy's action for the log's mean, or else mid-range."""
    if signature.discrete:
        if math.isnan(position[0]):
            return action
        first, mask = (signature.choices or (0,))[0], inputs.get("action_mask")
        forbidden = mask is not None and not mask[0, int(position[0]) - first :][:1].any()
        return action if forbidden else [int(position[0])]
    ranges = zip(position, action, signature.action_low, signature.action_high, strict=True)
    return [next(filter(math.isfinite, (p, a, (low + high) / 2))) for p, a, low, high in ranges]


def _limited(signature: Signature, action: list[float], position: list[float]) -> list[float]:
    """The model kept the limits in float32, whose rounding may just cross them."""
    limited = []
    for index, (value, stands) in enumerate(zip(action, position, strict=True)):
        most = signature.max_move and signature.max_move[index]
        near = value
        if most and not math.isnan(stands):
            near = min(max(value, stands - most), stands + most)
        limited.append(min(max(near, signature.action_low[index]), signature.action_high[index]))
    return limited


def _far_outside(signature: Signature, observation: Floats) -> str:
    low, high = np.array([signature.known_low, signature.known_high], np.float32)
    far = np.flatnonzero((observation < low) | (observation > high))
    readings = ", ".join(f"{signature.observation_names[n]} = {observation[n]:g}" for n in far)
    return f"Far outside the logged range: {readings}. The clone of the logging controller acts."
