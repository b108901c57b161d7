"""Copies of an environment as a plant, in which a controller runs whole episodes."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from rlpipe.config.env import EnvSettings
from rlpipe.control import Controller, Decision, Readings, Status, run_loop
from rlpipe.envs.pool import EnvPool
from rlpipe.envs.worker import Step
from rlpipe.errors import DivergenceError, InputError
from rlpipe.spaces.specs import Floats, Spaces

LONGEST_EPISODE = 100_000
"""Where an episode with no `env.max_episode_steps` is taken to be endless."""


OnStep = Callable[[int, int, Floats, Floats, Step], None]
"""Called with the seed's index, the step's number, the observation, the action and what came of it.

An episode whose environment was restarted begins again at step 0.
"""


def readings_of(steps: Sequence[Step], spaces: Spaces) -> Readings:
    action, mask = spaces.action, None
    if action.kind == "discrete" and any(step.mask is not None for step in steps):
        mask = np.stack([spaces.allowed(step.observation, step.mask) for step in steps])
    position = np.full((len(steps), action.columns), np.nan, np.float32)
    for row, step in enumerate(steps):
        if step.position is not None:
            position[row] = action.from_env(step.position)
    return Readings(np.stack([step.observation for step in steps]), position, mask)


def checked(decision: Decision) -> Floats:
    """An environment's observations are finite, so a controller that holds has failed."""
    if (decision.status == Status.HELD).any():
        raise DivergenceError("The policy's action is not finite, and was not applied")
    return np.asarray(decision.action)


@dataclass
class EpisodeResult:
    rewards: list[float] = field(default_factory=list)
    total: float = 0.0
    length: int = 0
    terminated: bool = False
    overrides: int = 0
    """The steps in which the environment applied another action."""
    info: dict[str, float] = field(default_factory=dict)
    """The last value that each wanted `info` key had."""
    info_sum: dict[str, float] = field(default_factory=dict)
    """Each wanted key's sum over the episode."""

    def add(self, step: Step) -> None:
        self.rewards.append(step.reward)
        self.total += step.reward
        self.length += 1
        self.terminated = step.terminated
        for key, value in (step.info or {}).items():
            self.info[key] = value
            self.info_sum[key] = self.info_sum.get(key, 0.0) + value


class Episodes:
    """A `Plant` with a row for each copy. Once the seeds run out, a copy's row stands still."""

    def __init__(
        self,
        pool: EnvPool,
        spaces: Spaces,
        seeds: Sequence[int],
        on_step: OnStep | None = None,
    ) -> None:
        self.results = [EpisodeResult() for _ in seeds]
        self._pool, self._spaces, self._seeds, self._on_step = pool, spaces, seeds, on_step
        self._waiting = list(reversed(range(len(seeds))))
        self._running: dict[int, int] = {}
        self._latest: dict[int, Step] = {}
        self._begin(range(1 if pool.settings.real else pool.settings.eval_copies))

    def _begin(self, idle: Sequence[int]) -> list[int]:
        begun = {row: self._waiting.pop() for row in idle[: len(self._waiting)]}
        self._latest |= self._pool.reset({row: self._seeds[index] for row, index in begun.items()})
        self._running |= begun
        return list(begun)

    def history(self, frames: int) -> Floats:
        return np.zeros((len(self._latest), 0, 0), np.float32)

    def read(self) -> Readings | None:
        steps = [step for _, step in sorted(self._latest.items())]
        return readings_of(steps, self._spaces) if self._running else None

    def apply(self, decision: Decision) -> list[int]:
        actions, settings, idle = checked(decision), self._pool.settings, []
        for_env = self._spaces.action.for_env
        steps = self._pool.step({row: for_env(actions[row]) for row in self._running})
        for row, index in list(self._running.items()):
            step, result = steps.get(row), self.results[index]
            if step is None:
                self.results[index] = EpisodeResult()
                self._waiting.append(index)
            else:
                applied = step.applied(self._spaces.action, asked := actions[row])
                result.overrides += applied is not asked
                if self._on_step:
                    before = self._latest[row].observation
                    self._on_step(index, result.length, before, applied, step)
                result.add(step)
                self._latest[row] = step
            if step is None or step.done:
                del self._running[row]
                idle.append(row)
            elif result.length >= LONGEST_EPISODE and settings.max_episode_steps is None:
                raise endless_episode(settings)
        return self._begin(idle) if idle else []


def run_episodes(
    controller: Controller,
    spaces: Spaces,
    env: EnvSettings,
    seeds: Sequence[int],
    *,
    info_keys: Sequence[str] = (),
    on_step: OnStep | None = None,
) -> list[EpisodeResult]:
    """One episode from each reset seed, in the order of the seeds."""
    with closing(EnvPool(env, spaces.observation, info_keys)) as pool:
        run_loop(controller, episodes := Episodes(pool, spaces, seeds, on_step))
        return episodes.results


def endless_episode(settings: EnvSettings) -> InputError:
    return InputError(
        f"An episode of {settings.label} has not ended after {LONGEST_EPISODE:,} steps. "
        "Set `env.max_episode_steps`."
    )
