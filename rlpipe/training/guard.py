"""Fine-tuning that keeps what was learned: real returns steer the actor's anchor."""

import math
from dataclasses import asdict, dataclass, field
from statistics import fmean, median
from typing import Any

import torch
from torch import nn

from rlpipe.config.guard import GuardSettings
from rlpipe.training.anchor import Anchor
from rlpipe.training.hooks import Hook
from rlpipe.training.trainer import Trainer

_LEAST_RADIUS = 0.02
_WHOLE_RANGE = 2.0
_LEAST_TOLERANCE = 0.05
_LEVEL_RISES, _LEVEL_FALLS = 0.5, 0.2
_FEWEST_MISSES, _MOST_MISSES = 4, 12


@dataclass
class Level:
    """What returns have been lately, and how far luck alone moves them."""

    logged_spread: float
    value: float | None = None
    misses: list[float] = field(default_factory=list)
    """How far the latest returns lay from the level."""

    @property
    def tolerance(self) -> float:
        """The log's spread, as far as our own returns bear it out.

        A log of many controllers overstates luck, and one of a poor controller understates it.
        The lower bound is a median, so that a few real falls do not pass for luck.
        """
        spread = self.logged_spread
        if len(self.misses) >= _FEWEST_MISSES:
            most = 2 * math.sqrt(fmean(miss**2 for miss in self.misses))
            spread = min(max(spread, 1.5 * median(self.misses)), most)
        return max(spread, _LEAST_TOLERANCE * abs(self.value or 0))

    def place(self, total: float) -> float:
        """Move towards a return, and tell how many tolerances above the level it lay."""
        if self.value is None:
            self.value = total
            return 0.0
        gain, tolerance = total - self.value, self.tolerance
        self.misses = [*self.misses, abs(gain)][-_MOST_MISSES:]
        # A fall counts only up to the tolerance, or a few would become the new normal.
        self.value += _LEVEL_RISES * gain if gain > 0 else _LEVEL_FALLS * max(gain, -tolerance)
        return gain / max(tolerance, 1e-12)


class Guard(Hook):
    """Puts one frozen policy at a time on trial, so that a return is evidence about that policy.

    A trial lasts an episode for each copy of the environment. One that beats the recent level
    of returns becomes the anchor, and plays again without noise before it is published. Noise
    can help or harm, so episodes with and without it each have a level of their own.
    """

    saved = ("dipped", "stepped_back", "published", "returns")

    def __init__(
        self, trainer: Trainer, anchor: Anchor, settings: GuardSettings, spread: float, copies: int
    ) -> None:
        """`spread` is the standard deviation of the log's returns."""
        super().__init__(trainer)
        self.noisy, self.noiseless = (Level(spread / math.sqrt(copies)) for _ in range(2))
        self.dipped = False
        self.stepped_back = False
        self.published = 0
        """How many policies, counting the one that it started from."""
        self.returns: list[float] = []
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
        if self.trainer.finished and self.published < 2:
            self.trainer.warnings.append(
                "The guard saw no new policy prove itself, so the result acts as the start did. "
                "That takes four episodes at least: raise `finetune.frames`, shorten episodes "
                "with `env.max_episode_steps`, or set `finetune.guard: null`."
            )

    def _judge(self, total: float) -> None:
        anchor = self._anchor
        examined, anchor.examined = anchor.examined, False
        gain = (self.noiseless if examined else self.noisy).place(total)
        dipped = gain < -1
        # Luck alone gives a dip in one episode of six, so it takes a deep one or two in a row.
        if dipped and (self.dipped or gain < -2):
            self._step_back(anchor_fell=examined or self.stepped_back)
        elif not dipped:
            self.stepped_back = False
            anchor.radius.mul_(self._settings.loosen)
            if examined:
                _copy(anchor.proven, anchor.trial)
                self.published += 1
            elif gain > 0 and not _same(anchor.trial, anchor.proven):
                _copy(anchor.actor, anchor.trial)
                anchor.examined = True
        self.dipped = dipped
        anchor.radius.clamp_(min(_LEAST_RADIUS, self._settings.radius), _WHOLE_RANGE)

    def _step_back(self, anchor_fell: bool) -> None:
        anchor, loss = self._anchor, self.trainer.loss_module
        self.stepped_back = True
        if anchor_fell:
            _copy(anchor.actor, anchor.proven)
        else:
            # From the distance really reached, since the radius may have grown far beyond it.
            anchor.radius.copy_(anchor.radius.minimum(anchor.distance) * self._settings.tighten)
        anchor.reset_weight()
        _copy(loss.agent.actor, anchor.actor)
        _copy(loss.average, anchor.actor)

    def state_dict(self) -> dict[str, Any]:
        levels = {"noisy": asdict(self.noisy), "noiseless": asdict(self.noiseless)}
        return super().state_dict() | levels

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.noisy, self.noiseless = Level(**state_dict["noisy"]), Level(**state_dict["noiseless"])


def _same(network: nn.Module, other: nn.Module) -> bool:
    return all(map(torch.equal, network.parameters(), other.parameters()))


def _copy(network: nn.Module, source: nn.Module) -> None:
    network.load_state_dict(source.state_dict())
