"""The learned simulator as a Gymnasium environment, in which any algorithm can be trained."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rlpipe.control import Decision
from rlpipe.data.dataset import Dataset
from rlpipe.envs.spaces import space_of
from rlpipe.plant.description import EPISODE_STEPS
from rlpipe.plant.model.reward import PAST
from rlpipe.plant.simulator import Simulation, Simulator
from rlpipe.plant.stored import Fitted
from rlpipe.spaces.specs import Floats


@lru_cache(1)
def _members(simulator: str, dataset: str) -> list[Simulator]:
    """All copies of the environment share them."""
    whole = Fitted.load(Path(simulator), Dataset(Path(dataset))).for_training
    members = range(whole.dynamics.members)
    return [replace(whole, dynamics=whole.dynamics.select([member])) for member in members]


class LearnedEnv(gym.Env[Floats, Any]):
    """Each episode starts from a logged history, in one member of the ensemble."""

    def __init__(self, simulator: str, dataset: str) -> None:
        self._members = _members(simulator, dataset)
        self._log, self._starts = self._members[0].log, self._members[0].starting_rows()
        self._action = self._log.spaces.action
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self._log.readings,), np.float32)
        self.action_space = space_of(self._action)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        self._member = member = self._members[self.np_random.integers(len(self._members))]
        start = self._starts[int(self.np_random.integers(len(self._starts)))][None]
        steps = min(int(member.steps_left(start)), EPISODE_STEPS)
        self._run = Simulation(member, start, member.replayed(start, steps))
        frame = self._run.frames[-1][0, 0]
        position = self._action.for_env(self._log.decoded(frame).numpy())
        return frame[: self._log.readings].numpy().copy(), {"actuator_position": position}

    @torch.no_grad()
    def step(self, action: Any) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        spec, reward = self._action, self._member.reward
        applied = spec.apply(spec.from_env(action) + spec.start) - spec.start
        self._run.apply(Decision(applied[None], None, None))
        recent = torch.cat(self._run.frames[-PAST - 1 :], 1)
        ended = bool(self.np_random.random() < float(reward.ending(recent)))
        readings = recent[0, -1, : self._log.readings].numpy()
        return readings, float(reward(recent)), ended, self._run.read() is None, {}
