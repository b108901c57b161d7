"""TD3+BC (Fujimoto and Gu, 2021). The critics learn as in TD3."""

import torch
from torch import Tensor

from rlpipe.algorithms.td3 import TD3Loss
from rlpipe.config.algorithms import PretrainTD3BC
from rlpipe.policy.networks import Actor
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job
from rlpipe.training.loss import Terms


def fit_spread(actor: Actor, squared_errors: Tensor) -> Tensor:
    """A term with a gradient and no value, which fits the spread to the log's distance.

    The spread plays no part in a deterministic learner, but a stochastic fine-tuner explores with
    it.
    """
    log_std = actor.log_std
    misfit = log_std + 0.5 * (squared_errors.detach() + 1e-4) * torch.exp(-2 * log_std)
    return (misfit - misfit.detach()).sum()


class TD3BCLoss(TD3Loss):
    job: Job[PretrainTD3BC]

    def actor_terms(self, batch: Batch) -> Terms:
        """L_π = −α E[Q_1(s, π(s))] / E[|Q_1|] + E[(π(s) − a)²]"""
        actor, state = self.agent.actor, batch.observation
        action = actor.act(state)
        value = self.agent.critics(state, action, frozen=True)[0]
        squared = (action - batch.action).square().mean(0)
        weight = self.job.settings.value_weight / value.detach().abs().mean()
        return {"loss_actor": -weight * value.mean() + squared.mean() + fit_spread(actor, squared)}


make_loss = TD3BCLoss
