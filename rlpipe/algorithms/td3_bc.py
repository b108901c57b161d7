"""TD3+BC (Fujimoto and Gu, 2021). The critics learn as in TD3."""

import torch
from torch import Tensor

from rlpipe.algorithms.td3 import TD3Loss
from rlpipe.config.deterministic import PretrainTD3BC
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job


class TD3BCLoss(TD3Loss):
    job: Job[PretrainTD3BC]

    def actor_loss(self, value: Tensor, action: Tensor, batch: Batch) -> Tensor:
        """L_π = −α E[Q_1(s, π(s))] / E[|Q_1|] + E[(π(s) − a)²]"""
        squared = (action - batch.action).square().mean(0)
        weight = self.job.settings.value_weight / value.detach().abs().mean()
        # The spread plays no part here, but a stochastic fine-tuner explores with it. So it is
        # fitted to the log's distance from the policy, by a term that has a gradient and no value.
        log_std: Tensor = self.agent.actor.log_std
        misfit = log_std + 0.5 * (squared.detach() + 1e-4) * torch.exp(-2 * log_std)
        return -weight * value.mean() + squared.mean() + (misfit - misfit.detach()).sum()


make_loss = TD3BCLoss
