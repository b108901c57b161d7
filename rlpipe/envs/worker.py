"""One instance of an environment, in this process."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlpipe.config.env import EnvSettings
from rlpipe.envs.make import make_env
from rlpipe.errors import DivergenceError, EnvError, RlpipeError
from rlpipe.spaces import Floats, ObservationSpec


class Step(NamedTuple):
    """What a step or a reset gave."""

    observation: Floats
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, float] | None = None
    mask: Floats | None = None
    """The choices that are allowed next, where `info` has an `action_mask`."""
    position: Floats | None = None
    """Where the actuator stands, where a reset's `info` has an `actuator_position`."""
    first: bool = False
    """Whether a reset gave it."""

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class EnvWorker(Protocol):
    """Asking and waiting are apart, so that workers in subprocesses work at the same time."""

    def ask(self, method: str, argument: Any) -> None:
        """Begin `reset` with a seed, or `step` with an action."""

    def answer(self) -> Step: ...

    def close(self) -> None: ...


class LocalWorker:
    def __init__(
        self, settings: EnvSettings, observation: ObservationSpec, info_keys: Sequence[str]
    ) -> None:
        self._label = settings.label
        self._env = make_env(settings)
        self._flatten = observation.flatten
        self._info_keys = info_keys
        self._request: tuple[str, Any] = ("reset", None)

    def ask(self, method: str, argument: Any) -> None:
        self._request = (method, argument)

    def answer(self) -> Step:
        method, argument = self._request
        try:
            step = self._reset(argument) if method == "reset" else self._step(argument)
        except RlpipeError:
            raise
        except Exception as error:
            raise EnvError(
                f"{self._label} raised in {method}: {type(error).__name__}: {error}"
            ) from error
        if not math.isfinite(step.reward):
            raise DivergenceError(f"{self._label} gave a reward that is not finite: {step.reward}")
        if not np.isfinite(step.observation).all():
            entry = int(np.argmin(np.isfinite(step.observation)))
            raise DivergenceError(
                f"{self._label} gave an observation that is not finite: "
                f"entry {entry} is {step.observation[entry]}"
            )
        return step

    def _reset(self, seed: int) -> Step:
        observation, info = self._env.reset(seed=seed)
        return Step(
            self._flatten(observation).copy(),
            mask=_array_in(info, "action_mask"),
            position=_array_in(info, "actuator_position"),
            first=True,
        )

    def _step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self._env.step(action)
        return Step(
            self._flatten(observation).copy(),  # environments may write into it again
            np.asarray(reward, np.float64).item(),
            bool(terminated),
            bool(truncated),
            {key: float(info[key]) for key in self._info_keys if key in info},
            _array_in(info, "action_mask"),
        )

    def close(self) -> None:
        self._env.close()


def _array_in(info: dict[str, Any], key: str) -> Floats | None:
    return np.array(info[key], np.float32) if info and key in info else None
