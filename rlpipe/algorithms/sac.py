"""Soft actor-critic (Haarnoja and others, 2018), as the offline-to-online fine-tuner."""

import torch
from torch import Tensor

from rlpipe.algorithms.guard.anchor import Anchor, Outputs
from rlpipe.algorithms.guard.guarded import GuardedLoss
from rlpipe.algorithms.soft_actor import SoftActorLoss
from rlpipe.config.algorithms import FinetuneSAC
from rlpipe.training.experience.batch import Batch
from rlpipe.training.hooks.base import Hook
from rlpipe.training.job import Job
from rlpipe.training.loss import Terms, bellman_error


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
        agent, state, following = self.agent, batch.observation, batch.next_observation

        # L_Q = Σ_i E[(Q_i(s,a) − r − γ V(s′))²]
        with torch.no_grad():
            next_value = self.soft_value(following, *agent.actor(following))
        q = agent.critics(state, batch.action)
        terms = {"loss_critics": bellman_error(q, batch, next_value), "q": q.detach().mean()}
        if not with_actor:
            return terms

        mean, log_std = agent.actor(state)
        return self.anchored(terms | self.actor_terms(state, mean, log_std), state, (mean, log_std))

    def anchored(self, terms: Terms, state: Tensor, outputs: Outputs) -> Terms:
        """With the guard, the actor's loss gains the anchor's penalty."""
        if not self.anchor:
            return terms
        penalty, anchor_terms = self.anchor(self.agent.actor, state, outputs)
        return terms | {"loss_actor": terms["loss_actor"] + penalty, **anchor_terms}


class DiscreteSACLoss(SACLoss):
    """The same losses with exact expectations over the allowed choices (Christodoulou, 2019)."""

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        agent, settings, state = self.agent, self.job.settings, batch.observation
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            next_value = self._expected_value(batch.next_observation, alpha)
        every = agent.critics.every(state)
        q = (every * batch.action).sum(-1)
        terms = {"loss_critics": bellman_error(q, batch, next_value), "q": q.detach().mean()}
        if not with_actor:
            return terms

        log_probs = agent.actor(state)
        probs, every = log_probs.exp(), every.detach()
        values = every.amin(0) if settings.actor_critics == "min" else every.mean(0)
        entropy = -(probs * log_probs).sum(-1).mean()
        uniform = state[:, -probs.shape[1] :].sum(-1).clamp_min(1).log().mean()
        excess = entropy.detach() - settings.choice_entropy * uniform
        terms |= {
            # L_π = E[Σ_a π(a|s) (α log π(a|s) − min_i Q_i(s,a))]
            "loss_actor": -alpha * entropy - (probs * values).sum(-1).mean(),
            "loss_temperature": self.log_alpha * excess,
            "alpha": alpha,
            "entropy": entropy,
        }
        return self.anchored(terms, state, log_probs)

    def _expected_value(self, state: Tensor, alpha: Tensor) -> Tensor:
        """V(s) = Σ_a π(a|s) (min_i Q̄_i(s,a) − α log π(a|s)). The second term is optional."""
        log_probs: Tensor = self.agent.actor(state)
        values: Tensor = self.agent.target_critics.every(state, self.drawn_critics()).amin(0)
        bonus = -alpha * log_probs if self.job.settings.entropy_backup else 0
        return (log_probs.exp() * (values + bonus)).sum(-1)


def make_loss(job: Job[FinetuneSAC]) -> SACLoss:
    return DiscreteSACLoss(job) if job.agent.discrete else SACLoss(job)
