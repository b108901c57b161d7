"""A PettingZoo parallel environment as one Gymnasium environment, whose reward is the team's."""

from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv

from rlpipe.envs.spaces import JointChoices, parts_of
from rlpipe.errors import InputError
from rlpipe.spaces.images import ImagePart
from rlpipe.spaces.specs import Floats
from rlpipe.team.roster import MASK, Roster


def as_one_env(made: Any, label: str) -> "TeamAsOne":
    if not isinstance(made, ParallelEnv):
        raise InputError(
            f"env.factory: {label} returned a {type(made).__name__}, where a PettingZoo "
            "ParallelEnv is needed. Its modules call that factory `parallel_env`."
        )
    for agent in made.possible_agents:
        space = made.action_space(agent)
        if not isinstance(space, gym.spaces.Discrete) or space.start != 0:
            raise InputError(
                f"env: the actions of {agent} are {space}. A team needs Discrete ones from 0."
            )
    return TeamAsOne(made)


class TeamAsOne(gym.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        self._env = env
        self._ids = sorted(env.possible_agents, key=str)
        self._roster = roster = Roster(
            agents=tuple(map(str, self._ids)),
            sizes=tuple(_size(env.observation_space(agent)) for agent in self._ids),
            counts=tuple(int(env.action_space(agent).n) for agent in self._ids),
        )
        self.action_space = JointChoices(dict(zip(roster.agents, roster.counts, strict=True)))
        blocks = zip(roster.agents, roster.sizes, strict=True)
        self.observation_space = gym.spaces.Dict({a: _block(roster, size) for a, size in blocks})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Floats, Any]:
        observations, infos = self._env.reset(seed=seed)
        return self._vector(observations, infos, self._env.agents), {}

    def step(self, action: Any) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        choices = dict(zip(self._ids, action.tolist(), strict=True))
        acting = list(self._env.agents)
        observations, rewards, ended, cut, infos = self._env.step({a: choices[a] for a in acting})
        active = [a for a in self._env.agents if not (ended.get(a) or cut.get(a))]
        # At a time limit the agents' last views still have a value.
        seen = active or [agent for agent in acting if not ended.get(agent)]
        reward = sum(float(each) for each in rewards.values()) / len(self._ids)
        vector = self._vector(observations, infos, seen)
        return vector, reward, not seen, bool(seen) and not active, _means(infos)

    def _vector(self, observations: Any, infos: Any, agents: list[Any]) -> Floats:
        return self._roster.vector({agent: observations[agent] for agent in agents}, infos)

    def close(self) -> None:
        self._env.close()


def _size(space: gym.Space[Any]) -> int:
    parts = list(parts_of(space))
    if any(isinstance(part, ImagePart) for part in parts):
        raise InputError("A team's observations cannot be images. Give each agent a vector.")
    return sum(part.size for part in parts if part.path != (MASK,))


def _block(roster: Roster, size: int) -> gym.spaces.Dict:
    """Its keys sort into the block's order."""
    sizes = {MASK: roster.choices, "observation": size, "padding": roster.width - size}
    return gym.spaces.Dict(
        {k: gym.spaces.Box(-np.inf, np.inf, (n,)) for k, n in sizes.items() if n}
    )


def _means(infos: Mapping[Any, Any]) -> dict[str, float]:
    """Of each number, over the agents that report it."""
    values = defaultdict(list)
    for info in infos.values():
        for key, value in info.items() if isinstance(info, Mapping) else ():
            if isinstance(value, Real | np.bool_):
                values[key].append(float(value))
    return {key: fmean(each) for key, each in values.items()}
