"""`POST /step`: a request is checked whole, and only then touches its unit's history."""

import base64
import math
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, FiniteFloat

from rlpipe.config.control import ControlPipeline
from rlpipe.data.service_log import CONTROL, SHADOW, Tags
from rlpipe.errors import InputError
from rlpipe.formulas.columns import plain
from rlpipe.serving.follower import Served
from rlpipe.serving.requests import wrong
from rlpipe.serving.step_log import StepLog
from rlpipe.serving.unit import MASK, Step, Unit, columns_named, tags_of
from rlpipe.spaces.images import ImagePart, Pixels, decoded

MOST_READINGS = 10_000
_SILENT_PERIODS, _SILENT_LEAST, _SILENT_UNTIMED = 1.5, 60, 3600
_LATEST = 4e9  # The year 2096.


class StepRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    unit: Annotated[str, Field(min_length=1, max_length=100)] = "default"
    readings: Any
    applied: dict[str, FiniteFloat] | None = None
    reset: bool = False
    time: AwareDatetime | None = None
    last_reward: FiniteFloat | None = None
    terminated: bool = False


@dataclass
class _Known:
    unit: Unit
    heard: float = 0
    applied: dict[str, float] = field(default_factory=dict)
    """What the caller's own controller did at the last step."""


class Units:
    def __init__(self, settings: ControlPipeline, log: StepLog) -> None:
        self._settings, self._log = settings.service, log
        self._further = columns_named(settings)
        self._known: OrderedDict[str, _Known] = OrderedDict()  # The longest silent comes first.
        self._served: Served | None = None
        self._tags = Tags((), ())

    def __len__(self) -> int:
        return len(self._known)

    def step(self, served: Served, request: StepRequest) -> dict[str, Any]:
        if served is not self._served:
            self._served, self._tags = served, tags_of(served.model, self._further)
        tags, applied = self._tags, request.applied
        images, given = _images(request.readings, served.model.signature.images)
        readings = _readings(given, tags)
        if applied is not None:
            _check_applied(applied, served)
        when = request.time.timestamp() if request.time else time.time()
        if not 0 <= when < _LATEST:
            raise wrong("time", "should lie between 1970 and 2096.")

        self._make_room(request.unit, served)
        known = None if request.reset else self._known.get(request.unit)
        known = known or _Known(Unit(request.unit, self._log))
        readings = known.applied | readings
        try:
            answer = known.unit.decide(served, readings | images)
        except InputError as error:
            raise wrong("readings", str(error)) from None
        step = Step(
            when=when,
            readings=readings,
            mode=SHADOW if applied else CONTROL,
            served=served,
            status=answer.status,
            reason=answer.reason,
            proposed=answer.action,
            applied=applied or answer.action,
            last_reward=request.last_reward,
            terminated=request.terminated,
        )
        known.unit.record(tags, step)
        known.heard, known.applied = time.monotonic(), applied or {}
        self._known.pop(request.unit, None)
        if not request.terminated:
            self._known[request.unit] = known
        return {
            "action": answer.action,
            "status": answer.status,
            "reason": answer.reason,
            "version": served.version,
        }

    def _make_room(self, name: str, served: Served) -> None:
        now, period = time.monotonic(), served.period
        silence = self._settings.forget_after or (
            max(_SILENT_PERIODS * period, _SILENT_LEAST) if period else _SILENT_UNTIMED
        )
        while self._known and now - next(iter(self._known.values())).heard > silence:
            self._known.popitem(last=False)
        if name not in self._known and len(self._known) >= self._settings.max_units:
            why = (
                f"{len(self._known):,} units are in service, the most that service.max_units "
                f"allows. One is forgotten after {silence:g} s of silence."
            )
            raise wrong("unit", why, 429)


def _check_applied(applied: dict[str, float], served: Served) -> None:
    signature = served.model.signature
    if set(applied) != set(signature.actions):
        raise wrong("applied", f"should have a value for each of {list(signature.actions)}.")
    first, last = signature.choices or (-math.inf, math.inf)
    for name, value in applied.items():
        if signature.discrete and not (value.is_integer() and first <= value <= last):
            raise wrong(f"applied.{name}", "is none of the choices.")


def _images(given: Any, parts: Sequence[ImagePart]) -> tuple[dict[str, Any], Any]:
    """Each by its name, as nested lists or a JPEG or PNG file in base64. And the other readings."""
    if not parts:
        return {}, given
    if not isinstance(given, dict):
        raise wrong("readings", f"should be an object, with the image under {parts[0].label!r}.")
    images, rest = {}, dict(given)
    for part in parts:
        if part.label not in rest:
            raise wrong(f"readings.{part.label}", "is missing. Send null for a lost image.")
        try:
            images[part.label] = _pixels(rest.pop(part.label), part)
        except (InputError, ValueError) as error:
            raise wrong(f"readings.{part.label}", str(error)) from None
    return images, rest


def _pixels(value: Any, part: ImagePart) -> Pixels | None:
    if isinstance(value, str):
        value = np.atleast_3d(decoded(base64.b64decode(value, validate=True), "It"))
        if value.shape == part.upright:
            value = (np.moveaxis(value, 2, 0) if part.channels_first else value).reshape(part.shape)
    return None if value is None else part.checked_bytes(value)


def _readings(given: Any, tags: Tags) -> dict[str, Any]:
    """By name. A list in a map is numbered, as in `goal[0]`, and a list alone is taken in order."""
    if isinstance(given, list):
        if len(given) != len(tags.readings):
            raise wrong("readings", f"should have {len(tags.readings)} values, not {len(given)}.")
        readings = dict(zip(tags.readings, given, strict=True))
    elif isinstance(given, dict):
        readings = {}
        for name, value in given.items():
            _spread(name, value, readings, tags)
    else:
        raise wrong("readings", "should be an object with a value for each reading.")
    masks = (name for name in tags.others if name.startswith(MASK))
    for name in (*tags.readings, *tags.actions, *masks):
        if not isinstance(value := readings.get(name), int | float | None):
            raise wrong(f"readings.{name}", "should be a number, or null where it is unknown.")
        if type(value) is int and abs(value) >= 2**127:
            raise wrong(f"readings.{name}", "is too large.")
    missing = [name for name in tags.readings if name not in readings]
    if missing and (unknown := next(_unknown(readings, tags), None)):
        raise wrong(f"readings.{unknown}", f"is not known, and {missing[0]} is missing.")
    if absent := [name for name in tags.others if name not in readings]:
        spelt = {plain(name): value for name, value in readings.items()}
        readings |= {name: spelt.get(plain(name)) for name in absent}
    return readings


def _spread(name: str, value: Any, into: dict[str, Any], tags: Tags) -> None:
    if not isinstance(value, list | dict) or name in tags.readings or name in tags.actions:
        into[name] = value
    elif isinstance(value, dict):
        for key, inner in value.items():
            _spread(f"{name}.{key}", inner, into, tags)
    else:
        for place, inner in enumerate(_entries(value)):
            _spread(f"{name}[{place}]", inner, into, tags)
    if len(into) > MOST_READINGS or len(name) > 1000:
        raise wrong("readings", f"has over {MOST_READINGS:,} values, or too long a name.", 413)


def _entries(values: list[Any]) -> Iterator[Any]:
    for value in values:
        yield from _entries(value) if isinstance(value, list) else [value]


def _unknown(readings: dict[str, Any], tags: Tags) -> Iterator[str]:
    known = {*tags.readings, *tags.actions}
    further = set(map(plain, tags.others))
    return (name for name in readings if name not in known and plain(name) not in further)
