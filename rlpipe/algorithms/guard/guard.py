"""Fine-tuning that keeps what was learned: real returns steer the actor's anchor."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from torch import nn

from rlpipe.algorithms.guard.anchor import Anchor
from rlpipe.config.guard import LARGEST_RADIUS, GuardSettings
from rlpipe.training.hooks.base import Hook
from rlpipe.training.trainer import Trainer

_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.05, 0.5
_LEVEL_RISES, _LEVEL_FALLS = 0.5, 0.2
_FEWEST_MISSES, _MOST_MISSES = 4, 12
_FEWEST_LOGGED_EPISODES = 4
_MOST_EXAMS = 3


@dataclass
class ReturnBaseline:
    """What returns have been lately, and how far luck alone moves them."""

    logged_spread: float
    """The standard deviation of the log's returns."""
    logged_share: float = _MOST_TOLERANCE
    """That as a share of their mean."""
    value: float | None = None
    misses: list[float] = field(default_factory=list)
    """How far the latest returns lay from the level."""

    @classmethod
    def of(cls, returns: Sequence[float], copies: int) -> "ReturnBaseline":
        """For means of `copies` episodes, from the log's returns."""
        if len(returns) < _FEWEST_LOGGED_EPISODES:
            return cls(0.0)
        spread = float(np.std(returns)) / math.sqrt(copies)
        return cls(spread, min(spread / (abs(fmean(returns)) or 1e-12), _MOST_TOLERANCE))

    @property
    def tolerance(self) -> float:
        """The log's spread, as far as our own returns bear it out.

        A log of many controllers overstates luck, and one of a poor controller understates it.
        It grows only in step with the level, or frequent falls would come to pass for luck.
        """
        spread, size = self.logged_spread, abs(self.value or 0)
        if len(self.misses) >= _FEWEST_MISSES:
            least = min(1.5 * median(self.misses), self.logged_share * size)
            most = 2 * math.sqrt(fmean(miss**2 for miss in self.misses))
            spread = min(max(spread, least), most)
        return max(spread, _LEAST_TOLERANCE * size)

    def gain(self, total: float) -> float:
        """How many tolerances above the level a return lies."""
        return 0.0 if self.value is None else (total - self.value) / max(self.tolerance, 1e-12)

    def follow(self, total: float) -> None:
        if self.value is None:
            self.value = total
            return
        # A fall counts only up to the tolerance, or a few would become the new normal.
        change = max(total - self.value, -self.tolerance)
        self.misses = [*self.misses, abs(total - self.value)][-_MOST_MISSES:]
        self.value += (_LEVEL_RISES if change > 0 else _LEVEL_FALLS) * change


class Guard(Hook):
    """Puts one frozen policy at a time on trial, so that a return is evidence about that policy.

    A trial lasts an episode for each copy of the environment. One that beats the recent level
    of returns is examined without noise, and becomes the anchor if it does better then too. Noise
    can help or harm, so episodes with and without it each have a level of their own.
    """

    saved = ("dipped", "published", "returns", "exams")

    def __init__(
        self,
        trainer: Trainer,
        anchor: Anchor,
        settings: GuardSettings,
        logged_returns: Sequence[float],
        copies: int,
    ) -> None:
        super().__init__(trainer)
        self.noisy, self.noiseless = (ReturnBaseline.of(logged_returns, copies) for _ in range(2))
        self.dipped = False
        self.published = False
        self.returns: list[float] = []
        self.exams: list[float] = []
        """The returns so far of the policy that is being examined."""
        self._anchor = anchor
        self._settings = settings
        self._copies = copies
        self._first_log_alpha = trainer.loss_module.log_alpha.item()

    def register(self, trainer: Trainer, name: str) -> None:
        trainer.register_module(name, self)
        trainer.before_points.append(self)

    def saw_episode(self, total: float, length: int) -> None:
        self.returns.append(total)

    @torch.no_grad()
    def __call__(self) -> None:
        self._anchor.bound_weight()
        # A held actor may never reach its target entropy, and α would grow without end.
        self.trainer.loss_module.log_alpha.clamp_(max=self._first_log_alpha)
        if len(self.returns) >= self._copies:
            self._judge(fmean(self.returns))
            self.returns = []
            if not self._anchor.examined:
                _copy(self._anchor.trial, self.trainer.loss_module.average)
        if self.trainer.finished and not self.published:
            self.trainer.warnings.append(
                "The guard saw no new policy prove itself, so the result acts as the start did. "
                "That takes four episodes at least: raise `finetune.frames`, shorten episodes "
                "with `env.max_episode_steps`, or set `finetune.guard: null`."
            )

    def _judge(self, total: float) -> None:
        anchor, new = self._anchor, not _same(self._anchor.trial, self._anchor.actor)
        level = self.noiseless if anchor.examined else self.noisy
        gain = level.gain(total)
        if anchor.examined and new:
            self._examine(total)
        else:
            level.follow(total)
            anchor.examined = new and gain > 0
        dipped = gain < -1
        # Luck alone gives a dip in one episode of six, so it takes a deep one or two in a row.
        if new and dipped and (self.dipped or gain < -2):
            self._step_back()
        elif not dipped:
            anchor.radius.mul_(self._settings.loosen)
        self.dipped = dipped
        anchor.radius.clamp_(self._settings.radius, LARGEST_RADIUS)

    def _examine(self, total: float) -> None:
        """A clear lead settles it at once. A small one may hide rare falls, so it must last."""
        anchor = self._anchor
        self.exams.append(total)
        lead = sum(map(self.noiseless.gain, self.exams))
        if -0.5 < lead < 1 and len(self.exams) < _MOST_EXAMS:
            return
        if lead > 0:
            _copy(anchor.actor, anchor.trial)
            self.published = True
        self.noiseless.follow(fmean(self.exams))
        self.exams, anchor.examined = [], False

    def _step_back(self) -> None:
        anchor, loss = self._anchor, self.trainer.loss_module
        # From the distance really reached, since the radius may have grown far beyond it.
        anchor.radius.copy_(anchor.radius.minimum(anchor.distance) * self._settings.tighten)
        anchor.reset_weight()
        for network in (loss.agent.actor, loss.average, anchor.trial):
            _copy(network, anchor.actor)
        self.exams, anchor.examined = [], True

    def state_dict(self) -> dict[str, Any]:
        levels = {"noisy": asdict(self.noisy), "noiseless": asdict(self.noiseless)}
        return super().state_dict() | levels

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.noisy, self.noiseless = (
            ReturnBaseline(**state_dict["noisy"]),
            ReturnBaseline(**state_dict["noiseless"]),
        )


def _same(network: nn.Module, other: nn.Module) -> bool:
    return all(map(torch.equal, network.parameters(), other.parameters()))


def _copy(network: nn.Module, source: nn.Module) -> None:
    network.load_state_dict(source.state_dict())
