"""The learned simulator as a Gymnasium environment, in which any algorithm can be trained."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rlpipe.data.dataset import Dataset
from rlpipe.plant.model.reward import PAST
from rlpipe.plant.simulator import Simulator
from rlpipe.plant.stored import Fitted
from rlpipe.spaces.specs import Floats


@lru_cache(1)
def _members(simulator: str, dataset: str) -> list[Simulator]:
    """All copies of the environment share them."""
    whole = Fitted(Path(simulator), Dataset(Path(dataset))).for_training
    return [whole.with_ensemble(whole.ensemble.only(n)) for n in range(whole.ensemble.members)]


class LearnedEnv(gym.Env[Floats, Any]):
    """Each episode starts from a logged history, in one member of the ensemble."""

    def __init__(self, simulator: str, dataset: str) -> None:
        self._members = _members(simulator, dataset)
        self._log, self._starts = self._members[0].log, self._members[0].starting_rows()
        self._action = action = self._log.spaces.action
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self._log.readings,), np.float32)
        if self._log.discrete:
            self.action_space = gym.spaces.Discrete(action.size, start=action.start)
        else:
            bounds = np.array([action.low, action.high], action.dtype)
            low, high = bounds.reshape(2, *(action.shape or (action.size,)))
            self.action_space = gym.spaces.Box(low, high, dtype=bounds.dtype.type)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        self._member = self._members[self.np_random.integers(len(self._members))]
        start = self._starts[int(self.np_random.integers(len(self._starts)))][None]
        self._window, self._recent = self._member.start(start), self._log.windows(start, PAST + 1)
        self._row, self._left = int(start), int(self._member.steps_left(start))
        readings, position = self._recent[0, -1].tensor_split([self._log.readings])
        columns = position.argmax()[None] if self._log.discrete else position
        return readings.numpy().copy(), {"actuator_position": self._action.for_env(columns.numpy())}

    @torch.no_grad()
    def step(self, action: Any) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        member, spec = self._member, self._action
        if self._log.discrete:
            applied = torch.eye(spec.size)[int(action) - spec.start]
        else:
            applied = torch.tensor(np.clip(np.ravel(action), spec.low, spec.high)).float()
        noise = member.residuals[:, self._row, None]
        readings, self._window = member.step(self._window, applied[None], noise)
        frame = torch.cat([readings[0], applied])
        self._recent = recent = torch.cat([self._recent[:, 1:], frame[None, None]], 1)
        self._row, self._left = (self._row + 1) % self._log.size, self._left - 1
        ended = bool(self.np_random.random() < float(member.reward.ending(recent)))
        return readings[0].numpy(), float(member.reward(recent)), ended, self._left <= 0, {}
