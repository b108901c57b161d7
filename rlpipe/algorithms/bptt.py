"""Backpropagation through time: the actor follows the gradient of its simulated return.

    L(θ) = −E[ mean_t (r(s_t, π_θ(s_t)) − penalties) ],    s_t+1 = model(s_t, π_θ(s_t)) + ε_t

Rollouts start from logged histories, and ε is the model's own residual in the rows that follow.
A choice is drawn, and passes on the gradient of its probabilities. That sees only one step of its
effect, so with a `min_hold` it takes the score function instead, against a twin rollout's costs.
"""

import logging
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlpipe.config.simulator import FinetuneBPTT
from rlpipe.plant.controllers.clone import feedback_of
from rlpipe.plant.controllers.simple import AgentController
from rlpipe.plant.description import Description
from rlpipe.plant.objective import Objective
from rlpipe.plant.stored import Fitted
from rlpipe.policy.agent import Agent, frozen_copy, load_agent
from rlpipe.policy.feedback import TunedActor
from rlpipe.policy.networks import Actor
from rlpipe.training.experience.driver import BatchSource
from rlpipe.training.experience.sources import make_ticks
from rlpipe.training.hooks.usual import NothingToLearn
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms
from rlpipe.training.metrics import Metrics
from rlpipe.training.trainer import Hook

logger = logging.getLogger(__name__)

_COMPARED_ROLLOUTS, _LEAST_SLOPE = 256, 0.2
_CHECKED_EVERY, _BACKOFF = 100, 0.4
_DAY, _DAYS = 86_400, range(12, 289)
_FORGETS = 4
"""A choice is blamed for the costs of about one in so many steps of a rollout."""


class Starts(NamedTuple):
    rows: Tensor
    """Of the log, at which rollouts begin."""


