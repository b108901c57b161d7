"""Fine-tuning that keeps what was learned: returns steer a search, and a last test judges it."""

from statistics import fmean
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.guard import evidence
from rlpipe.algorithms.guard.anchor import Anchor, AnyActor, early_states
from rlpipe.config.stage import LARGEST_RADIUS, GuardSettings
from rlpipe.policy.agent import Acting, frozen_copy
from rlpipe.training.experience.collector import Collector
from rlpipe.training.experience.driver import Episode
from rlpipe.training.loss import Loss, TargetNetwork
from rlpipe.training.trainer import Hook

Phase = Literal["start", "search", "test", "done"]
_TEST_SHARE, _FEWEST_TEST_EPISODES, _MOST_TEST_EPISODES = 0.15, 2, 30
"""Of the frames, for the start and again for the result."""
_WARY_SHARE, _WARY_EPISODES = 0.25, 5
"""After a regression, few long episodes could leave frequent failures unseen."""
_CANDIDATE_SHARE, _MOST_CANDIDATE_EPISODES = 1 / 30, 15
_RECENT_CANDIDATES = 4
_MOST_REGRESSIONS = 3
"""In a row. Then the recent returns were luck, and would otherwise stay the bar for ever."""


class GuardedLoss(Loss):
    """For settings with `average_rate` and `guard`. The actor's loss adds the anchor's penalty."""

    average: AnyActor
    anchor: Anchor | None

    def guard_with(self, kind: type[Anchor]) -> None:
        job, actor = self.job, self.agent.actor
        self.average, self.anchor = actor, None
        if rate := job.settings.average_rate:
            self.average = frozen_copy(actor)
            self.targets.append(TargetNetwork("actor", self.average, rate))
        if job.settings.guard and job.pretrained:
            self.anchor = kind(actor, job.settings.guard.radius, early_states(job))
            self.groups["anchor"] = self.anchor.group

    def hooks(self) -> dict[str, Hook]:
        self._guard = GuardHook(self, self.anchor, self.average) if self.anchor else None
        return {"guard": self._guard} if self._guard else {}

    def repeated_seed(self, episode: int) -> int | None:
        return self._guard.repeated_seed(episode) if self._guard else None

    @property
    def policy(self) -> Acting:
        return self.anchor.actor if self.anchor else self.average

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor:
        if not self.anchor:
            return super().explore(state, random, frames)
        if self.anchor.noiseless:
            return self.anchor.candidate.act(state)
        return self.with_noise(self.anchor.candidate, state, random)


