"""Fine-tuning that keeps what was learned: an anchor for the actor, steered by real returns."""

import math
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.config.guard import GuardSettings
from rlpipe.data.dataset import Dataset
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
_LEVEL_RISES, _LEVEL_FALLS = 0.5, 0.2
_OPENINGS, _OPENINGS_AN_UPDATE = 8192, 128


def openings(dataset: Dataset, gamma: float, seed: int) -> Tensor:
    """Raw observations, from step t of the log's episodes with a chance that falls as γ^t.

    Every episode must pass through its first states, yet in long ones they are few. Unwatched,
    they take the largest changes, and a walker then falls before it has found its gait.
    """
    random = np.random.default_rng(seed)
    episodes = random.choice(dataset.episodes, _OPENINGS)
    steps = (random.geometric(1 - gamma, _OPENINGS) - 1) % episodes["length"]
    return torch.tensor(dataset.table[episodes["start"] + steps][:, dataset.layout.observation])


class Anchor(nn.Module):
    """Holds an actor within a radius of a proven one, with a weight λ that finds its own size."""

    openings: Tensor | None
    radius: Tensor
    distance: Tensor
    """In the latest update."""
    trial: Actor
    """What collects. It does not change during an episode."""
    proven: Actor
    """What is scored and published: the last anchor that also held without noise."""

    def __init__(self, actor: Actor, radius: float, openings: Tensor | None) -> None:
        """`openings` are scaled observations that are held besides each batch's."""
        super().__init__()
        self.register_buffer("openings", openings, persistent=False)
        self.actor, self.trial, self.proven = (frozen_copy(actor) for _ in range(3))
        self.log_weight = nn.Parameter(torch.tensor(_FIRST_LOG_WEIGHT))
        self.register_buffer("radius", torch.tensor(radius))
        self.register_buffer("distance", torch.tensor(radius))
        self.examined = False
        """Whether the trial is of the anchor, acting as it would if it were published."""
        self.part = Part([self.log_weight], learning_rate=0.02)

    def get_extra_state(self) -> bool:
        return self.examined

    def set_extra_state(self, state: bool) -> None:
        self.examined = state

    def collect(self, state: Tensor, random: np.random.Generator) -> Tensor:
        return self.trial.act(state) if self.examined else self.trial.explore(state, random)

    def forward(
        self, actor: Actor, observation: Tensor, mean: Tensor, log_std: Tensor
    ) -> tuple[Tensor, Terms]:
        """The actor's penalty, λ E[(a − a_anchor)²], and the term that tunes λ."""
        squared = held = self._apart(observation, mean, log_std)
        if self.openings is not None:
            rows = torch.randint(len(self.openings), (_OPENINGS_AN_UPDATE,), device=mean.device)
            held = held + self._apart(self.openings[rows], *actor(self.openings[rows]))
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
        return weight * held, terms

    def _apart(self, observation: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
        """Both actions are drawn with the same noise, so that the spread is held as well."""
        noise = torch.randn_like(mean)
        with torch.no_grad():
            centre, log_spread = self.actor(observation)
            anchored = torch.addcmul(centre, noise, log_spread.exp()).tanh()
        return nn.functional.mse_loss(torch.addcmul(mean, noise, log_std.exp()).tanh(), anchored)


class Guard(Hook):
    """Puts one frozen policy at a time on trial, so that a return is evidence about that policy.

    A trial lasts an episode for each copy of the environment. One that beats the recent level
    of returns becomes the anchor, and plays again without noise before it is published.
    """

    saved = ("level", "dipped", "falls", "returns")

    def __init__(
        self, trainer: Trainer, anchor: Anchor, settings: GuardSettings, spread: float, copies: int
    ) -> None:
        """`spread` is the standard deviation of the log's returns."""
        super().__init__(trainer)
        self.level: float | None = None
        self.dipped = False
        self.falls = 0
        self.returns: list[float] = []
        self._anchor = anchor
        self._settings = settings
        self._spread = spread / math.sqrt(copies)
        self._copies = copies
        self._first_log_alpha = trainer.loss_module.log_alpha.item()

    def register(self, trainer: Trainer, name: str) -> None:
        trainer.register_module(name, self)
        trainer.before_points.append(self)

    def saw_episode(self, total: float, length: int) -> None:
        self.returns.append(total)

    @torch.no_grad()
    def __call__(self) -> None:
        self._anchor.log_weight.clamp_(*_LOG_WEIGHT_RANGE)
        # A held actor may never reach its target entropy, and α would grow without end.
        self.trainer.loss_module.log_alpha.clamp_(max=self._first_log_alpha)
        if len(self.returns) >= self._copies:
            self._judge(fmean(self.returns))
            self.returns = []
            if not self._anchor.examined:
                _copy(self._anchor.trial, self.trainer.loss_module.average)

    def _judge(self, total: float) -> None:
        anchor, level = self._anchor, total if self.level is None else self.level
        tolerance = max(self._spread, _LEAST_TOLERANCE * abs(level))
        dipped = total < level - tolerance
        examined, anchor.examined = anchor.examined, False
        # Luck alone gives a dip in one episode of six, so it takes a deep one or two in a row.
        if dipped and (self.dipped or total < level - 2 * tolerance):
            self._step_back(anchor_fell=examined or self.falls > 0)
        elif not dipped:
            self.falls = 0
            anchor.radius.mul_(self._settings.loosen)
            if examined:
                _copy(anchor.proven, anchor.trial)
            elif total > level:
                _copy(anchor.actor, anchor.trial)
                anchor.examined = True
        self.dipped = dipped
        anchor.radius.clamp_(min(_LEAST_RADIUS, self._settings.radius), _WHOLE_RANGE)
        if not examined:  # The level is that of episodes with noise.
            # A fall counts only up to the tolerance, or a few would become the new normal.
            change = max(total - level, -tolerance)
            self.level = level + (_LEVEL_RISES if change > 0 else _LEVEL_FALLS) * change

    def _step_back(self, anchor_fell: bool) -> None:
        anchor, loss = self._anchor, self.trainer.loss_module
        self.falls += 1
        if anchor_fell:
            _copy(anchor.actor, anchor.proven)
        else:
            # From the distance really reached, since the radius may have grown far beyond it.
            anchor.radius.copy_(anchor.radius.minimum(anchor.distance) * self._settings.tighten)
        anchor.log_weight.fill_(_FIRST_LOG_WEIGHT)
        _copy(loss.agent.actor, anchor.actor)
        _copy(loss.average, anchor.actor)


def _copy(network: nn.Module, source: nn.Module) -> None:
    network.load_state_dict(source.state_dict())
