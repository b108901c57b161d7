"""Scoring a policy in models that were fitted to rows which neither it nor its simulator saw."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.control import ControlPipeline
from rlpipe.control import Controller
from rlpipe.data.dataset import Dataset
from rlpipe.plant.margins import Factors, changed, oscillates
from rlpipe.plant.simulator import Simulator, Trajectories
from rlpipe.plant.stored import Fitted
from rlpipe.plant.trust.checks import Trust
from rlpipe.plant.trust.stretches import Stretches
from rlpipe.progress import Progress, silent
from rlpipe.training.compute.plan import threads
from rlpipe.validation import margins
from rlpipe.validation.estimators.view import plant_view, reached
from rlpipe.validation.evidence import PID, ChangedPlant, Round, Sample
from rlpipe.validation.limits import excursions
from rlpipe.validation.own_controller import controller_of
from rlpipe.validation.plant import PlantView
from rlpipe.validation.rounds import LOG, Contender, Evaluator, Purpose
from rlpipe.validation.statistics import t_lower_bound

GAIN_ERROR, DELAY_ERROR = 0.2, 0.5
"""That all judges could share: a share of the actions' effect, and a part of a step."""
GAINS, DELAYS = (1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 3, 4), (1.25, 1.5, 1.75, 2, 2.5, 3)
TEST_STEPS, SELECTION_STEPS, _CHANGED_STEPS = 500, 200, 240
LEAST_ERROR, _OF_THE_GAIN = 0.02, 0.05
"""As shares of the clone's cost and of the gain, for what no model of the log can show."""
_CONFIDENCE = 0.95
"""That a network beats the PID. The gate's own may change after the measurements are stored."""


def stored_judge(settings: ControlPipeline, log: Dataset, simulator: Path, source: str) -> "Judge":
    return Judge(settings, Fitted.load(simulator, log))


