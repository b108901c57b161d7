"""Fine-tuning that keeps what was learned: returns steer a search, and a last test judges it."""

from statistics import fmean
from typing import Any, Literal, cast

import torch
from torch import nn

from rlpipe.algorithms.guard import evidence
from rlpipe.algorithms.guard.anchor import Anchor
from rlpipe.config.guard import LARGEST_RADIUS, GuardSettings
from rlpipe.policy.agent import frozen_copy
from rlpipe.training.experience.collector import Collector
from rlpipe.training.experience.driver import Episode
from rlpipe.training.hooks.base import Hook
from rlpipe.training.loss import Loss

Phase = Literal["start", "search", "test", "done"]
_TEST_SHARE, _FEWEST_TEST_EPISODES, _MOST_TEST_EPISODES = 0.15, 2, 30
"""Of the frames, for the start and again for the result."""
_WARY_SHARE, _WARY_EPISODES = 0.25, 5
"""Where episodes are long the result gets more, or it could fall often and never be seen to."""
_TRIAL_SHARE, _MOST_TRIAL_EPISODES = 1 / 30, 5
_RECENT_TRIALS = 4
_MOST_FALLS = 3
"""In a row. Then the recent returns were luck, and would otherwise stay the bar for ever."""


class Guard(Hook):
    """Lets one frozen policy collect at a time, so that a return is evidence about that policy.

    First the start plays without noise. Then trials play with noise, and the anchor moves to those
    that do well. Last, the anchor plays without noise. Those episodes had no part in choosing it,
    so a test of them against the start's has its stated error rate, however long the search was.
    They begin with the start's reset seeds, which takes the luck of the first state out.
    """

    saved = (
        *("phase", "began", "first", "round", "played", "trial", "seeds", "longest"),
        *("start", "start_seeds", "recent", "falls"),
    )

    def __init__(self, loss: Loss, anchor: Anchor, average: nn.Module) -> None:
        """Trials are copies of `average`."""
        self.phase: Phase = "start"
        self.began = 0
        """The frame from which the present policy collects."""
        self.first = 0
        """The number of its first episode."""
        self.round: list[float] = []
        self.played: list[int] = []
        """A round has one episode of each copy, or short episodes would count too often."""
        self.trial: list[float] = []
        """The present policy's returns, from whole rounds."""
        self.seeds: list[int | None] = []
        """Those of the trial's episodes, and then of the round's."""
        self.longest = 0
        self.start: list[float] = []
        self.start_seeds: list[int | None] = []
        self.recent: list[list[float]] = []
        """The returns of the latest trials that did not fall."""
        self.falls = 0
        self._actor, self._anchor, self._average = loss.agent.actor, anchor, average
        self._start = frozen_copy(anchor.actor)
        self._copies: int = loss.job.settings.envs
        self._frames: int = loss.job.settings.frames
        self._settings: GuardSettings = loss.job.settings.guard

    def episode_end(self, episode: Episode) -> None:
        self.longest = max(self.longest, episode.length)
        if episode.start >= self.began and episode.copy not in self.played:
            self.round.append(episode.total - episode.penalty)
            self.played.append(episode.copy)
            self.seeds.append(episode.seed)

    def repeated_seed(self, episode: int) -> int | None:
        place = episode - self.first
        repeats = self.phase == "test" and place < len(self.start_seeds)
        return self.start_seeds[place] if repeats else None

    @torch.no_grad()
    def post_updates(self) -> None:
        self._anchor.bound_weight()
        if len(self.round) >= self._copies:
            self.trial += self.round
            self.round, self.played = [], []
            self._after_round()
        if self.trainer.finished and self.phase != "done":
            self._decide()

    def _after_round(self) -> None:
        now, episodes = self.trainer.collected_frames, len(self.trial)
        spent = (now - self.began) / self._frames
        if self.phase == "start":
            if episodes >= (_FEWEST_TEST_EPISODES if spent >= _TEST_SHARE else _MOST_TEST_EPISODES):
                self.start, self.start_seeds = self.trial, self.seeds
                self._begin("search", self._anchor.actor)
        elif self.phase == "search":
            if self._frames - now - self.longest * self._copies < self._test_frames():
                self._steer()
                self._begin("test", self._anchor.actor)
            elif spent >= _TRIAL_SHARE or episodes >= _MOST_TRIAL_EPISODES:
                self._begin("search", self._steer())
        elif self._frames - now >= self._shortest_test and evidence.fell_in_test(*self._tested()):
            self._retreat()
            self._begin("test", self._anchor.actor)

    def _tested(self) -> tuple[list[float], list[float], list[float]]:
        """The test's gains over the start on the same seeds, its other returns, and the start's."""
        before = dict(zip(self.start_seeds, self.start, strict=True))
        played = list(zip(self.seeds, self.trial, strict=False))
        gains = [total - before[seed] for seed, total in played if seed in before]
        return gains, [total for seed, total in played if seed not in before], self.start

    @property
    def _shortest_test(self) -> int:
        # Episodes that other copies have under way when the test begins do not count.
        return _FEWEST_TEST_EPISODES * self.longest * self._copies

    def _test_frames(self) -> float:
        usual = min(_TEST_SHARE * self._frames, _MOST_TEST_EPISODES * self.longest)
        wary = min(_WARY_SHARE * self._frames, _WARY_EPISODES * self.longest)
        return max(self._shortest_test, usual, wary)

    def _retreat(self) -> None:
        """For an anchor that falls, and so was lucky in its trial: halfway back to the start."""
        pairs = zip(self._anchor.actor.parameters(), self._start.parameters(), strict=True)
        for weights, first in pairs:
            weights.lerp_(first, 0.5)

    def _begin(self, phase: Phase, policy: nn.Module) -> None:
        _copy(self._anchor.trial, policy)
        self._anchor.noiseless = phase != "search"
        self.phase, self.began, self.trial = phase, self.trainer.collected_frames, []
        self.first, self.seeds = cast(Collector, self.trainer.collector).begun, []

    def _steer(self) -> nn.Module:
        """Act on the trial that has ended. It gives the next one."""
        anchor, recent = self._anchor, [total for trial in self.recent for total in trial]
        if evidence.fell(self.trial, recent, self.start):
            if _same(anchor.trial, anchor.actor):
                self._retreat()
            # From the distance really reached, since the radius may have grown far beyond it.
            reached = anchor.radius.minimum(anchor.distance)
            anchor.radius.copy_((reached * self._settings.tighten).clamp_min(self._settings.radius))
            anchor.reset_weight()
            for network in (self._actor, self._average):
                _copy(network, anchor.actor)
            self.falls += 1
            if self.falls == _MOST_FALLS:
                self.recent = []
                return anchor.actor
            return self._average if _same(anchor.actor, self._start) else anchor.actor
        self.falls = 0
        if not recent or fmean(self.trial) >= fmean(recent):
            _copy(anchor.actor, anchor.trial)
            anchor.radius.mul_(self._settings.loosen).clamp_(max=LARGEST_RADIUS)
        self.recent = [*self.recent, self.trial][-_RECENT_TRIALS:]
        return self._average

    def _decide(self) -> None:
        tested, self.phase = self.trial if self.phase == "test" else [], "done"
        anchor, warn = self._anchor.actor, self.trainer.warnings.append
        if _same(anchor, self._start):
            warn(
                "The guard saw no new policy prove itself, so the result acts as the start did. "
                "That takes six episodes at least: raise `finetune.frames`, shorten episodes "
                "with `env.max_episode_steps`, or set `finetune.guard: null`."
            )
        elif len(tested) < _FEWEST_TEST_EPISODES:
            warn("The stage ended before the guard's test, so only validation judges its result.")
        elif not evidence.passes(*self._tested()):
            _copy(anchor, self._start)
            warn(
                f"The guard saw no new policy prove itself, so the result acts as the start did. "
                f"The last one returned {fmean(tested):.4g} in {len(tested)} episodes, and the "
                f"start {fmean(self.start):.4g} in {len(self.start)}. More `finetune.frames` give "
                "more evidence."
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "phase" in state_dict:
            super().load_state_dict(state_dict)
        else:  # Release 0.1.0 kept no returns of the start. The anchor and the learner go on.
            self._begin("start", self._start)


def _same(network: nn.Module, other: nn.Module) -> bool:
    return all(map(torch.equal, network.parameters(), other.parameters()))


def _copy(network: nn.Module, source: nn.Module) -> None:
    network.load_state_dict(source.state_dict())
