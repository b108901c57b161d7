"""A team's fine-tuning. Pretraining's penalty fades with the log's share of each batch."""

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.team import FinetuneTeam
from rlpipe.team.loss import TeamLoss
from rlpipe.training.hooks.base import Hook
from rlpipe.training.job import Job
from rlpipe.training.schedules import epsilon, offline_share


class ExploringTeamLoss(TeamLoss):
    def __init__(self, job: Job[FinetuneTeam]) -> None:
        super().__init__(job, 0.0, job.settings.double)

    def hooks(self) -> dict[str, Hook]:
        return {"fade": _FadePenalty(self)} if self.job.pretrained and self.job.dataset else {}

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor:
        critics = self.agent.critics
        best, anything = critics.act(state), critics.at_random(state, random)
        wander = random.random(best.shape) < epsilon(self.job.settings, self.job.pretrained, frames)
        return torch.where(torch.from_numpy(wander).to(state.device), anything, best)


class _FadePenalty(Hook):
    def __init__(self, loss: TeamLoss) -> None:
        self._loss, self._settings = loss, loss.job.settings

    def pre_optim_steps(self) -> None:
        share = offline_share(self._settings, self.trainer.collected_frames)
        self._loss.penalty.fill_(self._settings.penalty * share)


make_loss = ExploringTeamLoss