def _horizon(settings: FinetuneBPTT, described: Description) -> tuple[int, float]:
    """The steps of a rollout, and how many of them teach the actor.

    What is stored by night pays by day. Actions near the end would see only its cost.
    """
    day = round(_DAY / (described.period or 1))
    if settings.horizon != "auto":
        return settings.horizon, math.inf
    if described.roles.pairs or not described.roles.loads or day not in _DAYS:
        return described.horizon, math.inf
    return day + max(3 * day // 4, described.horizon), day


def _unsaturated(actor: Actor, features: Tensor) -> Tensor:
    """A schedule's clone rests on its bounds, where its tanh has no slope to leave them by."""
    mean: Tensor = actor(features)[0]
    return mean.tanh() + _LEAST_SLOPE * (mean - mean.detach())


class BPTTLoss(Loss):
    batch_type = Starts

    def __init__(self, job: Job[FinetuneBPTT]) -> None:
        super().__init__(job)
        assert job.simulator is not None
        assert job.dataset is not None
        fitted, settings = Fitted.load(job.simulator, job.dataset), job.settings
        described = fitted.description
        entries = range(self.agent.header.spaces.action.size)
        self._known = torch.tensor([described.knows(entry) for entry in entries])
        self._inner_loops = described.training.hinged
        horizon, self._taught = _horizon(settings, described)
        on_pid = isinstance(self.agent.actor, TunedActor)
        margins = described.margins if on_pid else described.clone_bears
        simulator, baseline = fitted.for_training, load_agent(fitted.baseline)
        self._objective = Objective(simulator, baseline, horizon, settings.margin, margins)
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
            self.groups[name].learning_rate = settings.learning_rate * self._share(name, network)
        for parameter in actor.parameters():
            # A formula such as sqrt(x) has no slope at some points that a rollout may meet.
            parameter.register_hook(lambda slope: slope.nan_to_num(0, 0, 0))

    def _share(self, name: str, network: nn.Module) -> float:
        """Of the learning rate. Steps that suit a sluggish clone's correction would undo others."""
        if network is feedback_of(self.agent):
            return 0.4 if isinstance(network, TunedActor) else 1
        return 2 / 3 if name == "actor" and self.job.from_a_clone else 0.2

    def source(self, metrics: Metrics) -> BatchSource:
        def sample(update: int, frames: int) -> Starts:
            seed = self.job.seed_for(f"plays {update}")
            return Starts(self._objective.starts(self.job.settings.batch_size, seed).flatten())

        return BatchSource(make_ticks(self.job), sample)

    def forward(self, batch: Starts, with_actor: bool) -> Terms:
        actor, choices = self.agent.actor, self.agent.scaler.choices
        starts, seen = batch.rows.view(self._objective.simulator.dynamics.members, -1), []
        if self._holds:
            starts = starts[:, ::2].repeat(1, 2)
        draw = actor.tried if self._holds else actor.relaxed if choices else actor.act
        draw = partial(_unsaturated, actor) if self._inner_loops and type(actor) is Actor else draw

        def act(features: Tensor) -> Tensor:
            seen.append(features.detach())
            with torch.set_grad_enabled(len(seen) <= self._taught):
                action: Tensor = draw(features)
            return action.where(self._known.to(action.device), action.detach())

        costs = self._objective(AgentController(self.agent, act), starts)
        cost, blame = costs.total, torch.zeros(())
        if self._holds:
            blame = self._blame(torch.stack(seen, 1), costs.run.frames[..., -choices:], costs.each)
        terms = {"loss_actor": cost, "loss_choices": blame}
        terms = terms if "choices" in self.groups else {"loss_actor": cost + blame}
        return terms | {"simulated_reward": costs.reward, "penalty": costs.penalty}

    @torch.no_grad()
    def cost_of(self, agent: Agent) -> float:
        """Of its deterministic actions, on rollouts that are always the same."""
        starts = self._objective.starts(_COMPARED_ROLLOUTS, self.job.seed_for("comparison"))
        return float(self._objective(AgentController(agent, agent.actor.act), starts).total)

    def hooks(self) -> dict[str, Hook]:
        return {"no worse": _NoWorse(self)} if self._known.any() else {"unknown": NothingToLearn()}

    def _blame(self, features: Tensor, chosen: Tensor, costs: Tensor) -> Tensor:
        """Each draw's log-probability, times the cost that followed beyond its twin rollout's."""
        beyond = (costs - costs.roll(costs.shape[1] // 2, 1)).detach()
        steps = torch.arange(costs.shape[-1])
        later = steps[:, None] - steps
        followed = beyond @ ((-_FORGETS * later.abs() / len(steps)).exp()).tril()
        log_probs = self.agent.actor.log_probs(features.flatten(0, 1)).cpu().view_as(chosen)
        taught = chosen.detach() * self._known[-chosen.shape[-1] :]
        return torch.sum((log_probs * taught).sum(-1) * followed)


class _NoWorse(Hook):
    """Goes back to the start whenever the policy is worse than that in its own simulator."""

    saved = ("previous",)

    def __init__(self, loss: BPTTLoss) -> None:
        self.previous = 0
        self._loss, self._start = loss, frozen_copy(loss.agent)

    def _is_worse(self) -> bool:
        return self._loss.cost_of(self._loss.agent) > self._loss.cost_of(self._start)

    def post_updates(self) -> None:
        """Once a step has made the loop unstable, gradients explode and show no way back."""
        trainer = self.trainer
        if trainer.finished or not self.point_is_due(self.previous, _CHECKED_EVERY):
            return
        self.previous = trainer.collected_frames
        if self._is_worse():
            self._loss.agent.load_state_dict(self._start.state_dict())
            for group in trainer.optimizer.param_groups:
                group["lr"] *= _BACKOFF

    def save_policy(self, path: Path) -> bool:
        if not (self.trainer.finished and self._is_worse()):
            return False
        self._loss.save(path, self._start.state_dict(), 0)
        self.trainer.warnings.append(
            "Training did not improve on its start in the simulator, so the policy is that start."
        )
        return True


def make_loss(job: Job[FinetuneBPTT]) -> BPTTLoss:
    return BPTTLoss(job)
