"""A team's fine-tuning. Pretraining's penalty fades with the log's share of each batch."""

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.team import FinetuneTeam
from rlpipe.team.loss import TeamLoss
from rlpipe.training.job import Job, assemble
from rlpipe.training.schedules import epsilon, offline_share
from rlpipe.training.trainer import Trainer


class ExploringTeamLoss(TeamLoss):
    def __init__(self, job: Job[FinetuneTeam]) -> None:
        super().__init__(job.agent, job.settings.target_rate, 0.0, job.settings.double)
        self._settings, self._pretrained = job.settings, job.pretrained

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor:
        critics = self.agent.critics
        best, anything = critics.act(state), critics.at_random(state, random)
        wander = random.random(best.shape) < epsilon(self._settings, self._pretrained, frames)
        return torch.where(torch.from_numpy(wander).to(state.device), anything, best)


def make_trainer(job: Job[FinetuneTeam]) -> Trainer:
    settings, loss = job.settings, ExploringTeamLoss(job)
    trainer = assemble(job, loss)

    def fade() -> None:
        loss.penalty = settings.penalty * offline_share(settings, trainer.collected_frames)

    if job.pretrained and job.dataset:
        trainer.register_op("pre_optim_steps", fade)
    return trainer
