"""Behaviour cloning, the baseline that does what the log did."""

from rlpipe.algorithms.iql import IQLLoss
from rlpipe.config.algorithms import PretrainBC
from rlpipe.training.job import Job, assemble
from rlpipe.training.trainer import Trainer


def make_trainer(job: Job[PretrainBC]) -> Trainer:
    """With β = 0, IQL's actor loss is −E[log π(a|s)]. With τ = ½ its critics value that policy."""
    return assemble(job, IQLLoss(job, expectile=0.5, beta=0.0))
