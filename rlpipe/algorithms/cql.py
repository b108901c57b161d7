"""Conservative Q-learning (Kumar and others, 2020), and Cal-QL (Nakamoto and others, 2023)."""

import torch
from torch import Tensor

from rlpipe.algorithms.dqn import GreedyLoss
from rlpipe.algorithms.soft_actor import SoftActorLoss
from rlpipe.config.algorithms import FinetuneCQL, PretrainCQL
from rlpipe.policy.discrete import Outputs, allowed_only
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms, bellman_error


def _penalty(job: Job[PretrainCQL | FinetuneCQL]) -> float:
    if job.settings.penalty is not None:
        return job.settings.penalty
    return 1.0 if job.online or job.agent.discrete else 3.0


class CQLLoss(SoftActorLoss):
    def __init__(self, job: Job[PretrainCQL | FinetuneCQL]) -> None:
        super().__init__(job)
        self.settings = job.settings
        self.penalty, self.needs_returns = _penalty(job), job.settings.calibrated

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        agent, settings, state = self.agent, self.settings, batch.observation
        here = agent.actor(state)
        with torch.no_grad():
            there = agent.actor(batch.next_observation)
            # N actions each from the uniform density, π(·|s) and π(·|s′), with their log q.
            uniform, log_uniform = agent.actor.draw_uniform(state, settings.samples)
            now, log_now = self._draw_many(here)
            later, log_later = self._draw_many(there)
            if settings.max_backup:
                next_value = self._best_of(batch.next_observation, later)
            else:
                next_value = self.soft_value(batch.next_observation, there)

        # All of them are scored at s, in one pass with the logged action.
        actions = torch.cat([batch.action[None], uniform, now, later])
        q, drawn = agent.critics.of_many(state, actions).split([1, 3 * settings.samples], dim=1)
        q = q.squeeze(1)
        if settings.calibrated:
            # Q(s,a_j) becomes max(Q(s,a_j), G(s)) for the policy's actions.
            random, chosen = drawn.tensor_split([settings.samples], dim=1)
            drawn = torch.cat([random, chosen.maximum(batch.return_to_go)], dim=1)

        # gap = Σ_i E[logsumexp_j(Q_i(s,a_j) − log q(a_j)) − Q_i(s,a)]
        log_density = torch.cat([log_uniform, log_now, log_later])
        gap = (torch.logsumexp(drawn - log_density, dim=1) - q).mean(1).sum()

        # L_Q = Σ_i E[(Q_i(s,a) − r − γ V(s′))²] + w gap
        loss_critics = bellman_error(q, batch, next_value) + self.penalty * gap
        terms = {"loss_critics": loss_critics, "gap": gap, "q": q.detach().mean()}
        return terms | self.actor_terms(state, here) if with_actor else terms

    def _draw_many(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        many = tuple(each.expand(self.settings.samples, -1, -1) for each in outputs)
        drawn: tuple[Tensor, Tensor] = self.agent.actor.draw(many)
        return drawn

    def _best_of(self, state: Tensor, actions: Tensor) -> Tensor:
        """min_i max_j Q̄_i(s,a_j)"""
        values: Tensor = self.agent.target_critics.of_many(state, actions, self.drawn_critics())
        return values.amax(1).amin(0)


class DiscreteCQLLoss(GreedyLoss):
    """Double Q-learning with an exact penalty."""

    def __init__(self, job: Job[PretrainCQL | FinetuneCQL]) -> None:
        super().__init__(job)
        self.settings = job.settings
        self.penalty, self.needs_returns = _penalty(job), job.settings.calibrated

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        agent, state, following = self.agent, batch.observation, batch.next_observation
        with torch.no_grad():
            next_value = agent.target_critics(following, agent.critics.act(following)).amin(0)
        every = agent.critics.every(state)
        q = (every * batch.action).sum(-1)

        # gap = Σ_i E[logsumexp_b Q_i(s,b) − Q_i(s,a)], over the allowed b
        pushed = every.maximum(batch.return_to_go[:, None]) if self.settings.calibrated else every
        gap = (allowed_only(pushed, state).logsumexp(-1) - q).mean(1).sum()
        loss_critics = bellman_error(q, batch, next_value) + self.penalty * gap
        return {"loss_critics": loss_critics, "gap": gap} | self.actor_terms(state, every, q)


def make_loss(job: Job[PretrainCQL | FinetuneCQL]) -> Loss:
    return DiscreteCQLLoss(job) if job.agent.discrete else CQLLoss(job)
