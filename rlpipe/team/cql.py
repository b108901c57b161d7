"""A team's conservative pretraining."""

from rlpipe.config.team import PretrainTeam
from rlpipe.team.loss import TeamLoss
from rlpipe.training.job import Job


def make_loss(job: Job[PretrainTeam]) -> TeamLoss:
    return TeamLoss(job, job.settings.penalty, double=True)
