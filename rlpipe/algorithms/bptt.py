"""Backpropagation through time: the actor follows the gradient of its simulated return.

    L(θ) = −E[ mean_t (r(s_t, π_θ(s_t)) − penalties) ],    s_t+1 = model(s_t, π_θ(s_t)) + ε_t

Rollouts start from logged histories, and ε is the model's own residual in the rows that follow.
"""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe.config.simulator import FinetuneBPTT
from rlpipe.plant.controllers.clone import feedback_of
from rlpipe.plant.controllers.simple import AgentController
from rlpipe.plant.simulator import Simulator
from rlpipe.plant.stored import Fitted
from rlpipe.training.experience.driver import BatchSource
from rlpipe.training.experience.sources import make_ticks
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms
from rlpipe.training.metrics import Metrics

logger = logging.getLogger(__name__)

_COPIES = 2
_ROOM, _STRAYING = 0.05, 5.0
"""Beyond this share of its logged range, a value costs so many typical costs for each range."""


class Starts(NamedTuple):
    rows: Tensor
    """Of the log, at which rollouts begin."""


def with_margins(simulator: Simulator, margin: float) -> Simulator:
    """Members whose actions are up to `margin` stronger or weaker, and in half of them later."""
    members = _COPIES * list(range(simulator.dynamics.members))
    random, action = torch.Generator().manual_seed(0), simulator.log.spaces.action
    order = torch.rand(len(members), action.columns + 1, generator=random).argsort(0)
    levels = torch.linspace(-1, 1, len(members))[order]
    delays = (4 * margin * levels[:, -1]).clamp(0, 1)
    return simulator.varied(members, 1 + margin * levels[:, list(action.entries)], delays)


class BPTTLoss(Loss):
    batch_type = Starts

    def __init__(self, job: Job[FinetuneBPTT]) -> None:
        super().__init__(job)
        assert job.simulator is not None
        assert job.dataset is not None
        fitted, settings = Fitted.load(job.simulator, job.dataset), job.settings
        described, rewards = fitted.description, fitted.for_training.log.rewards
        self._simulator = with_margins(fitted.for_training, settings.margin)
        self._members = self._simulator.dynamics.members
        self._horizon = described.horizon if settings.horizon == "auto" else settings.horizon
        costs = self._simulator.best_reward - rewards
        self._typical_cost = float(costs.square().mean().sqrt()) or 1
        excited = map(described.training.is_excited, range(self.agent.header.spaces.action.size))
        self._known = torch.tensor([each and not described.confounded for each in excited])
        if not self._known.all():
            which = "some actions" if self._known.any() else "the actions"
            logger.warning("The log cannot show what %s do, so training leaves them alone.", which)
        self.learns("actor", self.agent.actor, "cosine")
        self.groups["actor"].clip_norm = 0.3
        if not feedback_of(self.agent):
            # Its network is the whole policy, so steps that suit a correction would undo it.
            self.groups["actor"].learning_rate = settings.learning_rate / 5
        for parameter in self.groups["actor"].parameters:
            # A formula such as sqrt(x) has no slope at some points that a rollout may meet.
            parameter.register_hook(lambda slope: slope.nan_to_num(0, 0, 0))  # type: ignore[no-untyped-call]

    def source(self, metrics: Metrics) -> BatchSource:
        rows = self._simulator.starting_rows()
        count = -(-self.job.settings.batch_size // self._members) * self._members

        def sample(update: int, frames: int) -> Starts:
            random = torch.Generator().manual_seed(self.job.seed_for(f"plays {update}"))
            return Starts(rows[torch.randint(len(rows), (count,), generator=random)])

        return BatchSource(make_ticks(self.job), sample)

    def _act(self, features: Tensor) -> Tensor:
        """A choice is drawn, and carries the gradient of its probabilities."""
        actor = self.agent.actor
        action: Tensor = (actor.relaxed if self.agent.scaler.choices else actor.act)(features)
        return action.where(self._known.to(action.device), action.detach())

    def forward(self, batch: Starts, with_actor: bool) -> Terms:
        simulator, starts = self._simulator, batch.rows.view(self._members, -1)
        horizon, left = self._horizon if self._known.any() else 1, simulator.steps_left(starts)
        frames = simulator.run(
            AgentController(self.agent, self._act), starts, horizon, encoded=True
        )
        run, steps = simulator.scored(frames, left), left.clamp_max(horizon).sum()
        penalties = _STRAYING * (simulator.outside(run.frames) - _ROOM).relu().sum(-1)
        penalties = penalties + self.agent.scaler.penalty(run.frames[..., : simulator.log.readings])
        reward = (run.rewards.sum() / steps).float()
        penalty = (run.weights.detach() * penalties).sum() / steps
        return {
            "loss_actor": penalty - (reward - simulator.best_reward) / self._typical_cost,
            "simulated_reward": reward,
            "penalty": penalty,
        }


def make_loss(job: Job[FinetuneBPTT]) -> BPTTLoss:
    return BPTTLoss(job)
