"""Backpropagation through time: the actor follows the gradient of its simulated return.

    L(θ) = −E[ mean_t (r(s_t, π_θ(s_t)) − penalties) ],    s_t+1 = model(s_t, π_θ(s_t)) + ε_t

Plays start from logged histories, and ε is the model's own residual in the rows that follow.
"""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe.config.simulator import FinetuneBPTT
from rlpipe.plant.controllers.objective import mean_reward, with_margins
from rlpipe.plant.stored import Fitted
from rlpipe.policy.feedback import FeedbackActor
from rlpipe.training.experience.driver import BatchSource
from rlpipe.training.experience.sources import make_ticks
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms
from rlpipe.training.metrics import Metrics

logger = logging.getLogger(__name__)


class Starts(NamedTuple):
    rows: Tensor
    """Of the log, at which plays begin."""


class BPTTLoss(Loss):
    batch_type = Starts

    def __init__(self, job: Job[FinetuneBPTT]) -> None:
        super().__init__(job)
        assert job.simulator is not None
        assert job.dataset is not None
        fitted, settings = Fitted(job.simulator, job.dataset), job.settings
        self._simulator = with_margins(fitted.for_training, settings.margin)
        self._members = self._simulator.ensemble.members
        self._horizon = fitted.horizon if settings.horizon == "auto" else settings.horizon
        described = fitted.description
        excited = map(described.training.is_excited, range(described.spaces.action.size))
        self._known = torch.tensor([each and not described.confounded for each in excited])
        if not self._known.all():
            which = "some actions" if self._known.any() else "the actions"
            logger.warning("The log cannot show what %s do, so training leaves them alone.", which)
        self.learns("actor", self.agent.actor, "cosine")
        self.groups["actor"].clip_norm = 0.3
        if not isinstance(self.agent.actor, FeedbackActor):
            # Its network is the whole policy, so steps that suit a correction would undo it.
            self.groups["actor"].learning_rate = settings.learning_rate / 5
        for parameter in self.groups["actor"].parameters:
            # A formula such as sqrt(x) has no slope at some points that a play may meet.
            parameter.register_hook(lambda slope: slope.nan_to_num(0, 0, 0))  # type: ignore[no-untyped-call]

    def source(self, metrics: Metrics) -> BatchSource:
        rows = self._simulator.starting_rows()
        plays = -(-self.job.settings.batch_size // self._members) * self._members

        def sample(update: int, frames: int) -> Starts:
            random = torch.Generator().manual_seed(self.job.seed_for(f"plays {update}"))
            return Starts(rows[torch.randint(len(rows), (plays,), generator=random)])

        return BatchSource(make_ticks(self.job), sample)

    def forward(self, batch: Starts, with_actor: bool) -> Terms:
        starts = batch.rows.view(self._members, -1)
        horizon = self._horizon if self._known.any() else 1
        reward, penalty = mean_reward(self._simulator, self.agent, starts, horizon, self._known)
        return {
            "loss_actor": penalty - reward,
            "simulated_reward": reward / self.agent.scaler.reward_scale,
            "penalty": penalty,
        }


def make_loss(job: Job[FinetuneBPTT]) -> BPTTLoss:
    return BPTTLoss(job)
