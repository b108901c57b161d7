"""Double DQN (van Hasselt, Guez and Silver, 2016)."""

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.algorithms import FinetuneDQN
from rlpipe.policy.discrete import allowed_only, best_of
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job, ReplayJob
from rlpipe.training.loss import Loss, Terms, bellman_error
from rlpipe.training.schedules import epsilon


class GreedyLoss(Loss):
    """For one choice alone. The actor imitates the critics' best value, for a later stage."""

    traceable = True

    def __init__(self, job: ReplayJob) -> None:
        super().__init__(job)
        self.learns("actor", self.agent.actor)
        self.learns_critics(job.settings.target_rate)

    def actor_terms(self, state: Tensor, every: Tensor, q: Tensor) -> Terms:
        """L_π = −E[log π(argmax_a mean_i Q_i(s,a) | s)]"""
        best = best_of(allowed_only(every.detach().mean(0), state))
        log_prob = self.agent.actor.imitation_log_prob(state, best)
        return {"loss_actor": -log_prob.mean(), "q": q.detach().mean()}


class DQNLoss(GreedyLoss):
    job: Job[FinetuneDQN]

    def epsilon(self, frames: int) -> float:
        return epsilon(self.job.settings, self.job.pretrained, frames)

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor:
        wander = torch.from_numpy(random.random((len(state), 1)) < self.epsilon(frames))
        anything, best = self.agent.actor.at_random(state, random), self.agent.critics.act(state)
        return torch.where(wander.to(state.device), anything, best)

    def actor_is_due(self, update: int) -> bool:
        """The actor only serves a later fine-tuner, so it gets a small share of the work."""
        return update % 4 == 0

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        agent, state, following = self.agent, batch.observation, batch.next_observation

        # L_Q = mean_i E[(Q_i(s,a) − r − γ Q̄_i(s′, argmax_b Q_i(s′,b)))²], over the allowed b
        with torch.no_grad():
            ahead = agent.target_critics.every(following)
            chooser = agent.critics.every(following) if self.job.settings.double else ahead
            next_value = (ahead * best_of(allowed_only(chooser, following))).sum(-1)
        every = agent.critics.every(state)
        q = (every * batch.action).sum(-1)
        terms = {"loss_critics": bellman_error(q, batch, next_value) / len(q)}
        return terms | self.actor_terms(state, every, q) if with_actor else terms


make_loss = DQNLoss
