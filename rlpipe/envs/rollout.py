"""Whole episodes, with one policy call for all those that are under way."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rlpipe.config.env import EnvSettings
from rlpipe.envs.pool import EnvPool
from rlpipe.envs.worker import Step
from rlpipe.errors import InputError
from rlpipe.spaces.specs import Floats, Spaces

LONGEST_EPISODE = 100_000
"""Where an episode with no `env.max_episode_steps` is taken to be endless."""


OnStep = Callable[[int, int, Floats, Any, Step], None]
"""Called with the seed's index, the step's number, the observation, the action and what came of it.

An episode whose environment was restarted begins again at step 0.
"""


class Acts(Protocol):
    @property
    def spaces(self) -> Spaces: ...

    def __call__(self, observation: Any, mask: Any = None) -> Any: ...


class Actors:
    """One policy in several episodes at once. If it has a history, each episode has its own."""

    def __init__(self, policy: Acts) -> None:
        self._policy: Any = policy
        self._remembers = bool(getattr(policy, "history", None))
        self._states: dict[int, Floats] = {}

    def begin(self, worker: int) -> None:
        if self._remembers:
            self._states[worker] = self._policy.blank_state(1)[0]

    def __call__(self, steps: Mapping[int, Step]) -> Any:
        """An action for each worker, in their order."""
        spaces, latest = self._policy.spaces, steps.values()
        observations, masks = np.stack([step.observation for step in latest]), []
        if spaces.action.kind == "discrete" and any(step.mask is not None for step in latest):
            masks = [np.stack([spaces.allowed(step.observation, step.mask) for step in latest])]
        if not self._remembers:
            return self._policy(observations, *masks)
        positions = np.full((len(steps), spaces.action.columns), np.nan, np.float32)
        for row, step in enumerate(latest):
            if step.position is not None:
                positions[row] = spaces.action.from_env(step.position) + spaces.action.start
        before = np.stack([self._states[worker] for worker in steps])
        actions, after, _ = self._policy.step(observations, before, positions, *masks)
        self._states |= zip(steps, after, strict=True)
        return actions


@dataclass
class EpisodeResult:
    total: float = 0.0
    length: int = 0
    terminated: bool = False
    info: dict[str, float] = field(default_factory=dict)
    """The last value that each wanted `info` key had."""
    info_sum: dict[str, float] = field(default_factory=dict)
    """Each wanted key's sum over the episode."""

    def add(self, step: Step) -> None:
        self.total += step.reward
        self.length += 1
        self.terminated = step.terminated
        for key, value in (step.info or {}).items():
            self.info[key] = value
            self.info_sum[key] = self.info_sum.get(key, 0.0) + value


def run_episodes(
    policy: Acts,
    env: EnvSettings,
    seeds: Sequence[int],
    *,
    info_keys: Sequence[str] = (),
    on_episode: Callable[[EpisodeResult], None] | None = None,
    on_step: OnStep | None = None,
) -> list[EpisodeResult]:
    """One episode from each reset seed, in the order of the seeds."""
    with closing(EnvPool(env, policy.spaces.observation, info_keys)) as pool:
        return run_episodes_in(pool, policy, seeds, on_episode, on_step)


def run_episodes_in(
    pool: EnvPool,
    policy: Acts,
    seeds: Sequence[int],
    on_episode: Callable[[EpisodeResult], None] | None = None,
    on_step: OnStep | None = None,
) -> list[EpisodeResult]:
    settings, act = pool.settings, Actors(policy)
    results = [EpisodeResult() for _ in seeds]
    waiting = list(reversed(range(len(seeds))))
    idle = list(reversed(range(1 if settings.real else settings.eval_copies)))
    running: dict[int, int] = {}
    latest: dict[int, Step] = {}
    while waiting or running:
        if idle and waiting:
            begun = {idle.pop(): waiting.pop() for _ in range(min(len(idle), len(waiting)))}
            latest |= pool.reset({worker: seeds[index] for worker, index in begun.items()})
            running |= begun
            for worker in begun:
                act.begin(worker)
        actions = dict(
            zip(running, act({worker: latest[worker] for worker in running}), strict=True)
        )
        steps = pool.step(actions)
        for worker, index in list(running.items()):
            step, result = steps.get(worker), results[index]
            if step is None:
                results[index] = EpisodeResult()
                waiting.append(index)
            else:
                if on_step:
                    on_step(index, result.length, latest[worker].observation, actions[worker], step)
                result.add(step)
                latest[worker] = step
                if not step.done:
                    if result.length >= LONGEST_EPISODE and settings.max_episode_steps is None:
                        raise endless_episode(settings)
                    continue
                if on_episode:
                    on_episode(result)
            del running[worker]
            idle.append(worker)
    return results


def endless_episode(settings: EnvSettings) -> InputError:
    return InputError(
        f"An episode of {settings.label} has not ended after {LONGEST_EPISODE:,} steps. "
        "Set `env.max_episode_steps`."
    )
