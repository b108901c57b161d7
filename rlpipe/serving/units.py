"""`POST /step`: a request is checked whole, and only then touches its unit's history."""

import base64
import copy
import logging
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import AwareDatetime, BaseModel, Field, FiniteFloat

from rlpipe.config.control import ControlPipeline
from rlpipe.data.service_log import CONTROL, HANDED_BACK, PROBE, SHADOW, Tags
from rlpipe.errors import InputError
from rlpipe.formulas.columns import plain
from rlpipe.policy.foresight import LATEST
from rlpipe.serving.experiments.probe import Probe
from rlpipe.serving.experiments.trial import Trial
from rlpipe.serving.pace import Pace, Turn, silence
from rlpipe.serving.requests import wrong
from rlpipe.serving.served import MASK, Served, Watched
from rlpipe.serving.step_log import StepLog
from rlpipe.serving.unit import Step, Unit
from rlpipe.spaces.images import ImagePart, Pixels, decoded

logger = logging.getLogger(__name__)

MOST_READINGS = 10_000
_SILENCES_KEPT = 100
"""While there is room, a silent unit is kept so much longer, to notice a caller that is slow."""
Readings = dict[str, Any]
Whole = Annotated[int, Field(gt=-(10**15), lt=10**15)]
_YOUR_TURN = "Your own controller is to act at this step."


class StepRequest(BaseModel, extra="forbid", strict=True):
    unit: Annotated[str, Field(min_length=1, max_length=100)] = "default"
    readings: Any
    applied: dict[str, FiniteFloat | bool] | None = None
    own: dict[str, Whole | FiniteFloat | bool] | None = None
    """It may be the answer, in which a whole number stays one."""
    ahead: dict[str, list[float | bool | None]] | None = None
    reset: bool = False
    time: AwareDatetime | None = None
    last_reward: FiniteFloat | None = None
    terminated: bool = False


@dataclass
class _Known:
    unit: Unit
    pace: Pace = field(default_factory=Pace)
    applied: dict[str, float] = field(default_factory=dict)
    """What was applied at the last step, where that was not the policy's answer."""
    answer: dict[str, Any] | None = None
    """To the last step. Its action is None where that was the caller's `own`."""
    version: int | None = None
    """The champion's, at that step."""


class Units:
    def __init__(self, settings: ControlPipeline, log: StepLog) -> None:
        self._settings, self._log = settings.service, log
        self._known: OrderedDict[str, _Known] = OrderedDict()  # The longest silent comes first.
        self._warned = False

    def __len__(self) -> int:
        return len(self._known)

    def step(
        self, served: Watched, request: StepRequest, experiment: Probe | Trial | None = None
    ) -> dict[str, Any]:
        """`served` is the champion, if there is one."""
        images, given = _images(request.readings, served.signature.images)
        readings = _readings(given, served)
        if request.applied is not None and request.own is not None:
            raise wrong("own", "cannot go with `applied`, which makes the service a shadow.")
        for name, action in (("applied", request.applied), ("own", request.own)):
            if action is not None:
                _check_action(name, action, served)
        when = request.time.timestamp() if request.time else None
        if not 0 <= (when or 0) < LATEST:
            raise wrong("time", "should lie between 1970 and 2096.")

        self._make_room(request.unit, served)
        before = known = self._known.get(request.unit)
        if known is None or (request.reset and when != known.pace.asked):
            known = _Known(Unit(request.unit, self._log))
        pace = copy.copy(known.pace)  # A request that is refused has not had its turn.
        turn = pace.turn(when, served.period, self._settings.forget_after)
        answer = None if request.terminated else _standing(known, turn, served, readings, when)
        if answer and when is None and not self._warned:
            self._warned = True
            logger.warning(
                "Unit %r asks more often than once in %g s, and gets the same action until that "
                "has passed. A simulation must send its `time`.",
                *(request.unit, served.period),
            )
        answer = answer or self._take(known, turn, served, request, readings | images, experiment)
        if before and before is not known:
            before.unit.reset()
        known.pace = pace
        self._known.pop(request.unit, None)
        if request.terminated:
            known.unit.reset()
        else:
            self._known[request.unit] = known
        if answer["action"] is None or (request.own and answer["status"] != "ok"):
            return answer | {"action": request.own or known.applied}
        return answer

    def _take(
        self,
        known: _Known,
        turn: Turn,
        served: Watched,
        request: StepRequest,
        readings: Readings,
        experiment: Probe | Trial | None,
    ) -> dict[str, Any]:
        applied, own, fault = request.applied, request.own, None
        when = request.time.timestamp() if request.time else time.time()
        known.version = _version(served)
        if experiment and not applied and experiment.join(request.unit, when):
            served = experiment.served_for(request.unit, served if known.version else None)
        else:
            experiment = None
        if after_a_gap := turn in (Turn.AFTER_A_GAP, Turn.TOO_SELDOM):
            known.unit.reset()
        if after_a_gap or known.answer is None:
            known.applied = applied or own or {}  # The actuator is taken to stand there.
        if turn == Turn.TOO_SELDOM:
            fault = f"Steps come more seldom than the policy's period of {served.period:g} s"
        readings = known.applied | readings
        try:
            answer = known.unit.decide(served, readings, fault, request.ahead, when)
        except InputError as error:
            raise wrong("readings", str(error)) from None
        step = Step(
            when=when,
            readings=readings,
            mode=SHADOW,
            served=served,
            status=answer.status,
            reason=answer.reason,
            proposed=answer.action,
            applied=applied or own,
            last_reward=request.last_reward,
            terminated=request.terminated,
            experiment=experiment,
        )
        known.answer = answer._asdict() | {"mode": "baseline", "version": _version(served)}
        if not applied:
            known.answer |= _ordered(known.unit, step, own)
        known.unit.record(served.tags, step)
        known.applied = {} if step.applied is answer.action else {**(step.applied or {})}
        return known.answer

    def _make_room(self, name: str, served: Watched) -> None:
        def full() -> bool:
            return name not in self._known and len(self._known) >= self._settings.max_units

        now, seconds = time.monotonic(), silence(served.period, self._settings.forget_after)
        while self._known:
            silent = now - next(iter(self._known.values())).pace.heard
            if silent <= seconds * (1 if full() else _SILENCES_KEPT):
                break
            self._known.popitem(last=False)
        if full():
            why = (
                f"{len(self._known):,} units are in service, the most that service.max_units "
                f"allows. One makes room after {seconds:g} s of silence."
            )
            raise wrong("unit", why, 429)


