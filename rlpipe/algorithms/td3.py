"""Twin delayed DDPG (Fujimoto, van Hoof and Meger, 2018)."""

import torch

from rlpipe.algorithms.deterministic import DeterministicLoss
from rlpipe.config.algorithms import FinetuneReBRAC, FinetuneTD3, PretrainReBRAC, PretrainTD3BC
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job
from rlpipe.training.loss import Terms, bellman_error


class TD3Loss(DeterministicLoss):
    def __init__(
        self, job: Job[FinetuneTD3 | PretrainTD3BC | FinetuneReBRAC | PretrainReBRAC]
    ) -> None:
        super().__init__(job, job.settings.actor_interval)
        self._spread, self._clip = job.settings.target_noise, job.settings.target_noise_clip

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        agent, state, following = self.agent, batch.observation, batch.next_observation

        # L_Q = Σ_i E[(Q_i(s,a) − r − γ min_j Q̄_j(s′, π̄(s′) + clipped noise))²]
        with torch.no_grad():
            noise = (torch.randn_like(batch.action) * self._spread).clamp(-self._clip, self._clip)
            next_action = (self.target_actor.act(following) + noise).clamp(-1, 1)
            next_value = agent.target_critics(following, next_action).amin(0)
        q = agent.critics(state, batch.action)
        terms = {"loss_critics": bellman_error(q, batch, next_value), "q": q.detach().mean()}
        return terms | self.actor_terms(batch) if with_actor else terms

    def actor_terms(self, batch: Batch) -> Terms:
        """L_π = −E[Q_1(s, π(s))]"""
        agent, state = self.agent, batch.observation
        return {"loss_actor": -agent.critics(state, agent.actor.act(state), frozen=True)[0].mean()}


make_loss = TD3Loss
