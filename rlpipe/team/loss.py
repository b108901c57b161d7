"""Q-learning for a team: VDN (Sunehag and others, 2018), QMIX (Rashid and others, 2018), or alone.

L = E[(mix(Q_i(o_i,a_i); s) − r − γ mix̄(Q̄_i(o′_i, argmax_b Q_i(o′_i,b)); s′))²] + w gap
gap = E[mean_i(logsumexp_b Q_i(o_i,b) − Q_i(o_i,a_i))], over the allowed b

A penalty for each agent costs agents × choices, where one on joint actions would cost their power.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.team import FinetuneTeam
from rlpipe.policy.discrete import FORBIDDEN
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job, ReplayJob
from rlpipe.training.loss import Loss, Terms
from rlpipe.training.schedules import epsilon, offline_share
from rlpipe.training.trainer import Hook


class TeamLoss(Loss):
    penalty: Tensor
    """Fine-tuning changes it, and other learners are sent tensors alone."""

    def __init__(self, job: ReplayJob, penalty: float, double: bool) -> None:
        super().__init__(job)
        self.register_buffer("penalty", torch.tensor(penalty), persistent=False)
        self._double = double
        self.learns_critics(job.settings.target_rate)
        self.groups["critics"].clip_norm = 10

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        critics, state = self.agent.critics, batch.observation
        every, allowed = critics.every(state), critics.allowed(state)
        chosen, active = critics.chosen(every, state, batch.action), allowed.any(-1)
        q = critics.mixed(chosen, state)
        target = batch.reward[:, None] + batch.discount[:, None] * self._value(
            batch.next_observation
        )
        counted = active if critics.mixer is None else torch.ones_like(active[:, :1])
        excess = every.masked_fill(~allowed, FORBIDDEN).logsumexp(-1) - chosen
        gap = _mean_where(excess, active)
        return {
            "loss_critics": _mean_where((q - target).square(), counted) + self.penalty * gap,
            "gap": gap,
            "q": _mean_where(q.detach(), counted),
        }

    @torch.no_grad()
    def _value(self, state: Tensor) -> Tensor:
        targets = self.agent.target_critics
        every = targets.every(state)
        best = self.agent.critics.act(state) if self._double else targets.best(every.mean(0), state)
        value: Tensor = targets.mixed(targets.chosen(every, state, best), state).amin(0)
        return value


def _mean_where(values: Tensor, counted: Tensor) -> Tensor:
    return values.where(counted, 0).mean(0).sum() / counted.sum().clamp_min(1)


class ExploringTeamLoss(TeamLoss):
    """For fine-tuning. Pretraining's penalty fades with the log's share of each batch."""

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


def make_loss(job: Job[Any]) -> TeamLoss:
    if job.online:
        return ExploringTeamLoss(job)
    return TeamLoss(job, job.settings.penalty, double=True)
