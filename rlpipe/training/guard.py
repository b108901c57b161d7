"""Fine-tuning that keeps what was learned: an anchor for the actor, steered by real returns."""

import math

import torch
from torch import Tensor, nn

from rlpipe.config.guard import GuardSettings
from rlpipe.policy.agent import frozen_copy
from rlpipe.policy.networks import Actor
from rlpipe.training.hooks import Hook
from rlpipe.training.loss import Part, Terms
from rlpipe.training.trainer import Trainer

_FIRST_LOG_WEIGHT = math.log(100)
_LOG_WEIGHT_RANGE = (math.log(0.01), math.log(1000))
_LEAST_RADIUS = 0.02
_WHOLE_RANGE = 2.0
_LEAST_TOLERANCE = 0.05
_LEVEL_RATE = 0.2


class Anchor(nn.Module):
    """Holds an actor within a radius of a proven one, with a weight λ that finds its own size."""

    radius: Tensor
    distance: Tensor
    """In the latest update."""

    def __init__(self, actor: Actor, radius: float) -> None:
        super().__init__()
        self.actor = frozen_copy(actor)
        self.log_weight = nn.Parameter(torch.tensor(_FIRST_LOG_WEIGHT))
        self.register_buffer("radius", torch.tensor(radius))
        self.register_buffer("distance", torch.tensor(radius))
        self.part = Part([self.log_weight], learning_rate=0.02)

    def forward(self, observation: Tensor, action: Tensor) -> tuple[Tensor, Terms]:
        """The actor's penalty, λ E[(π(s) − π_anchor(s))²], and the term that tunes λ."""
        with torch.no_grad():
            anchored = self.actor.act(observation)
        squared = nn.functional.mse_loss(action, anchored)
        distance = squared.detach().sqrt()
        self.distance.copy_(distance)
        excess = (distance / self.radius - 1).clamp(-1, 1)
        weight = self.log_weight.detach().exp()
        terms = {
            "loss_anchor": -self.log_weight * excess,
            "anchor_distance": distance,
            "anchor_radius": self.radius,
            "anchor_weight": weight,
        }
        return weight * squared, terms


class Guard(Hook):
    """Judges each collected episode against the recent level of returns.

    The actor collects, and its running average is the policy. So a fall shows in the actor's
    episodes before much of its cause has reached the policy.
    """

    saved = ("level", "falls")

    def __init__(
        self, trainer: Trainer, anchor: Anchor, settings: GuardSettings, spread: float
    ) -> None:
        """`spread` is the standard deviation of the log's returns."""
        super().__init__(trainer)
        self.level: float | None = None
        self.falls = 0
        self._anchor = anchor
        self._settings = settings
        self._spread = spread
        self._returns: list[float] = []

    def saw_episode(self, total: float, length: int) -> None:
        self._returns.append(total)

    @torch.no_grad()
    def __call__(self) -> None:
        self._anchor.log_weight.clamp_(*_LOG_WEIGHT_RANGE)
        while self._returns:
            self._judge(self._returns.pop(0))

    def _judge(self, total: float) -> None:
        anchor, level = self._anchor, total if self.level is None else self.level
        tolerance = max(self._spread, _LEAST_TOLERANCE * abs(level))
        if total < level - tolerance:
            self._step_back()
        else:
            self.falls = 0
            anchor.radius.mul_(self._settings.loosen)
            if total > level:
                anchor.actor.load_state_dict(self.trainer.loss_module.policy.state_dict())
        anchor.radius.clamp_(min(_LEAST_RADIUS, self._settings.radius), _WHOLE_RANGE)
        # A fall counts only up to the tolerance, or a few of them would become the new normal.
        self.level = level + _LEVEL_RATE * max(total - level, -tolerance)

    def _step_back(self) -> None:
        anchor, loss = self._anchor, self.trainer.loss_module
        # From the distance really reached, since the radius may have grown far beyond it.
        anchor.radius.copy_(anchor.radius.minimum(anchor.distance) * self._settings.tighten)
        anchor.log_weight.fill_(_FIRST_LOG_WEIGHT)
        self.falls += 1
        if self.falls > 1:
            loss.policy.load_state_dict(anchor.actor.state_dict())
        loss.agent.actor.load_state_dict(loss.policy.state_dict())