class Judge(Evaluator):
    """Candidates are chosen in the simulator that trained them, so the judge's rows stay unseen."""

    def __init__(self, settings: ControlPipeline, fitted: Fitted) -> None:
        self._settings, self._fitted, self._trust = settings, fitted, Trust(fitted)
        self._members = members = fitted.for_judging.dynamics.members
        gain, delay = fitted.for_judging.plausible(GAIN_ERROR, DELAY_ERROR)
        faults = [(1 + gain, 0.0), (1 - gain, 0.0), (1.0, delay)]
        gains, delays = torch.tensor([(1.0, 0.0)] * members + faults).T
        chosen = [*range(members), *[0] * len(faults)]
        self._with_faults = fitted.for_judging.varied(chosen, gains[:, None], delays)
        """The judges, and then the first of them once with each fault."""
        self._margins: dict[Contender, list[ChangedPlant]] = {}
        self._runs: dict[tuple[object, ...], Trajectories] = {}

    def _stretches(self, purpose: Purpose) -> Stretches:
        fitted = self._fitted
        if purpose == "selection":
            steps = max(SELECTION_STEPS, 2 * fitted.description.horizon)
            return Stretches.of(fitted.for_training, steps)
        return Stretches.of(fitted.for_judging, TEST_STEPS, other=purpose != "test")

    def _controller(self, policy: Contender, limited: bool = True) -> Controller:
        settings = self._settings if limited else self._settings.changed(limits={})
        known = self._fitted.baseline if policy == LOG else policy
        return controller_of(known, settings, self._fitted.for_judging.log.spaces)

    def _run(
        self, policy: Contender, purpose: Purpose, simulator: Simulator, limited: bool = True
    ) -> Trajectories:
        if policy == LOG and purpose != "selection" and self._replays:
            return self._stretches(purpose).logged(simulator)
        return self._rolled_out(policy, purpose, simulator, limited)

    @threads(1)
    def _rolled_out(
        self, policy: Contender, purpose: Purpose, simulator: Simulator, limited: bool
    ) -> Trajectories:
        key = (policy, purpose, id(simulator), limited and bool(self._settings.limits))
        if key not in self._runs:
            controller = self._controller(policy, limited)
            self._runs[key] = self._stretches(purpose).run(controller, simulator)
        return self._runs[key]

    @cached_property
    def _replays(self) -> bool:
        """Whether the log itself stands for its controller, because it did better than the clone.

        Rollouts meet the log's own loads and upsets, so the log is what that controller does there.
        """
        simulator, stretches = self._with_faults, self._stretches("test")
        if simulator.reward.ends is not None:  # The log has nothing beyond an end.
            return False
        own = self._rolled_out(LOG, "test", simulator, limited=False).first(self._members)
        # The older rows count too, as they may be from before a retuning.
        worse = own.rewards.mean() < stretches.logged(simulator).rewards.mean()
        return bool(worse) and self._trust.clone_gap(own, stretches) < -LEAST_ERROR

    def _judged(self, policy: Contender, purpose: Purpose, limited: bool = True) -> Trajectories:
        return self._run(policy, purpose, self._with_faults, limited).first(self._members)

    def _improvements(self, policy: Contender, purpose: Purpose, simulator: Simulator) -> Tensor:
        """In each member, by how much a case beats the clone's on average."""
        own, clone = (self._run(each, purpose, simulator).rewards for each in (policy, LOG))
        return self._stretches(purpose).cases(own - clone).mean(1)

    def _errors(
        self, policy: Contender, purpose: Purpose, cost: float, gap: float
    ) -> dict[str, float]:
        """The parts of the standard error of an improvement on the clone, which has this cost."""
        if policy == LOG:
            return {}
        in_each = self._improvements(policy, purpose, self._with_faults)
        # The log shows what its controller earned, so a fault that only the clone feels is none.
        own = self._stretches(purpose).cases(self._run(policy, purpose, self._with_faults).rewards)
        faults = [
            (x[self._members :] - x[0]).square().mean().sqrt() for x in (in_each, own.mean(1))
        ]
        earlier = self._improvements(policy, "test", self._trust.earlier).mean()
        later = self._improvements(policy, "test", self._with_faults)[: self._members].mean()
        return {
            "spread": float(in_each[: self._members].std()),
            "faults": float(min(faults)),
            "change": float((earlier - later).abs()) * 2 / 3,
            "clone": cost * max(-gap, 0),
            "least": math.hypot(cost * LEAST_ERROR, float(later) * _OF_THE_GAIN),
        }

    def score(
        self, policy: Contender, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        stretches, judge, trust = self._stretches(purpose), self._fitted.for_judging, self._trust
        progress("validate", 0, 1)
        if purpose == "selection":
            rewards = self._run(policy, purpose, self._fitted.for_training).rewards
            return Sample(values=stretches.cases(rewards).mean(0).tolist())
        # The controller that wrote the log knew nothing of the pipeline's limits.
        own, clone = self._judged(policy, purpose), self._judged(LOG, purpose, limited=False)
        cost = float(
            stretches.cases(clone.rewards - judge.best_reward * clone.weights).abs().mean()
        )
        gap = trust.clone_gap(clone, stretches)
        errors = self._errors(policy, purpose, cost, gap)
        failed = [
            *trust.about_actions(own, clone),
            *trust.about_model,
            *(trust.about_clone(gap) if self._settings.gate.baseline in (LOG, None) else ()),
            *trust.about_masks(),
            *trust.about_region(own),
        ]
        return Sample(
            values=stretches.cases(own.rewards).mean(0).tolist(),
            error=math.hypot(*errors.values()),
            diagnostics={
                **{f"error_{name}": error / (cost or 1) for name, error in errors.items()},
                "clone_gap": gap,
                "disagreement": max(trust.disagreements, default=0),
                "independent_moves": min(self._fitted.description.judge.independent),
                "confounding": self._fitted.description.confounding,
                "outside": float(trust.outside(own).max()),
            },
            doubts=list(dict.fromkeys(check.clause for check in failed)),
            advice=[check.advice for check in failed],
            excursions=excursions(
                judge.log.spaces, self._settings.limits, reached(own, own.frames)
            ),
        )

    @cached_property
    def _plants(self) -> tuple[list[Factors], Simulator]:
        """The model that knows the whole log, since a margin depends on where the plant is run."""
        wanted = self._settings.gate.margins
        factors = [(gain, 1.0) for gain in sorted({*GAINS, wanted.gain})]
        factors += [(1.0, delay) for delay in sorted({*DELAYS, wanted.delay} - {1})]
        return factors, changed(self._fitted.model, factors)

    @threads(1)
    def changed(self, policy: Contender) -> list[ChangedPlant]:
        """A cost is taken only with loops: an action such as a setpoint has no gain to double."""
        if policy not in self._margins:
            (factors, plants), controller = self._plants, self._controller(policy)
            swings = oscillates(controller, plants, self._fitted.description.horizon).tolist()
            costs: list[float | None] = [None] * len(factors)
            if plants.log.roles.pairs:
                run = Stretches.of(plants, _CHANGED_STEPS).run(controller, plants)
                costs = (run.rewards - plants.best_reward * run.weights).abs().mean((1, 2)).tolist()
            self._margins[policy] = [
                ChangedPlant(gain=gain, delay=delay, oscillates=swing, cost=cost)
                for (gain, delay), swing, cost in zip(factors, swings, costs, strict=True)
            ]
        return self._margins[policy]

    def choose(self, candidates: Mapping[str, Contender], selection: Round) -> str:
        """The best that gains and has the margins. A PID stays unless that is shown better."""
        gate, logged = self._settings.gate, self.score(LOG, "selection", None, silent)
        ranked = sorted(candidates, key=lambda name: -fmean(selection[name].values))

        def is_fit(name: str) -> bool:
            if fmean(selection[name].values) <= fmean(logged.values) + self._least(logged):
                return False
            logged.changed = self.changed(LOG)
            selection[name].changed = self.changed(candidates[name])
            return all(c.passed for c in margins.checks(selection[name], logged, gate.margins))

        best = next(filter(is_fit, ranked), ranked[0])
        if PID in candidates:
            gains = np.subtract(selection[best].values, selection[PID].values).tolist()
            lead = Sample(values=gains, error=self._least(selection[PID]))
            best = PID if t_lower_bound(lead, _CONFIDENCE) <= 0 and is_fit(PID) else best
        return best

    def _least(self, selected: Sample) -> float:
        """What a gain over this policy must come to, in the selection round."""
        stretches, best = self._stretches("selection"), self._fitted.for_training.best_reward
        return LEAST_ERROR * abs(best * stretches.steps / stretches.pieces - fmean(selected.values))

    @threads(1)
    def view(self, finalists: Mapping[str, Contender]) -> PlantView:
        compared = [name for place, name in enumerate(finalists) if name != PID or not place]
        runs = {name: self._judged(finalists[name], "test") for name in compared}
        controllers = {name: self._controller(each) for name, each in finalists.items()}
        return plant_view(self._fitted, self._trust, runs, controllers, self._settings.limits)
