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


class Anchor(nn.Module):
    """Holds an actor within a radius of a proven one, with a weight λ that finds its own size."""

    radius: Tensor

    def __init__(self, actor: Actor, radius: float) -> None:
        super().__init__()
        self.actor = frozen_copy(actor)
        self.log_weight = nn.Parameter(torch.tensor(math.log(100.0)))
        self.register_buffer("radius", torch.tensor(radius))
        self.part = Part([self.log_weight], learning_rate=0.02)

    def forward(self, observation: Tensor, action: Tensor) -> tuple[Tensor, Terms]:
        """The actor's penalty, λ E[(π(s) − π_anchor(s))²], and the term that tunes λ."""
        with torch.no_grad():
            anchored = self.actor.act(observation)
        squared = nn.functional.mse_loss(action, anchored)
        distance = squared.detach().sqrt()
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
    saved = ("level", "spread", "returns")

    def __init__(
        self, trainer: Trainer, anchor: Anchor, settings: GuardSettings, spread: float
    ) -> None:
        super().__init__(trainer)
        self._anchor = anchor
        self._settings = settings
        self.level: float | None = None
        self.spread = spread
        self.returns: list[float] = []

    def saw_episode(self, total: float, length: int) -> None:
        self.returns.append(total)

    @torch.no_grad()
    def __call__(self) -> None:
        self._anchor.log_weight.clamp_(math.log(1e-2), math.log(1e3))
        loss = self.trainer.loss_module
        while self.returns:
            total = self.returns.pop(0)
            if self.level is None:
                self.level = total
            if total < self.level - self.spread:
                self._anchor.radius.mul_(self._settings.tighten)
                loss.agent.actor.load_state_dict(loss.policy.state_dict())
            else:
                self._anchor.radius.mul_(self._settings.loosen)
                if total > self.level:
                    self._anchor.actor.load_state_dict(loss.policy.state_dict())
            self._anchor.radius.clamp_(0.02, 2.0)
            self.level += 0.2 * (total - self.level)
