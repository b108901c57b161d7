"""Fine-tuning that keeps what was learned: returns steer a search, and a last test judges it."""

from itertools import chain
from statistics import fmean
from typing import Literal, cast

import torch
from torch import nn

from rlpipe.algorithms.guard import evidence
from rlpipe.algorithms.guard.anchor import Anchor
from rlpipe.config.stage import LARGEST_RADIUS, GuardSettings
from rlpipe.policy.agent import frozen_copy, same_weights
from rlpipe.training.experience.collector import Collector
from rlpipe.training.experience.driver import Episode
from rlpipe.training.loss import Loss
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
_LONGER_HORIZON, _PROVING_EPISODES = 3, 2
"""Where episodes can fail."""


class GuardHook(Hook):
    """Lets one frozen policy collect at a time, so that a return is evidence about that policy.

    First the start runs without noise. Then candidates run with noise, and the anchor moves to
    those that do well. Last, the anchor runs without noise. Those episodes had no part in choosing
    it, so a test of them against the start's has its stated error rate, however long the search
    was. They begin with the start's reset seeds, which takes the luck of the first state out.
    With `can_fail` the anchor may also pass with its episodes from the search, which errs more.
    """

    saved = (
        *("phase", "began", "first", "round", "reported", "returns", "seeds", "longest"),
        *("start", "start_seeds", "recent", "regressions", "wary", "steps", "pace", "proof"),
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
        self.steps = 0
        """In all of those."""
        self.longest = 0
        self.start: list[float] = []
        self.start_seeds: list[int | None] = []
        self.recent: list[list[float]] = []
        """The returns of the latest candidates that did not regress."""
        self.regressions, self.wary = 0, False
        self.pace = 0.0
        """The anchor's reward for each frame."""
        self.proof: list[float] = []
        """Where episodes can fail, the returns that made it the anchor."""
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
            self.steps += episode.length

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
                self.start, self.start_seeds, self.pace = self.returns, self.seeds, self._pace()
                self._begin("search", self._anchor.actor)
        elif self.phase == "search":
            if left - self.longest * self._copies < self._test_frames():
                self._steer()
                self._begin("test", self._anchor.actor)
            elif self._can_be_judged(spent):
                self._begin("search", self._steer())
        elif left >= self._shortest_test and self._regressed_in_test():
            self._retreat()
            self._begin("test", self._anchor.actor)

    def _can_be_judged(self, spent: float) -> bool:
        enough = spent >= _CANDIDATE_SHARE or len(self.returns) >= _MOST_CANDIDATE_EPISODES
        return enough and (self._is_proven() or not self._does_well())

    def _regressed_in_test(self) -> bool:
        excused = evidence.outweighs_failures(*self._tested(), self.proof)
        return not excused and evidence.regressed_in_test(*self._tested())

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
        self.proof = []

    def _begin(self, phase: Phase, policy: nn.Module) -> None:
        _copy(self._anchor.candidate, policy)
        self._anchor.noiseless = phase != "search"
        self.phase, self.began, self.returns = phase, self.trainer.collected_frames, []
        self.first, self.seeds = cast(Collector, self.trainer.collector).begun, []
        self.steps = 0

    def _pace(self) -> float:
        return sum(self.returns) / self.steps

    def _does_well(self) -> bool:
        """It returns as much as the recent candidates and, where episodes can fail, the start."""
        bars = [fmean(chain(*self.recent))] if self.recent else []
        if self._settings.can_fail:
            bars.append(evidence.less_margin(fmean(self.start)))
        return all(fmean(self.returns) >= bar for bar in bars)

    def _is_proven(self) -> bool:
        """One episode would pass half of the policies that fail in every second one."""
        enough = _PROVING_EPISODES if self._settings.can_fail else 1
        anchor = self._anchor
        return len(self.returns) >= enough or same_weights(anchor.candidate, anchor.actor)

    def _is_hasty(self) -> bool:
        """It earns faster than the anchor and yet less in all. The discount hides its failures."""
        faster = evidence.less_margin(self._pace()) > self.pace
        return faster and fmean(self.returns) < evidence.less_margin(fmean(self.start))

    def _steer(self) -> nn.Module:
        """Judge the candidate whose episodes have ended, and give the next one."""
        anchor, recent = self._anchor, [total for returns in self.recent for total in returns]
        if self._settings.can_fail and self._is_hasty():
            anchor.horizon.fill_(_LONGER_HORIZON)
        if evidence.regressed(self.returns, recent, self.start):
            if same_weights(anchor.candidate, anchor.actor):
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
            return self._average if same_weights(anchor.actor, self._start) else anchor.actor
        self.regressions = 0
        if self._does_well() and self._is_proven():
            _copy(anchor.actor, anchor.candidate)
            self.pace, self.proof = self._pace(), self.returns if self._settings.can_fail else []
            anchor.radius.mul_(self._settings.loosen).clamp_(max=LARGEST_RADIUS)
        self.recent = [*self.recent, self.returns][-_RECENT_CANDIDATES:]
        return self._average

    def _decide(self) -> None:
        tested, self.phase = self.returns if self.phase == "test" else [], "done"
        anchor, warn = self._anchor.actor, self.trainer.warnings.append
        if same_weights(anchor, self._start):
            warn(
                "The guard saw no new policy prove itself, so the result acts as the start did. "
                "That takes six episodes at least: raise `finetune.frames`, shorten episodes "
                "with `env.max_episode_steps`, or set `finetune.guard: null`."
            )
        elif len(tested) < _FEWEST_TEST_EPISODES:
            warn("The stage ended before the guard's test, so only validation judges its result.")
        elif not (
            evidence.passes(*self._tested())
            or evidence.outweighs_failures(*self._tested(), self.proof)
        ):
            _copy(anchor, self._start)
            warn(
                f"The guard saw no new policy prove itself, so the result acts as the start did. "
                f"The last one returned {fmean(tested):.4g} in {len(tested)} episodes, and the "
                f"start {fmean(self.start):.4g} in {len(self.start)}. More `finetune.frames` give "
                "more evidence."
            )


def _copy(network: nn.Module, source: nn.Module) -> None:
    network.load_state_dict(source.state_dict())
