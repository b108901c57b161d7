"""What PPO, A2C and REINFORCE have in common: rollouts, their advantages, and epochs."""

import numpy as np
import torch
from torch import Tensor
from torchrl.objectives.value.functional import generalized_advantage_estimate

from rlpipe.config.algorithms import OnPolicySettings
from rlpipe.training.experience.batch import Experience
from rlpipe.training.experience.driver import BatchSource
from rlpipe.training.experience.replay import OnlineReplay
from rlpipe.training.experience.sources import log_replay, make_collector
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms
from rlpipe.training.metrics import Metrics

CLIP_NORM = 0.5


class OnPolicyLoss(Loss):
    batch_type = Experience

    def __init__(self, job: Job[OnPolicySettings]) -> None:
        super().__init__(job)
        for name, network in (("actor", job.agent.actor), ("value", job.agent.value)):
            self.learns(name, network, "linear")
            self.groups[name].clip_norm = CLIP_NORM

    def source(self, metrics: Metrics) -> BatchSource:
        if not self.job.pretrained:
            log_replay(self.job, n_step=1)
        collector = make_collector(self, n_step=1)
        return BatchSource(collector, Rollouts(self.job, collector.replay).sample)

    def forward(self, batch: Experience, with_actor: bool) -> Terms:
        # L_V = E[(V(s) − λ-return)²]
        error = self.agent.value(batch.observation) - batch.value_target[:, 0]
        return self.actor_terms(batch) | {"loss_value": error.square().mean()}

    def actor_terms(self, batch: Experience) -> Terms:
        raise NotImplementedError


class Rollouts:
    """A rollout's updates all fall into the tick that completes it, so nothing needs saving."""

    def __init__(self, job: Job[OnPolicySettings], replay: OnlineReplay) -> None:
        self._settings, self._agent, self._replay = job.settings, job.agent, replay
        self._seed = job.seed_for("epochs")
        self._rollout: Experience | None = None
        self._batches: list[Tensor] = []

    def sample(self, update: int, frames: int) -> Experience:
        settings = self._settings
        epoch, place = divmod(update, settings.batches)
        if place == 0:
            if epoch % settings.epochs == 0:
                self._rollout = self._estimate()
            order = np.random.default_rng([self._seed, epoch]).permutation(settings.rollout)
            rows = torch.from_numpy(order).to(self._agent.scaler.mean.device)
            self._batches = list(rows.tensor_split(settings.batches))
        assert self._rollout is not None
        return Experience._make(field[self._batches[place]] for field in self._rollout)

    @torch.no_grad()
    def _estimate(self) -> Experience:
        """A time limit ends the sum of advantages, but still bootstraps."""
        agent, settings = self._agent, self._settings
        batch, last = self._replay.latest(settings.rollout)
        columns = (
            agent.value(batch.observation),
            agent.value(batch.next_observation),
            batch.reward,
            last,
            batch.discount == 0,
        )
        estimates = generalized_advantage_estimate(
            agent.header.gamma,
            settings.gae_lambda,
            *(column.view(-1, settings.envs, 1).transpose(0, 1) for column in columns),
        )
        advantage, target = (each.transpose(0, 1).reshape(-1, 1) for each in estimates)
        if settings.normalize_advantage and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        drawn = agent.actor.drawn(batch.action)
        log_prob = agent.actor.distribution(batch.observation).log_prob(drawn)
        return Experience(batch.observation, drawn, log_prob, advantage, target)
