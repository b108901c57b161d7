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
from rlpipe.algorithms.soft_actor import SoftActorLoss
from rlpipe.config.guard import LARGEST_RADIUS, GuardSettings
from rlpipe.training.experience.driver import Episode
from rlpipe.training.hooks.base import Hook

_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.05, 0.5
_LEVEL_RISES, _LEVEL_FALLS = 0.5, 0.2
_FEWEST_MISSES, _MOST_MISSES = 4, 12
_FEWEST_LOGGED_EPISODES = 4
_MOST_EVALUATIONS = 3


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

    A trial lasts until each copy of the environment has played a whole episode with it. One that
    beats the recent level of returns is examined without noise, and becomes the anchor if it does
    better then too. Noise can help or harm, so episodes with and without it each have a level of
    their own.
    """

    saved = ("dipped", "published", "returns", "began", "played")

    def __init__(self, loss: SoftActorLoss, anchor: Anchor, average: nn.Module) -> None:
        """Trials are copies of `average`."""
        job = loss.job
        logged = job.dataset.episodes["return"].tolist() if job.dataset else []
        self._copies: int = job.settings.envs
        self.noisy, self.noiseless = (ReturnBaseline.of(logged, self._copies) for _ in range(2))
        self.dipped = False
        self.published = False
        self.returns: list[float] = []
        self.began = 0
        """The frame from which the present trial collects."""
        self.played: list[int] = []
        """The copies whose episode is among `returns`."""
        self.evaluation_returns: list[float] = []
        """Those so far of the policy that plays without noise."""
        self._loss, self._anchor, self._average = loss, anchor, average
        self._settings: GuardSettings = job.settings.guard
        self._first_log_alpha = loss.log_alpha.item()

    def episode_end(self, episode: Episode) -> None:
        # A copy's first alone, or the trial would be judged by its shortest episodes.
        if episode.start >= self.began and episode.copy not in self.played:
            self.returns.append(episode.total - episode.penalty)
            self.played.append(episode.copy)

    @torch.no_grad()
    def post_updates(self) -> None:
        self._anchor.bound_weight()
        # A held actor may never reach its target entropy, and α would grow without end.
        self._loss.log_alpha.clamp_(max=self._first_log_alpha)
        if len(self.returns) >= self._copies:
            self._judge(fmean(self.returns))
            self.returns, self.played, self.began = [], [], self.trainer.collected_frames
            if not self._anchor.examined:
                _copy(self._anchor.trial, self._average)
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
        self.evaluation_returns.append(total)
        lead = sum(map(self.noiseless.gain, self.evaluation_returns))
        if -0.5 < lead < 1 and len(self.evaluation_returns) < _MOST_EVALUATIONS:
            return
        if lead > 0:
            _copy(anchor.actor, anchor.trial)
            self.published = True
        self.noiseless.follow(fmean(self.evaluation_returns))
        self.evaluation_returns, anchor.examined = [], False

    def _step_back(self) -> None:
        anchor = self._anchor
        # From the distance really reached, since the radius may have grown far beyond it.
        anchor.radius.copy_(anchor.radius.minimum(anchor.distance) * self._settings.tighten)
        anchor.reset_weight()
        for network in (self._loss.agent.actor, self._average, anchor.trial):
            _copy(network, anchor.actor)
        self.evaluation_returns, anchor.examined = [], True

    def state_dict(self) -> dict[str, Any]:
        levels = {"noisy": asdict(self.noisy), "noiseless": asdict(self.noiseless)}
        return super().state_dict() | levels | {"exams": self.evaluation_returns}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.evaluation_returns = state_dict["exams"]
        self.noisy, self.noiseless = (
            ReturnBaseline(**state_dict["noisy"]),
            ReturnBaseline(**state_dict["noiseless"]),
        )


def _same(network: nn.Module, other: nn.Module) -> bool:
    return all(map(torch.equal, network.parameters(), other.parameters()))


def _copy(network: nn.Module, source: nn.Module) -> None:
    network.load_state_dict(source.state_dict())
