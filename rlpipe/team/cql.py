"""A team's conservative pretraining."""

from rlpipe.config.team import PretrainTeam
from rlpipe.team.loss import TeamLoss
from rlpipe.training.job import Job, assemble
from rlpipe.training.trainer import Trainer


def make_trainer(job: Job[PretrainTeam]) -> Trainer:
    settings = job.settings
    return assemble(job, TeamLoss(job.agent, settings.target_rate, settings.penalty, double=True))
