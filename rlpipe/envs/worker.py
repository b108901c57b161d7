"""One instance of an environment, in this process or in one of its own."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from rlpipe.config.env import EnvSettings
from rlpipe.envs.make import make_env
from rlpipe.errors import DivergenceError, EnvError, InputError, RlpipeError
from rlpipe.processes import Child
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import Floats, ObservationSpec

_OLD_API = "For an environment of the old `gym`, use shimmy's `GymV21CompatibilityV0`"
_START_SECONDS = 600
_CLOSE_SECONDS = 5


class ContractError(EnvError):
    """The environment gave something that Gymnasium's interface rules out."""


class Step(NamedTuple):
    """What a step or a reset gave."""

    observation: Floats
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, float] | None = None
    mask: Floats | None = None
    """The choices that are allowed next, where `info` has an `action_mask`."""
    position: Any = None
    """Where `info` says that the actuator stands, in the environment's structure.

    That is `actuator_position` after a reset, and `intervene_action` after a step.
    """
    first: bool = False
    """Whether a reset gave it."""

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    def applied(self, action: Action, asked: Floats) -> Floats:
        """The action that led here, as a table holds it. It is `asked` unless overridden."""
        if self.position is None:
            return asked
        try:
            row = action.from_env(self.position)
            for label, part, value in zip(
                action.labels, action.parts, row + action.start, strict=True
            ):
                if part.values and not part.has(value):
                    raise InputError(f"{value:g} does not fit {label}, which is {part}.")
        except InputError as error:
            raise InputError(f"The environment's `intervene_action`: {error}") from None
        return asked if np.allclose(row, asked, rtol=1e-6, atol=0) else row


class LocalWorker:
    """Asking and waiting are apart, so that workers in subprocesses work at the same time."""

    def __init__(
        self, settings: EnvSettings, observation: ObservationSpec, info_keys: Sequence[str] | None
    ) -> None:
        self._label = settings.label
        self.env = make_env(settings)
        self._observation = observation
        self._info_keys = info_keys
        self._request: tuple[str, Any] = ("reset", None)
        self._steps = 0

    def ask(self, method: str, argument: Any) -> None:
        """Begin `reset` with a seed, or `step` with an action."""
        self._request = (method, argument)

    def answer(self) -> Step:
        method, argument = self._request
        self._steps = 0 if method == "reset" else self._steps + 1
        try:
            step = self._reset(argument) if method == "reset" else self._step(argument)
        except RlpipeError:
            raise
        except (Exception, SystemExit) as error:
            remedy = ""
            if isinstance(error, TypeError) and re.search("argument '(seed|options)'", str(error)):
                remedy = ". Define it as `reset(self, *, seed=None, options=None)`"
            raise EnvError(
                f"{self._label} raised in {method}: {type(error).__name__}: {error}{remedy}"
            ) from error
        if not math.isfinite(step.reward):
            raise DivergenceError(
                f"{self._label} gave a reward that is not finite: {step.reward}, {self._when}"
            )
        if not np.isfinite(step.observation).all():
            entry = int(np.argmin(np.isfinite(step.observation)))
            raise DivergenceError(
                f"{self._label} gave an observation that is not finite: "
                f"entry {entry} is {step.observation[entry]}, {self._when}"
            )
        return step

    @property
    def _when(self) -> str:
        return f"in step {self._steps} of an episode" if self._steps else "in reset"

    def _broken(self, what: str) -> ContractError:
        return ContractError(f"{self._label}, {self._when}: {what}")

    def _reset(self, seed: int) -> Step:
        result: Any = self.env.reset(seed=seed)
        if not (_has_length(result, 2) and isinstance(result[1], Mapping | list | None)):
            raise self._broken(f"it should return (observation, info). {_OLD_API}")
        observation, info = result
        return Step(
            self._flat(observation),
            mask=_array_in(info, "action_mask"),
            position=_copy_in(info, "actuator_position"),
            first=True,
        )

    def _step(self, action: Any) -> Step:
        result: Any = self.env.step(action)
        if not _has_length(result, 5):
            raise self._broken(
                f"it should return (observation, reward, terminated, truncated, info). {_OLD_API}"
            )
        observation, reward, terminated, truncated, info = result
        return Step(
            self._flat(observation),
            self._number(reward, "the reward"),
            bool(self._number(False if terminated is None else terminated, "`terminated`")),
            bool(self._number(False if truncated is None else truncated, "`truncated`")),
            self._numbers_in(info or {}),
            _array_in(info, "action_mask"),
            _copy_in(info, "intervene_action"),
        )

    def _numbers_in(self, info: dict[str, Any]) -> dict[str, float]:
        if (keys := self._info_keys) is None:
            entries = info.items() if isinstance(info, Mapping) else ()
            return {str(k): float(v) for k, v in entries if isinstance(v, Real | np.bool_)}
        return {key: self._number(info[key], f"info[{key!r}]") for key in keys if key in info}

    def _flat(self, observation: Any) -> Floats:
        """A copy, since an environment may write into its array again."""
        try:
            flat = self._observation.flatten(observation)
        except InputError as error:
            raise self._broken(f"{str(error).rstrip('.')}. See its `observation_space`") from None
        if flat.size != self._observation.flat_size:
            raise self._broken(
                f"the observation has {flat.size} values, where its `observation_space` has "
                f"{self._observation.flat_size}"
            )
        return flat.flatten()

    def _number(self, value: Any, name: str) -> float:
        if isinstance(value, float | bool):
            return float(value)
        try:
            return float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise self._broken(f"{name} should be one number, not {value!r:.60}") from None

    def close(self) -> None:
        self.env.close()


def _has_length(result: Any, length: int) -> bool:
    return isinstance(result, tuple | list) and len(result) == length


def _copy_in(info: dict[str, Any], key: str) -> Any:
    return copy.deepcopy(info[key]) if info and key in info else None


def _array_in(info: dict[str, Any], key: str) -> Floats | None:
    return np.array(info[key], np.float32) if info and key in info else None


class ProcessWorker:
    def __init__(
        self, settings: EnvSettings, observation: ObservationSpec, info_keys: Sequence[str] | None
    ) -> None:
        self._settings = settings
        arguments = settings, observation, info_keys
        self._process = Child(f"{__name__}:_serve", *arguments, grace=_CLOSE_SECONDS)
        self._started = False
        self._waiting_for = ""

    def ask(self, method: str, argument: Any) -> None:
        self._waiting_for = method
        self._process.send((method, argument))

    def answer(self) -> Step:
        if not self._started:
            self._receive(_START_SECONDS)
            self._started = True
        step: Step = self._receive(self._settings.step_timeout)
        return step

    def _receive(self, seconds: float | None) -> Any:
        label, method, child = self._settings.label, self._waiting_for, self._process
        try:
            if not child.connection.poll(seconds):
                child.close(at_once=True)
                raise EnvError(f"{label} hung: its {method} took more than {seconds:g} s")
            reply = child.connection.recv()
        except (EOFError, OSError):
            child.close()
            status = child.returncode
            raise EnvError(f"The process of {label} died in {method} (status {status})") from None
        if isinstance(reply, RlpipeError):
            raise reply
        return reply

    def close(self) -> None:
        self._process.close()


def _serve(connection: Connection, *arguments: Any) -> None:
    with suppress(EOFError, OSError):
        try:
            worker = LocalWorker(*arguments)
        except RlpipeError as error:
            connection.send(error)
            return
        connection.send(None)
        with closing(worker):
            while True:
                worker.ask(*connection.recv())
                try:
                    connection.send(worker.answer())
                except RlpipeError as error:
                    connection.send(error)
