"""When the judge's estimate cannot be trusted, and what to log so that it can."""

from collections.abc import Iterator
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe.plant.model.diagnostics import Response, held_out_errors, in_spreads, step_responses
from rlpipe.plant.stored import Fitted
from rlpipe.plant.trust.stretches import Played, Stretches
from rlpipe.spaces.specs import action_names, reading_names
from rlpipe.validation.formatting import number, percent

MOST_DISAGREEMENT = 0.3
CLONE_GAPS = (-0.15, 0.3)
"""A clone may earn more than the log, which paid for its operators' moves, but hardly less."""
MOST_OUTSIDE = 0.05
ROOM = 0.1
"""The share of its logged range by which a value may lie outside it."""
_MARKOV_STEPS = 5
"""A plant with no memory shows an action's effect at once, and may be unstable beyond that."""


class Doubt(NamedTuple):
    clause: str
    advice: str


def _listed(names: list[str], most: int = 4) -> str:
    shown = names if len(names) <= most + 1 else [*names[:most], f"{len(names) - most} more"]
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if shown[1:] else shown[0]


class Trust:
    def __init__(self, fitted: Fitted) -> None:
        self._fitted, self._judge, self._described = fitted, fitted.for_judging, fitted.description
        spaces = self._described.spaces
        actions = action_names(spaces.action.names, spaces.action.columns)
        self._actions = actions * (spaces.action.size // len(actions))
        self._tags = [*reading_names(spaces.observation), *self._actions]
        self._steps = fitted.horizon if self._judge.ensemble.lags > 1 else _MARKOV_STEPS

    @cached_property
    def responses(self) -> list[Response]:
        return step_responses(self._judge, self._steps)

    @cached_property
    def disagreements(self) -> list[float]:
        """On each action's effect, among the judges and with the model that training used."""
        others = step_responses(self._fitted.for_training.on(self._judge.log), self._steps)
        found = []
        for response, other in zip(self.responses, others, strict=True):
            own, theirs = (in_spreads(self._judge, each) for each in (response, other))
            apart = max(own.std(0).norm(), (own.mean(0) - theirs.mean(0)).norm() / 2)
            found.append(float(apart / own.mean(0).norm().clamp_min(1e-12)))
        return found

    def about_actions(self, played: Played, clone: Played) -> Iterator[Doubt]:
        """An action of which nothing is known does no harm while it is used as the log used it."""
        log, spec = self._judge.log, self._described.spaces.action
        unknown = [
            response
            for response, apart in zip(self.responses, self.disagreements, strict=True)
            if not apart <= MOST_DISAGREEMENT
            or not self._described.judge.is_excited(response.action)
        ]
        changed = (played.frames - clone.frames)[..., log.readings :].abs().mean((0, 1, 2))
        if len(unknown) < len(self.responses):
            unknown = [each for each in unknown if changed[each.action] > each.size / 20]
        if not unknown:
            return
        names = list(dict.fromkeys(self._actions[each.action] for each in unknown))
        steps = [f"{self._actions[each.action]} by {number(each.size)}" for each in unknown]
        step = f"Step {_listed(steps)}{', one at a time,' * (len(steps) > 1)} and hold it"
        if log.discrete:
            choices = _listed([str(each.action + spec.start) for each in unknown])
            step = f"Set {names[0]} to {choices} and hold it"
        yield Doubt(
            f"the log says too little about what {_listed(names)} {'do' if names[1:] else 'does'}",
            f"{step} for {self._duration(self._steps // 2)}, about 20 times over the whole log, "
            f"both ways and when nothing calls for it{self._or_setpoints()}.",
        )

    def _or_setpoints(self) -> str:
        names = [self._tags[entry] for entry in self._described.setpoints]
        return f", or change {_listed(names)} as often" if names else ""

    def _duration(self, steps: int) -> str:
        if not (period := self._described.period):
            return f"{steps} steps"
        units = (("hours", 3600), ("minutes", 60))
        unit, size = next((each for each in units if steps * period >= 2 * each[1]), ("seconds", 1))
        return f"{steps * period / size:.3g} {unit} ({steps} steps)"

    @cached_property
    def about_model(self) -> list[Doubt]:
        return [*self._about_operators(), *self._about_foresight()]

    def _about_operators(self) -> Iterator[Doubt]:
        if self._described.confounded:
            yield Doubt(
                "only moves by hand show what the actions do, and those come with something that "
                "the log does not hold",
                "Log what the operators act on as an observation. Or change the setpoint about "
                f"20 times over the whole log, and hold it for {self._duration(self._steps)}.",
            )

    def _about_foresight(self) -> Iterator[Doubt]:
        """The simulator that training used must foresee the judge's rows, at some horizon."""
        errors = held_out_errors(self._fitted.for_training.on(self._judge.log)).values()
        ratios = [[each.model / each.unchanged for each in row if each.unchanged] for row in errors]
        if any(ratios) and fmean(min(row) for row in ratios if row) > 1:
            yield Doubt(
                'the simulator predicts the last third no better than "nothing changes" does',
                "Add the loads that move the plant to the observations, and log for long enough "
                "that the last third meets conditions which came before.",
            )

    def clone_gap(self, clone: Played, stretches: Stretches) -> float:
        """The clone's return less the log's own, as a share of that, since the last retuning."""
        log, starts = self._judge.log, stretches.starts
        rows = log.following(starts, stretches.steps)
        recent = rows >= min(self._described.tuned_from, int(starts.max()))
        logged = log.rewards[rows] * (torch.arange(stretches.steps) < log.left[starts, None])
        earned, cloned = logged[recent].sum(), clone.rewards.mean(0)[recent].sum()
        return float((cloned - earned) / earned.abs().clamp_min(1e-12))

    def about_clone(self, gap: float) -> Iterator[Doubt]:
        if not CLONE_GAPS[0] <= gap <= CLONE_GAPS[1]:
            yield Doubt(
                "a copy of the logging controller does not reproduce the log's own return (it "
                f"earns {percent(abs(gap))} {'more' if gap > 0 else 'less'})",
                "Add whatever else the controller or its operators act on to the observations, and "
                "leave out times of manual control with `data.keep`.",
            )
        if self._judge.log.masks is not None and not self._judge.log.masks.all():
            yield Doubt(
                "the simulator does not know which choices are allowed",
                "Log the mask as the observation's `action_mask` part, or validate with an `env`.",
            )

    def outside(self, played: Played) -> Tensor:
        """For each value of a frame, the share of steps on which it is outside the logged range."""
        beyond = (self._judge.outside(played.frames) > ROOM) * played.weights[..., None]
        return beyond.sum((0, 1, 2)) / played.weights.sum()

    def about_region(self, played: Played) -> Iterator[Doubt]:
        shares, log = self.outside(played), self._judge.log
        if shares[column := int(shares.argmax())] > MOST_OUTSIDE:
            tag = self._tags[column]
            yield Doubt(
                f"it leaves the logged range of {tag} ({number(float(log.low[column]))} to "
                f"{number(float(log.high[column]))}) on {percent(float(shares[column]))} of steps",
                f"Log the plant over a wider range of {tag}, if that is safe, or give it `limits`.",
            )
