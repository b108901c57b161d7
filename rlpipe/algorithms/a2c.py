"""Advantage actor-critic (Mnih and others, 2016), on TorchRL's `A2CLoss`.

L_π = −E[A log π(a|s)] − w H(π),  L_V = E[(V(s) − λ-return)²]
"""

from torchrl import objectives

from rlpipe.algorithms.on_policy import OnPolicyLoss, assemble_on_policy
from rlpipe.config.on_policy import FinetuneA2C
from rlpipe.training.job import Job
from rlpipe.training.trainer import Trainer


def make_trainer(job: Job[FinetuneA2C]) -> Trainer:
    loss = OnPolicyLoss(job, objectives.A2CLoss, entropy_coeff=job.settings.entropy_weight)
    return assemble_on_policy(job, loss)
