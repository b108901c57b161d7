"""What DDPG, TD3 and TD3+BC have in common: a target actor, and noise for exploring."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.deterministic import NoisySettings, TD3Settings
from rlpipe.policy.agent import frozen_copy
from rlpipe.training.borrowed import BorrowedLoss, actor_stand_in, critics_stand_in
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import ReplayJob
from rlpipe.training.loss import TargetNetwork, Terms


class DeterministicLoss(BorrowedLoss):
    def __init__(self, job: ReplayJob, actor_interval: int = 1) -> None:
        super().__init__(job.agent)
        settings, agent = job.settings, job.agent
        online = isinstance(settings, NoisySettings) and settings
        self._noise = online.exploration_noise if online else 0.0
        self._warmup = online.critic_warmup if online else 0
        self._interval = actor_interval
        self.target_actor = frozen_copy(agent.actor)
        self.learns("actor", agent.actor)
        self.learns_critics(settings.target_rate)
        self.followers.append(TargetNetwork("actor", self.target_actor, settings.target_rate))
        self.stand_ins = actor_stand_in(agent.actor, self.target_actor), critics_stand_in(agent)

    def actor_is_due(self, update: int) -> bool:
        return update >= self._warmup and (update + 1) % self._interval == 0

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor:
        action: Tensor = self.agent.actor.act(state)
        noise = torch.from_numpy(random.normal(0, self._noise, action.shape)).to(action)
        return (action + noise).clamp(-1, 1)


class TwinDelayedLoss(DeterministicLoss):
    """On `kind`, which is TorchRL's `TD3Loss` or `TD3BCLoss`."""

    def __init__(self, job: ReplayJob, settings: TD3Settings, kind: Any, **options: Any) -> None:
        super().__init__(job, settings.actor_interval)
        actor, critics = self.stand_ins
        theirs = kind(
            actor,
            critics,
            bounds=(-1.0, 1.0),
            num_qvalue_nets=job.agent.header.network.critics,
            policy_noise=settings.target_noise,
            noise_clip=settings.target_noise_clip,
            loss_function="l2",
            **options,
        )

        def every_critic(rows: Any, weights: Any) -> Any:
            with weights.to_module(critics, preserve_module_state=False):
                return critics(rows)

        self.borrow(theirs)
        theirs._vmap_qvalue_network00 = every_critic  # ours are one batched product already

    def terms(self, batch: Batch, with_actor: bool, critic_loss: Any) -> Terms:
        rows = self.transitions(batch)
        loss_critics, seen = critic_loss(rows)
        terms = {"loss_critics": loss_critics, "q": seen["pred_value"].mean()}
        return terms | {"loss_actor": self.theirs.actor_loss(rows)[0]} if with_actor else terms
