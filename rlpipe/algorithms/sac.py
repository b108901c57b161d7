"""Soft actor-critic (Haarnoja and others, 2018), as the offline-to-online fine-tuner."""

import numpy as np
import torch

from rlpipe.config.algorithms import FinetuneSAC
from rlpipe.policy.agent import frozen_copy
from rlpipe.policy.networks import Actor
from rlpipe.training.batch import Batch
from rlpipe.training.collector import Collector
from rlpipe.training.guard import Anchor, Guard
from rlpipe.training.job import Job, assemble
from rlpipe.training.loss import Follower, Terms, bellman_error
from rlpipe.training.soft_actor import SoftActorLoss
from rlpipe.training.trainer import Trainer


class SACLoss(SoftActorLoss):
    def __init__(self, job: Job[FinetuneSAC]) -> None:
        settings, actor = job.settings, job.agent.actor
        super().__init__(job.agent, settings, settings.target_rate)
        self._warmup = settings.critic_warmup
        self.average: Actor | None = None
        if settings.average_rate:
            self.average = frozen_copy(actor)
            self.followers.append(Follower("actor", self.average, settings.average_rate))
        self.anchor: Anchor | None = None
        if settings.guard and job.pretrained:
            self.anchor = Anchor(actor, settings.guard.radius)
            self.parts["anchor"] = self.anchor.part

    @property
    def policy(self) -> Actor:
        return self.average or self.agent.actor

    def actor_is_due(self, update: int) -> bool:
        return update >= self._warmup and super().actor_is_due(update)

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        agent, state, following = self.agent, batch.observation, batch.next_observation

        # L_Q = Σ_i E[(Q_i(s,a) − r − γ V(s′))²]
        with torch.no_grad():
            next_value = self.soft_value(following, *agent.actor(following))
        q = agent.critics(state, batch.action)
        terms = {"loss_critics": bellman_error(q, batch, next_value), "q": q.detach().mean()}
        if not with_actor:
            return terms

        mean, log_std = agent.actor(state)
        terms |= self.actor_terms(state, mean, log_std)
        if self.anchor:
            penalty, anchor_terms = self.anchor(state, torch.tanh(mean))
            terms |= {"loss_actor": terms["loss_actor"] + penalty, **anchor_terms}
        return terms


def make_trainer(job: Job[FinetuneSAC]) -> Trainer:
    loss = SACLoss(job)
    trainer = assemble(job, loss)
    if loss.anchor and job.settings.guard and job.dataset:
        assert isinstance(trainer.collector, Collector)
        spread = float(np.std(job.dataset.episodes["return"]))
        guard = Guard(trainer, loss.anchor, job.settings.guard, spread)
        guard.register(trainer, "guard")
        trainer.collector.on_episode.append(guard.saw_episode)
    return trainer
