"""What DDPG, TD3 and TD3+BC have in common: a target actor, and noise for exploring."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.algorithms import NoisySettings
from rlpipe.policy.agent import frozen_copy
from rlpipe.training.job import ReplayJob
from rlpipe.training.loss import Loss


class DeterministicLoss(Loss):
    traceable = True

    def __init__(self, job: ReplayJob, actor_interval: int = 1) -> None:
        super().__init__(job)
        settings, agent = job.settings, job.agent
        online = isinstance(settings, NoisySettings) and settings
        self._noise = online.exploration_noise if online else 0.0
        self._warmup = online.critic_warmup if online else 0
        self._interval = actor_interval
        self.target_actor = frozen_copy(agent.actor)
        self.learns("actor", agent.actor)
        self.learns_critics(settings.target_rate)
        self.has_target("actor", self.target_actor, settings.target_rate)

    def actor_is_due(self, update: int) -> bool:
        return update >= self._warmup and (update + 1) % self._interval == 0

    def with_noise(self, actor: Any, state: Tensor, random: np.random.Generator) -> Tensor:
        action: Tensor = actor.act(state)
        noise = torch.from_numpy(random.normal(0, self._noise, action.shape)).to(action)
        return (action + noise).clamp(-1, 1)
