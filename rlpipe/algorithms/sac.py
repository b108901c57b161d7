"""Soft actor-critic (Haarnoja and others, 2018), as the offline-to-online fine-tuner."""

import torch
from torch import Tensor

from rlpipe.algorithms.guard.anchor import Anchor
from rlpipe.algorithms.guard.guarded import GuardedLoss
from rlpipe.algorithms.soft_actor import SoftActorLoss
from rlpipe.config.algorithms import FinetuneSAC
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job
from rlpipe.training.loss import Terms, bellman_error
from rlpipe.training.trainer import Hook


class _TemperatureCap(Hook):
    """A held actor may never reach its target entropy, and α would grow without end."""

    def __init__(self, log_alpha: Tensor) -> None:
        self._log_alpha, self._first = log_alpha, log_alpha.item()

    def post_updates(self) -> None:
        self._log_alpha.data.clamp_(max=self._first)


class SACLoss(GuardedLoss, SoftActorLoss):
    job: Job[FinetuneSAC]

    def __init__(self, job: Job[FinetuneSAC]) -> None:
        super().__init__(job)
        self._warmup = job.settings.critic_warmup
        self.guard_with(Anchor)

    def hooks(self) -> dict[str, Hook]:
        cap = {"temperature_cap": _TemperatureCap(self.log_alpha)} if self.anchor else {}
        return super().hooks() | cap

    def actor_is_due(self, update: int) -> bool:
        return update >= self._warmup and super().actor_is_due(update)

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        batch = self.looking_ahead(batch)
        agent, state, following = self.agent, batch.observation, batch.next_observation

        # L_Q = Σ_i E[(Q_i(s,a) − r − γ V(s′))²]
        with torch.no_grad():
            next_value = self.soft_value(following, agent.actor(following))
        every = agent.critics.every(state) if agent.discrete else None
        q = agent.critics(state, batch.action) if every is None else (every * batch.action).sum(-1)
        terms = {"loss_critics": bellman_error(q, batch, next_value), "q": q.detach().mean()}
        if not with_actor:
            return terms

        outputs = agent.actor(state)
        terms |= self.actor_terms(state, outputs, every)
        if not self.anchor:
            return terms
        penalty, anchor_terms = self.anchor(agent.actor, outputs, self.anchor.actor(state))
        return terms | {"loss_actor": terms["loss_actor"] + penalty, **anchor_terms}


make_loss = SACLoss
