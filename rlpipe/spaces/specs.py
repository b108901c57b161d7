"""What a policy sees and does, as plain data that a dataset and a checkpoint can both store."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from rlpipe.errors import InputError
from rlpipe.spaces.action import Action
from rlpipe.spaces.derived import Derived
from rlpipe.spaces.images import KEY_COLUMNS, ImagePart
from rlpipe.spaces.nesting import nested, taken_from

Floats = NDArray[np.float32]


class ObservationPart(BaseModel, frozen=True):
    """One array of an observation. `path` leads to it through dict keys and tuple positions."""

    path: tuple[str | int, ...] = ()
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        return ".".join(map(str, self.path)) or "observation"


class ObservationSpec(BaseModel, frozen=True):
    """The one order in which an observation's parts become a vector, with any pixels last."""

    parts: tuple[ObservationPart, ...]
    names: tuple[str, ...] | None = None
    """A name for each entry of the vector, where the log had them."""
    images: tuple[ImagePart, ...] = ()
    derived: Derived = Field(default=Derived(), exclude_if=lambda derived: not derived)
    """The last entries, which no plant logs or sends."""

    @classmethod
    def vector(cls, size: int, names: tuple[str, ...] | None = None) -> "ObservationSpec":
        return cls(parts=(ObservationPart(shape=(size,)),), names=names)

    @cached_property
    def size(self) -> int:
        """How many readings there are. Pixels are not among them."""
        return sum(part.size for part in self.parts)

    def with_derived(self, derived: Derived) -> "ObservationSpec":
        names = (*reading_names(self), *derived.names)
        parts = (ObservationPart(shape=(len(names),)),)
        return ObservationSpec(parts=parts, names=names, derived=derived)

    @property
    def derived_entries(self) -> range:
        return range(self.size - len(self.derived.names), self.size)

    @property
    def logged(self) -> "ObservationSpec":
        """Without the derived entries."""
        size = self.derived_entries.start
        return self.vector(size, self.names and self.names[:size]) if self.derived else self

    @cached_property
    def pixels(self) -> int:
        return sum(image.size for image in self.images)

    @property
    def flat_size(self) -> int:
        return self.size + self.pixels

    @property
    def columns(self) -> int:
        """How many numbers one observation takes in a table."""
        return self.size + KEY_COLUMNS * bool(self.images)

    @cached_property
    def nested(self) -> bool:
        return any(part.path for part in self.parts) or any(image.path for image in self.images)

    def brought_to(self, longest: int | None) -> "ObservationSpec":
        images = tuple(ImagePart(path=i.path, shape=i.shape, longest=longest) for i in self.images)
        return ObservationSpec(parts=self.parts, names=self.names, images=images)

    def flatten(self, observation: Any) -> Floats:
        """One observation or a batch, as float32 with `flat_size` as its last dimension."""
        flat = self.images and getattr(observation, "shape", ())[-1:] == (self.flat_size,)
        if flat or (self.nested and not isinstance(observation, Mapping | tuple)):
            return _flatten_part(observation, ObservationPart(shape=(self.flat_size,)))
        arrays = [_flatten_part(taken_from(observation, part.path), part) for part in self.parts]
        arrays += [image.flatten(taken_from(observation, image.path)) for image in self.images]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-1)

    def unflatten(self, flat: Floats) -> Any:
        """One observation or a batch, in the environment's dicts and tuples."""
        sizes = [part.size for part in self.parts] + [image.size for image in self.images]
        pieces = iter(np.split(flat, np.cumsum(sizes)[:-1], axis=-1))
        leaves: list[Any] = [next(pieces).reshape(flat.shape[:-1] + p.shape) for p in self.parts]
        return self.nest(leaves + [image.as_given(next(pieces)) for image in self.images])

    def nest(self, leaves: list[Any]) -> Any:
        """The dicts and tuples of an observation, with a leaf in the place of each part."""
        return nested([p.path for p in self.parts] + [image.path for image in self.images], leaves)

    def __str__(self) -> str:
        if not (self.nested or self.images):
            return f"{self.size} values"
        return ", ".join([*(f"{p.label} ({p.size})" for p in self.parts), *map(str, self.images)])


