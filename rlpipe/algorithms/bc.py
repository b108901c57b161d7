"""Behaviour cloning, the baseline that does what the log did."""

from rlpipe.algorithms.iql import IQLLoss
from rlpipe.config.algorithms import PretrainBC
from rlpipe.training.job import Job


def make_loss(job: Job[PretrainBC]) -> IQLLoss:
    """With β = 0, IQL's actor loss is −E[log π(a|s)]. With τ = ½ its critics value that policy."""
    return IQLLoss(job, expectile=0.5, beta=0.0)
