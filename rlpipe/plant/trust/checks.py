"""When the judge's estimate cannot be trusted, and what to log so that it can."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe.plant.diagnostics import Response, held_out_errors, in_spreads, step_responses
from rlpipe.plant.simulator import Trajectories
from rlpipe.plant.stored import Fitted
from rlpipe.plant.trust.stretches import Stretches
from rlpipe.spaces.specs import reading_names
from rlpipe.text import duration, number, percent

MOST_DISAGREEMENT = 0.3
CLONE_GAPS = (-0.15, 0.3)
"""A clone may earn more than the log, which paid for its operators' moves, but hardly less."""
MOST_OUTSIDE = 0.05
ROOM = 0.1
"""The share of its logged range by which a value may lie outside it."""
_MARKOV_STEPS = 5
"""A plant with no memory shows an action's effect at once, and may be unstable beyond that."""


class FailedCheck(NamedTuple):
    clause: str
    advice: str


def _listed(names: list[str], most: int = 4) -> str:
    shown = names if len(names) <= most + 1 else [*names[:most], f"{len(names) - most} more"]
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if shown[1:] else shown[0]


class Trust:
    def __init__(self, fitted: Fitted) -> None:
        self._judge, self._described = fitted.for_judging, fitted.description
        self._model = fitted.model
        self.earlier = fitted.for_training.on(self._judge.log)
        """The simulator that training used, on the judge's rows."""
        action = self._judge.log.spaces.action
        self.tags = [*reading_names(self._judge.log.spaces.observation)]
        self.tags += [action.labels[column] for column in action.amounts]
        self.steps = self._described.horizon if self._judge.dynamics.memory > 1 else _MARKOV_STEPS

    @cached_property
    def responses(self) -> list[Response]:
        return step_responses(self._judge, self.steps)

    @cached_property
    def disagreements(self) -> list[float]:
        """On each action's effect, among the judges and with the model that training used."""
        others = step_responses(self.earlier, self.steps)
        found = []
        for response, other in zip(self.responses, others, strict=True):
            own = in_spreads(self._judge, response)
            theirs = in_spreads(self._judge, replace(other, value=None))[:, : own.shape[1]]
            apart = max(own.std(0).norm(), (own.mean(0) - theirs.mean(0)).norm() / 2)
            found.append(float(apart / own.mean(0).norm().clamp_min(1e-12)))
        return found

    def about_actions(self, own: Trajectories, clone: Trajectories) -> Iterator[FailedCheck]:
        """An action of which nothing is known does no harm while it is used as the log used it."""
        unknown = [
            response
            for response, apart in zip(self.responses, self.disagreements, strict=True)
            if not apart <= MOST_DISAGREEMENT
            or self._judge.known.rare[response.entry]
            or not self._described.judge.is_excited(response.entry)
        ]
        changed = (own.frames - clone.frames)[..., self._judge.log.readings :].abs().mean((0, 1, 2))
        if len(unknown) < len(self.responses):
            unknown = [each for each in unknown if changed[each.entry] > each.size / 20]
        if not unknown:
            return
        names = list(dict.fromkeys(each.name for each in unknown))
        steps = [
            f"{each.name} by {number(each.size)}"
            if each.value is None
            else f"{each.name} to {each.value:g}"
            for each in unknown
        ]
        yield FailedCheck(
            f"the log says too little about what {_listed(names)} {'do' if names[1:] else 'does'}",
            f"Step {_listed(steps)}{', one at a time,' * (len(steps) > 1)} and hold it for "
            f"{self._duration(self.steps // 2)}, about 20 times over the whole log, both ways and "
            f"when nothing calls for it{self._or_setpoints()}. `rlpipe probe` plans such steps.",
        )

    def _or_setpoints(self) -> str:
        names = [self.tags[entry] for entry in self._described.roles.setpoints]
        return f", or change {_listed(names)} as often" if names else ""

    def _duration(self, steps: int) -> str:
        return duration(steps, self._described.period)

    @cached_property
    def about_model(self) -> list[FailedCheck]:
        return [*self._about_fit(), *self._about_foresight()]

    def _about_fit(self) -> Iterator[FailedCheck]:
        for effect in self._described.training.against_signs:
            yield FailedCheck(
                f"the log clearly shows {effect}, against `simulator.signs`",
                "Check that sign, and which tag is which.",
            )
        if self._described.confounded:
            yield FailedCheck(
                "only moves by hand show what the actions do, and those come with something that "
                "the log does not hold",
                "Log what the operators act on as an observation. Or change the setpoint about "
                f"20 times over the whole log, and hold it for {self._duration(self.steps)}.",
            )

    def _about_foresight(self) -> Iterator[FailedCheck]:
        """The simulator that training used must foresee rows that it held out, at some horizon."""
        errors = held_out_errors(self._model).values()
        ratios = [[each.model / each.unchanged for each in row if each.unchanged] for row in errors]
        if any(ratios) and fmean(min(row) for row in ratios if row) > 1:
            yield FailedCheck(
                'the simulator predicts held-out rows no better than "nothing changes" does',
                "Add the loads that move the plant to the observations, and log for long enough "
                "that each condition comes more than once.",
            )

    def clone_gap(self, clone: Trajectories, stretches: Stretches) -> float:
        """The clone's return less the log's own since the last retuning, as a share of its cost."""
        log, starts = self._judge.log, stretches.starts
        rows = log.following(starts, stretches.steps)
        recent = rows >= min(self._described.tuned_from, int(starts.max()))
        logged = log.rewards[
            rows[recent & (torch.arange(stretches.steps) < log.left[starts, None])]
        ]
        gap = clone.rewards.mean(0)[recent].sum() - logged.double().sum()
        return float(gap / (logged - self._judge.best_reward).abs().sum().clamp_min(1e-12))

    def about_clone(self, gap: float) -> Iterator[FailedCheck]:
        """A faithful clone earns more only by what tests and operators cost."""
        if gap < CLONE_GAPS[0] or (gap > CLONE_GAPS[1] and not self._described.clone_is_faithful):
            yield FailedCheck(
                "a copy of the logging controller does not reproduce the log's own return (it "
                f"earns {percent(abs(gap))} {'more' if gap > 0 else 'less'})",
                "Add whatever else the controller or its operators act on to the observations, and "
                "leave out times of manual control with `data.keep`.",
            )

    def about_masks(self) -> Iterator[FailedCheck]:
        if self._judge.log.masks is not None and not self._judge.log.masks.all():
            yield FailedCheck(
                "the simulator does not know which choices are allowed",
                "Log the mask as the observation's `action_mask` part, or validate with an `env`.",
            )

    def outside(self, own: Trajectories) -> Tensor:
        """For each reading and amount, the share of steps outside the logged range."""
        outside = self._judge.outside(own.frames)[..., : len(self.tags)]
        beyond = (outside > ROOM) * own.weights[..., None]
        return beyond.sum((0, 1, 2)) / own.weights.sum()

    def about_region(self, own: Trajectories) -> Iterator[FailedCheck]:
        shares, log = self.outside(own), self._judge.known
        if shares[column := int(shares.argmax())] > MOST_OUTSIDE:
            tag = self.tags[column]
            yield FailedCheck(
                f"it leaves the logged range of {tag} ({number(float(log.low[column]))} to "
                f"{number(float(log.high[column]))}) on {percent(float(shares[column]))} of steps",
                f"Log the plant over a wider range of {tag}, if that is safe, or give it `limits`.",
            )
