"""REINFORCE with a baseline (Williams, 1992), on TorchRL's `ReinforceLoss`.

L_π = −E[(G − V(s)) log π(a|s)],  L_V = E[(V(s) − G)²], with G bootstrapped at a rollout's end
"""

from torchrl import objectives

from rlpipe.algorithms.on_policy import OnPolicyLoss, assemble_on_policy
from rlpipe.config.on_policy import FinetuneReinforce
from rlpipe.training.job import Job
from rlpipe.training.trainer import Trainer


def make_trainer(job: Job[FinetuneReinforce]) -> Trainer:
    return assemble_on_policy(job, OnPolicyLoss(job, objectives.ReinforceLoss))
