"""Playing whole episodes, with one policy call for all the copies that are under way."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rlpipe.config.env import EnvSettings
from rlpipe.envs.pool import EnvPool
from rlpipe.envs.worker import Step
from rlpipe.errors import InputError
from rlpipe.spaces import Spaces

LONGEST_EPISODE = 100_000
"""Where an episode with no `env.max_episode_steps` is taken to be endless."""


class Acts(Protocol):
    @property
    def spaces(self) -> Spaces: ...

    def __call__(self, observation: Any, mask: Any = None) -> Any: ...


@dataclass
class Played:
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


def play(
    policy: Acts,
    env: EnvSettings,
    seeds: Sequence[int],
    *,
    info_keys: Sequence[str] = (),
    on_episode: Callable[[Played], None] | None = None,
) -> list[Played]:
    """One episode from each reset seed, in the order of the seeds."""
    with closing(EnvPool(env, policy.spaces.observation, info_keys)) as pool:
        return play_in(pool, policy, seeds, on_episode)


def play_in(
    pool: EnvPool,
    policy: Acts,
    seeds: Sequence[int],
    on_episode: Callable[[Played], None] | None = None,
) -> list[Played]:
    settings = pool.settings
    results = [Played() for _ in seeds]
    waiting = list(reversed(range(len(seeds))))
    idle = list(reversed(range(1 if settings.real else settings.eval_copies)))
    playing: dict[int, int] = {}
    latest: dict[int, Step] = {}
    while waiting or playing:
        if idle and waiting:
            begun = {idle.pop(): waiting.pop() for _ in range(min(len(idle), len(waiting)))}
            latest |= pool.reset({copy: seeds[index] for copy, index in begun.items()})
            playing |= begun
        actions = _act(policy, [latest[copy] for copy in playing])
        steps = pool.step(dict(zip(playing, actions, strict=True)))
        for copy, index in list(playing.items()):
            step, played = steps.get(copy), results[index]
            if step is None:
                results[index] = Played()
                waiting.append(index)
            else:
                played.add(step)
                latest[copy] = step
                if not step.done:
                    _refuse_endless(played, settings)
                    continue
                if on_episode:
                    on_episode(played)
            del playing[copy]
            idle.append(copy)
    return results


def _act(policy: Acts, steps: list[Step]) -> Any:
    spaces, observations = policy.spaces, np.stack([step.observation for step in steps])
    if spaces.action.kind != "discrete" or all(step.mask is None for step in steps):
        return policy(observations)
    return policy(observations, np.stack([spaces.allowed(s.observation, s.mask) for s in steps]))


def _refuse_endless(played: Played, settings: EnvSettings) -> None:
    if played.length >= LONGEST_EPISODE and settings.max_episode_steps is None:
        raise InputError(
            f"An episode of {settings.label} has not ended after {LONGEST_EPISODE:,} steps. "
            "Set `env.max_episode_steps`."
        )