def _flatten_part(value: Any, part: ObservationPart) -> Floats:
    try:
        array = np.asarray(value, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{part.label} is not an array of numbers: {error}") from None
    leading = array.ndim - len(part.shape)
    if leading >= 0 and array.shape[leading:] == part.shape:
        return array.reshape(*array.shape[:leading], part.size)
    if array.shape[-1:] == (part.size,):
        return array
    raise InputError(f"{part.label} has shape {array.shape}, where {part.shape} is expected.")


def mask_entries(observation: ObservationSpec, action: Action) -> slice | None:
    """Where the flat observation holds the allowed choices, if it has an `action_mask` part."""
    start = 0
    for part in observation.parts:
        if part.path == ("action_mask",) and action.kind == "discrete":
            return slice(start, start + part.size) if part.size == action.size else None
        start += part.size
    return None


class Spaces(BaseModel, frozen=True):
    observation: ObservationSpec
    action: Action

    @property
    def mask_entries(self) -> slice | None:
        return mask_entries(self.observation, self.action)

    def allowed(self, observation: Floats, mask: Any = None) -> Floats:
        """1 for each choice that `mask` allows, or else the flat observation, or else for all."""
        shape = (*observation.shape[:-1], self.action.size)
        if mask is None:
            entries = self.mask_entries
            mask = observation[..., entries] if entries else np.ones(shape)
        if self.action.kind != "discrete" or np.shape(mask) not in (shape, shape[-1:]):
            raise InputError(
                f"An action mask of shape {np.shape(mask)} does not fit actions that are "
                f"{self.action}, and observations of shape {observation.shape}."
            )
        return np.broadcast_to(np.asarray(mask) > 0, shape).astype(np.float32)

    def mismatch(self, other: "Spaces", mine: str, theirs: str) -> str | None:
        """Why a policy for these spaces cannot serve `other`, or None if it can."""
        ours, its = self.observation, other.observation
        layouts = [{(part.path, part.size) for part in spec.parts} for spec in (ours, its)]
        unlike = ours.nested and its.nested and layouts[0] != layouts[1]
        cameras = [[(i.path, i.shape) for i in spec.images] for spec in (ours, its)]
        if ours.names and its.names and ours.derived != its.derived:  # An environment has none.
            seen = [f"{ours.derived} in {mine}", f"{its.derived} in {theirs}"]
            return f"data.known_ahead and data.clock add {', but '.join(seen)}"
        if ours.size != its.size or unlike or cameras[0] != cameras[1]:
            return f"observations are {ours} in {mine}, but {its} in {theirs}"
        if ours.names and its.names and ours.names != its.names:
            return (
                f"observations are {list(ours.names)} in {mine}, but {list(its.names)} in {theirs}"
            )
        one, two = self.action, other.action
        if "mixed" in (one.kind, two.kind) and one.columns == two.columns:
            for name, part, counterpart in zip(one.labels, one.parts, two.parts, strict=True):
                if part.values != counterpart.values:
                    return f"{name} is {part} in {mine}, but {counterpart} in {theirs}"
        if str(one) != str(two):
            return f"actions are {one} in {mine}, but {two} in {theirs}"
        return None

    def bounds_mismatch(self, other: "Spaces", mine: str, theirs: str) -> str | None:
        ours, its = self.action, other.action
        if np.allclose(ours.low + ours.high, its.low + its.high, rtol=1e-5):
            return None
        return (
            f"actions run from {list(ours.low)} to {list(ours.high)} in {mine}, "
            f"but from {list(its.low)} to {list(its.high)} in {theirs}"
        )


def entry_labels(spec: ObservationSpec) -> tuple[str, ...]:
    def entries(part: ObservationPart) -> list[str]:
        return [f"{part.label}[{n}]" for n in range(part.size)] if part.size > 1 else [part.label]

    return tuple(label for part in spec.parts for label in entries(part))


def reading_names(spec: ObservationSpec) -> tuple[str, ...]:
    """The log's names, or else ones such as `observation[0]`."""
    return spec.names or tuple(
        part.label if part.shape == () else f"{part.label}[{index}]"
        for part in spec.parts
        for index in range(part.size)
    )
