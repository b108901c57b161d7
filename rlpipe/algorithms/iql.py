"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021): values from logged actions alone."""

from typing import cast

import torch
from torch import Tensor

from rlpipe.algorithms.guard.anchor import DeterministicAnchor
from rlpipe.algorithms.refinement import Refinement
from rlpipe.config.algorithms import FinetuneIQL, PretrainIQL
from rlpipe.errors import InputError
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job, ReplayJob
from rlpipe.training.loss import Loss, Terms, bellman_error
from rlpipe.training.trainer import Hook

LARGEST_WEIGHT = 100.0


class IQLLoss(Loss):
    traceable = True

    def __init__(self, job: ReplayJob, expectile: float, beta: float) -> None:
        super().__init__(job)
        self.expectile = expectile
        self.beta = beta
        self.learns("actor", self.agent.actor, job.actor_schedule)
        self.learns("value", self.agent.value)
        self.learns_critics(job.settings.target_rate)

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        agent, state, action = self.agent, batch.observation, batch.action
        with torch.no_grad():
            target_q = agent.target_critics(state, action).amin(0)
            next_value = agent.value(batch.next_observation)

        # u = min_i Q̄_i(s,a) − V(s)
        advantage = target_q - agent.value(state)
        u = advantage.detach()

        # L_V = E[|τ − 1(u < 0)| u²]
        side = torch.where(u < 0, 1 - self.expectile, self.expectile)
        loss_value = (side * advantage.square()).mean()

        actor_terms = self.actor_terms(batch, u, with_actor)

        # L_Q = Σ_i E[(Q_i(s,a) − r − γ V(s′))²]
        loss_critics = bellman_error(agent.critics(state, action), batch, next_value)

        return {
            "loss_value": loss_value,
            **actor_terms,
            "loss_critics": loss_critics,
            "q": target_q.mean(),
        }

    def actor_terms(self, batch: Batch, u: Tensor, with_actor: bool) -> Terms:
        """L_π = −E[min(exp(β u), 100) log π(a|s)]"""
        weight = torch.exp(self.beta * u).clamp_max(LARGEST_WEIGHT)
        log_prob = self.agent.actor.imitation_log_prob(batch.observation, batch.action)
        return {"loss_actor": (-weight * log_prob).mean()}


class RefinedIQLLoss(IQLLoss):
    """The actor always learns. `with_actor` says how, so that each way has a tape of its own."""

    def __init__(self, job: Job[PretrainIQL], beta: float) -> None:
        if job.agent.scaler.choices:
            raise InputError("pretrain.deviation needs a continuous action, and this has choices.")
        super().__init__(job, job.settings.expectile, beta)
        self.anchor = DeterministicAnchor(self.agent.actor, 1.0, None)
        self.groups["anchor"] = self.anchor.group
        self._refinement: Refinement = Refinement(self, self.anchor, job.settings.deviation)

    def hooks(self) -> dict[str, Hook]:
        return {"refinement": self._refinement}

    def actor_is_due(self, update: int) -> bool:
        return update >= self._refinement.begin

    def actor_terms(self, batch: Batch, u: Tensor, with_actor: bool) -> Terms:
        if with_actor:
            return self._refinement.terms(batch.observation)
        return super().actor_terms(batch, u, with_actor)


def make_loss(job: Job[PretrainIQL | FinetuneIQL]) -> IQLLoss:
    beta = job.settings.beta
    if beta is None:  # The paper's 3 is for one-step advantages, and ours add up `n_step` rewards.
        beta = 1.0 if job.agent.header.spaces.action.amounts else 3.0
    if getattr(job.settings, "deviation", 0):
        return RefinedIQLLoss(cast(Job[PretrainIQL], job), beta)
    return IQLLoss(job, job.settings.expectile, beta)