class GuardHook(Hook):
    """Lets one frozen policy collect at a time, so that a return is evidence about that policy.

    First the start runs without noise. Then candidates run with noise, and the anchor moves to
    those that do well. Last, the anchor runs without noise. Those episodes had no part in choosing
    it, so a test of them against the start's has its stated error rate, however long the search
    was. They begin with the start's reset seeds, which takes the luck of the first state out.
    """

    saved = (
        *("phase", "began", "first", "round", "reported", "returns", "seeds", "longest"),
        *("start", "start_seeds", "recent", "regressions", "wary"),
    )

    def __init__(self, loss: Loss, anchor: Anchor, average: nn.Module) -> None:
        """Candidates are copies of `average`."""
        self.phase: Phase = "start"
        self.began = 0
        """The frame from which the present policy collects."""
        self.first = 0
        """The number of its first episode."""
        self.round: list[float] = []
        self.reported: list[int] = []
        """A round has one episode of each copy, or short episodes would count too often."""
        self.returns: list[float] = []
        """The present policy's returns, from whole rounds."""
        self.seeds: list[int | None] = []
        """Those of the candidate's episodes, and then of the round's."""
        self.longest = 0
        self.start: list[float] = []
        self.start_seeds: list[int | None] = []
        self.recent: list[list[float]] = []
        """The returns of the latest candidates that did not regress."""
        self.regressions, self.wary = 0, False
        self._actor, self._anchor, self._average = loss.agent.actor, anchor, average
        self._start = frozen_copy(anchor.actor)
        self._copies: int = loss.job.settings.envs
        self._frames: int = loss.job.settings.frames
        self._settings: GuardSettings = loss.job.settings.guard

    def episode_end(self, episode: Episode) -> None:
        self.longest = max(self.longest, episode.length)
        if episode.start >= self.began and episode.copy not in self.reported:
            self.round.append(episode.total - episode.penalty)
            self.reported.append(episode.copy)
            self.seeds.append(episode.seed)

    def repeated_seed(self, episode: int) -> int | None:
        place = episode - self.first
        repeats = self.phase == "test" and place < len(self.start_seeds)
        return self.start_seeds[place] if repeats else None

    @torch.no_grad()
    def post_updates(self) -> None:
        self._anchor.bound_weight()
        if len(self.round) >= self._copies:
            self.returns += self.round
            self.round, self.reported = [], []
            self._after_round()
        if self.trainer.finished and self.phase != "done":
            self._decide()

    def _after_round(self) -> None:
        now, episodes = self.trainer.collected_frames, len(self.returns)
        spent, left = (now - self.began) / self._frames, self._frames - now
        if self.phase == "start":
            if episodes >= (_FEWEST_TEST_EPISODES if spent >= _TEST_SHARE else _MOST_TEST_EPISODES):
                self.start, self.start_seeds = self.returns, self.seeds
                self._begin("search", self._anchor.actor)
        elif self.phase == "search":
            if left - self.longest * self._copies < self._test_frames():
                self._steer()
                self._begin("test", self._anchor.actor)
            elif spent >= _CANDIDATE_SHARE or episodes >= _MOST_CANDIDATE_EPISODES:
                self._begin("search", self._steer())
        elif left >= self._shortest_test and evidence.regressed_in_test(*self._tested()):
            self._retreat()
            self._begin("test", self._anchor.actor)

    def _tested(self) -> tuple[list[float], list[float], list[float]]:
        """The test's gains over the start on the same seeds, its other returns, and the start's."""
        before = dict(zip(self.start_seeds, self.start, strict=True))
        seeded = list(zip(self.seeds, self.returns, strict=False))
        gains = [total - before[seed] for seed, total in seeded if seed in before]
        return gains, [total for seed, total in seeded if seed not in before], self.start

    @property
    def _shortest_test(self) -> int:
        # Episodes that other copies have under way when the test begins do not count.
        return _FEWEST_TEST_EPISODES * self.longest * self._copies

    def _test_frames(self) -> float:
        usual = min(_TEST_SHARE * self._frames, _MOST_TEST_EPISODES * self.longest)
        wary = min(_WARY_SHARE * self._frames, _WARY_EPISODES * self.longest)
        return max(self._shortest_test, usual, wary * self.wary)

    def _retreat(self) -> None:
        """An anchor that regresses was lucky as a candidate. It goes halfway back to the start."""
        pairs = zip(self._anchor.actor.parameters(), self._start.parameters(), strict=True)
        for weights, first in pairs:
            weights.lerp_(first, 0.5)

    def _begin(self, phase: Phase, policy: nn.Module) -> None:
        _copy(self._anchor.candidate, policy)
        self._anchor.noiseless = phase != "search"
        self.phase, self.began, self.returns = phase, self.trainer.collected_frames, []
        self.first, self.seeds = cast(Collector, self.trainer.collector).begun, []

    def _steer(self) -> nn.Module:
        """Judge the candidate whose episodes have ended, and give the next one."""
        anchor, recent = self._anchor, [total for returns in self.recent for total in returns]
        if evidence.regressed(self.returns, recent, self.start):
            if _same(anchor.candidate, anchor.actor):
                self._retreat()
            # From the distance really reached, since the radius may have grown far beyond it.
            reached = anchor.radius.minimum(anchor.distance)
            anchor.radius.copy_((reached * self._settings.tighten).clamp_min(self._settings.radius))
            anchor.reset_weight()
            for network in (self._actor, self._average):
                _copy(network, anchor.actor)
            self.regressions, self.wary = self.regressions + 1, True
            if self.regressions == _MOST_REGRESSIONS:
                self.recent = []
                return anchor.actor
            return self._average if _same(anchor.actor, self._start) else anchor.actor
        self.regressions = 0
        if not recent or fmean(self.returns) >= fmean(recent):
            _copy(anchor.actor, anchor.candidate)
            anchor.radius.mul_(self._settings.loosen).clamp_(max=LARGEST_RADIUS)
        self.recent = [*self.recent, self.returns][-_RECENT_CANDIDATES:]
        return self._average

    def _decide(self) -> None:
        tested, self.phase = self.returns if self.phase == "test" else [], "done"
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


def _same(network: nn.Module, other: nn.Module) -> bool:
    return all(map(torch.equal, network.parameters(), other.parameters()))


def _copy(network: nn.Module, source: nn.Module) -> None:
    network.load_state_dict(source.state_dict())
