"""TD3+BC (Fujimoto and Gu, 2021), on TorchRL's `TD3BCLoss`. The critics learn as in TD3.

L_π = −α E[Q_1(s, π(s))] / E[|Q_1|] + E[(π(s) − a)²]
"""

import torch
from torchrl import objectives

from rlpipe.algorithms.deterministic import TwinDelayedLoss
from rlpipe.config.deterministic import PretrainTD3BC
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job, assemble
from rlpipe.training.loss import Terms
from rlpipe.training.trainer import Trainer


class TD3BCLoss(TwinDelayedLoss):
    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        terms = self.terms(batch, with_actor, self.theirs.qvalue_loss)
        if with_actor:
            # The spread plays no part here, but a stochastic fine-tuner explores with it. So it
            # is fitted to the log's distance from the policy, which this term leaves alone.
            actor = self.agent.actor
            with torch.no_grad():
                squared = (actor.act(batch.observation) - batch.action).square().mean(0)
            misfit = actor.log_std + 0.5 * (squared + 1e-4) * torch.exp(-2 * actor.log_std)
            terms["loss_actor"] = terms["loss_actor"] + (misfit - misfit.detach()).sum()
        return terms


def make_trainer(job: Job[PretrainTD3BC]) -> Trainer:
    settings = job.settings
    return assemble(
        job, TD3BCLoss(job, settings, objectives.TD3BCLoss, alpha=settings.value_weight)
    )