def _version(served: Watched) -> int | None:
    return served.version if isinstance(served, Served) else None


def _ordered(unit: Unit, step: Step, own: dict[str, float] | None) -> dict[str, Any]:
    """The answer's fields that say who acts. They go into the step too."""
    assert step.served is not None
    order = unit.order(step, own)
    if order.action:
        step.mode, step.applied = PROBE if order.mode == "probe" else CONTROL, order.action
        return {"action": order.action, "mode": order.mode}
    trial = isinstance(step.experiment, Trial) and step.experiment
    own_turn = not isinstance(step.served, Served) or (
        trial and not step.served.version and not trial.has_candidate(unit.name)
    )
    if not own_turn and (own or step.served.guards.hand_backs.of(unit.name)):
        step.mode = HANDED_BACK
    elif not own_turn:  # The stopgap is taken to be applied, until the next step shows otherwise.
        step.mode, step.applied = CONTROL, step.proposed
    if own:
        return {"action": None, "mode": order.mode}
    if step.status != "ok":
        return {}
    return {"mode": order.mode, "status": "fallback", "reason": _YOUR_TURN}


def _standing(
    known: _Known, turn: Turn, served: Watched, readings: Readings, when: float | None
) -> dict[str, Any] | None:
    """For a request that is no step, the last step's action."""
    if known.answer is None or turn not in (Turn.EARLY, Turn.OUT_OF_ORDER):
        return None
    if when is None and known.version != _version(served):
        return None  # Whoever asks by hand would wait a period to see the new champion.
    reason = known.unit.unfit(served, readings) if known.answer["status"] == "ok" else None
    if turn == Turn.OUT_OF_ORDER:
        reason = "This step is older than the last one, whose action stands."
    fallback = {"status": "fallback", "reason": reason, "mode": "baseline"}
    return known.answer | (fallback if reason else {})


def _check_action(key: str, given: dict[str, float], served: Watched) -> None:
    action = served.signature.space
    if set(given) != set(action.labels):
        raise wrong(key, f"should have a value for each of {list(action.labels)}.")
    for name, part in zip(action.labels, action.parts, strict=True):
        if part.values and not part.has(np.array(given[name])):
            raise wrong(f"{key}.{name}", "is none of the choices.")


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


def _readings(given: Any, served: Watched) -> Readings:
    """By name. A list in a map is numbered, as in `goal[0]`, and a list alone is taken in order."""
    tags, code = served.tags, served.guards.screen.code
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
        if not (isinstance(value := readings.get(name), int | float | None) or code(name, value)):
            raise wrong(f"readings.{name}", "should be a number, or null where it is unknown.")
        if type(value) is int and abs(value) >= 2**127:
            raise wrong(f"readings.{name}", "is too large.")
    if missing := [name for name in tags.readings if name not in readings]:
        known, further = {*tags.names}, set(map(plain, tags.others))
        if unknown := [n for n in readings if n not in known and plain(n) not in further]:
            raise wrong(f"readings.{unknown[0]}", f"is not known, and {missing[0]} is missing.")
    if absent := [name for name in tags.others if name not in readings]:
        spelt = {plain(name): value for name, value in readings.items()}
        readings |= {name: spelt[plain(name)] for name in absent if plain(name) in spelt}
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
