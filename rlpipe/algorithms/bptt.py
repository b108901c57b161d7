"""Backpropagation through time: the actor follows the gradient of its simulated return.

    L(θ) = −E[ mean_t (r(s_t, π_θ(s_t)) − penalties) ],    s_t+1 = model(s_t, π_θ(s_t)) + ε_t

Rollouts start from logged histories, and ε is the model's own residual in the rows that follow.
A choice is drawn, and passes on the gradient of its probabilities. That sees only one step of its
effect, so with a `min_hold` it takes the score function instead, against a twin rollout's costs.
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

_VARIANTS = 8
_FORGETS = 4
"""A choice is blamed for the costs of about one in so many steps of a rollout."""
_ROOM, _STRAYING = 0.05, 5.0
"""Beyond this share of its logged range, a value costs so many typical costs for each range."""


class Starts(NamedTuple):
    rows: Tensor
    """Of the log, at which rollouts begin."""


def with_margins(simulator: Simulator, margin: float) -> Simulator:
    """Members whose actions are up to `margin` stronger or weaker, and in half of them later."""
    members = -(-_VARIANTS // simulator.dynamics.members) * list(range(simulator.dynamics.members))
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
        actor, parts = self.agent.actor, self.agent.header.action.parts
        self._holds = any(part.values and part.min_hold > 1 for part in parts)
        networks = {"actor": actor}
        if getattr(actor, "amounts", None):
            networks = {"actor": actor.amounts, "choices": actor.body}
        for name, network in networks.items():
            self.learns(name, network, "cosine")
            self.groups[name].clip_norm = 0.3
            if network is not feedback_of(self.agent):
                # It is no mere correction, so steps that suit one would undo it.
                self.groups[name].learning_rate = settings.learning_rate / 5
        for parameter in actor.parameters():
            # A formula such as sqrt(x) has no slope at some points that a rollout may meet.
            parameter.register_hook(lambda slope: slope.nan_to_num(0, 0, 0))

    def source(self, metrics: Metrics) -> BatchSource:
        rows = self._simulator.starting_rows()
        count = -(-self.job.settings.batch_size // self._members) * self._members

        def sample(update: int, frames: int) -> Starts:
            random = torch.Generator().manual_seed(self.job.seed_for(f"plays {update}"))
            return Starts(rows[torch.randint(len(rows), (count,), generator=random)])

        return BatchSource(make_ticks(self.job), sample)

    def forward(self, batch: Starts, with_actor: bool) -> Terms:
        simulator, actor, choices = self._simulator, self.agent.actor, self.agent.scaler.choices
        starts, seen = batch.rows.view(self._members, -1), []
        if self._holds:
            starts = starts[:, ::2].repeat(1, 2)
        draw = actor.tried if self._holds else actor.relaxed if choices else actor.act

        def act(features: Tensor) -> Tensor:
            seen.append(features.detach())
            action: Tensor = draw(features)
            return action.where(self._known.to(action.device), action.detach())

        horizon, left = self._horizon if self._known.any() else 1, simulator.steps_left(starts)
        frames = simulator.run(AgentController(self.agent, act), starts, horizon, encoded=True)
        run, steps = simulator.scored(frames, left), left.clamp_max(horizon).sum()
        penalties = _STRAYING * (simulator.outside(run.frames) - _ROOM).relu().sum(-1)
        penalties = penalties + self.agent.scaler.penalty(run.frames[..., : simulator.log.readings])
        penalties = run.weights.detach() * penalties
        costs = (simulator.best_reward - run.rewards).float() / self._typical_cost + penalties
        cost, blame = costs.sum() / steps, torch.zeros(())
        if self._holds:
            blame = self._blame(torch.stack(seen, 1), run.frames[..., -choices:], costs) / steps
        terms = {"loss_actor": cost, "loss_choices": blame}
        terms = terms if "choices" in self.groups else {"loss_actor": cost + blame}
        reward = (run.rewards.sum() / steps).float()
        return terms | {"simulated_reward": reward, "penalty": penalties.sum() / steps}

    def _blame(self, features: Tensor, chosen: Tensor, costs: Tensor) -> Tensor:
        """Each draw's log-probability, times the cost that followed beyond its twin rollout's."""
        beyond = (costs - costs.roll(costs.shape[1] // 2, 1)).detach()
        steps = torch.arange(costs.shape[-1])
        later = steps[:, None] - steps
        followed = beyond @ ((-_FORGETS * later.abs() / len(steps)).exp()).tril()
        log_probs = self.agent.actor.log_probs(features.flatten(0, 1)).cpu().view_as(chosen)
        taught = chosen.detach() * self._known[-chosen.shape[-1] :]
        return torch.sum((log_probs * taught).sum(-1) * followed)


def make_loss(job: Job[FinetuneBPTT]) -> BPTTLoss:
    return BPTTLoss(job)
