"""Behaviour cloning, the baseline that does what the log did."""

import torch
from torch import Tensor

from rlpipe.algorithms.iql import IQLLoss
from rlpipe.config.algorithms import PretrainBC
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job
from rlpipe.training.loss import Terms


class BCLoss(IQLLoss):
    """With β = 0, IQL's actor loss is −E[log π(a|s)]. With τ = ½ its critics value that policy."""

    def __init__(self, job: Job[PretrainBC]) -> None:
        super().__init__(job, expectile=0.5, beta=0.0)
        self._noise = job.settings.observation_noise

    def actor_terms(self, batch: Batch, u: Tensor, with_actor: bool) -> Terms:
        if self._noise:
            noise = self._noise * torch.randn_like(batch.observation)
            if masks := self.agent.scaler.choices:
                noise[:, -masks:] = 0
            batch = batch._replace(observation=batch.observation + noise)
        return super().actor_terms(batch, u, with_actor)


make_loss = BCLoss
