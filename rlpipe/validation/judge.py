"""Scoring a policy in models that were fitted to rows which neither it nor its simulator saw."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.control import ControlPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.envs.code import network_factory
from rlpipe.policy.agent import load_agent
from rlpipe.progress import Progress
from rlpipe.simulator import simulator as simulation
from rlpipe.simulator.log import Log
from rlpipe.simulator.simulator import Simulator, player_of
from rlpipe.simulator.stored import Fitted
from rlpipe.simulator.stretches import Played, Stretches
from rlpipe.training.compute.plan import threads
from rlpipe.validation.evidence import Method, Sample
from rlpipe.validation.judge_view import plant_view, traces_of
from rlpipe.validation.limits import excursions
from rlpipe.validation.own_controller import OwnController
from rlpipe.validation.plant import PlantView
from rlpipe.validation.trial import LOG, Player, Purpose
from rlpipe.validation.trust import Trust

FAULTS = ((1.2, 0.0), (0.8, 0.0), (1.0, 1.0))
"""Errors that all judges could share: a factor on the actions' effect, and a delay in steps."""
LEAST_ERROR = 0.02
"""As a share of the baseline's return, for a policy that acts quite unlike the clone."""
_SELECTION_STEPS = 200


class Judge:
    """Candidates are chosen in the simulator that trained them, so the judge's rows stay unseen."""

    method: Method = "simulator"
    scenarios: Sequence[str] = ()

    def __init__(
        self, settings: ControlPipeline, log: Dataset, simulator: Path, source: str
    ) -> None:
        self._settings, self._fitted = settings, Fitted(simulator, log)
        self._trust, self._members = Trust(self._fitted), self._fitted.for_judging.ensemble.members
        self._plays: dict[tuple[object, Purpose], Played] = {}

    @cached_property
    def _with_faults(self) -> Simulator:
        """The judges, and then the first of them once with each fault."""
        judge = self._fitted.for_judging
        gains, delays = torch.tensor(FAULTS).T
        copies = judge.ensemble.only(0).repeated(len(FAULTS))
        gains = gains[:, None].expand(-1, judge.log.actions.shape[1])
        faulty = copies.varied(gains, delays * (copies.lags > 1))
        return judge.with_ensemble(judge.ensemble.joined(faulty))

    def _arena(self, purpose: Purpose) -> tuple[Simulator, Stretches]:
        if purpose == "selection":
            simulator = self._fitted.for_training
            return simulator, Stretches.of(
                simulator, max(_SELECTION_STEPS, 2 * self._fitted.horizon)
            )
        return self._with_faults, Stretches.of(self._with_faults, other=purpose != "test")

    def _played(self, policy: Player, purpose: Purpose) -> Played:
        key = (policy.name if isinstance(policy, OwnController) else policy, purpose)
        if key not in self._plays:
            simulator, stretches = self._arena(purpose)
            if isinstance(policy, OwnController):
                player = _own_player(policy, simulator.log)
            else:
                path = self._fitted.baseline if policy == LOG else policy
                player = player_of(load_agent(path, network_factory(self._settings.network)))
            with threads(1):
                self._plays[key] = Played.by(player, simulator, stretches)
        return self._plays[key]

    def logged(self) -> list[float]:
        return []

    def score(
        self, policy: Player, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        stretches, everywhere = self._arena(purpose)[1], self._played(policy, purpose)
        progress("validate", 1, 1)
        if purpose == "selection":
            return Sample(values=stretches.cases(everywhere.rewards).mean(0).tolist())
        leads = stretches.cases(everywhere.rewards - self._played(LOG, purpose).rewards).mean(1)
        played, clone = (self._played(each, purpose).of(self._members) for each in (policy, LOG))
        level = abs(float(stretches.cases(clone.rewards).mean()))
        gap = self._trust.clone_gap(clone, stretches)
        errors = _errors(leads, self._members, level, gap)
        doubts = [
            *self._trust.about_actions(played, clone),
            *self._trust.about_clone(gap),
            *self._trust.about_region(played),
        ]
        spaces = self._fitted.description.spaces
        readings = np.concatenate(
            [traces_of(played, spaces, n).readings for n in range(self._members)]
        )
        return Sample(
            values=stretches.cases(played.rewards).mean(0).tolist(),
            error=0 if policy == LOG else math.hypot(*errors.values()),
            diagnostics={
                **{f"error_{name}": error / (level or 1) for name, error in errors.items()},
                "clone_gap": gap,
                "disagreement": max(self._trust.disagreements, default=0),
                "independent_moves": min(self._fitted.description.judge.independent),
                "outside": float(self._trust.outside(played).max()),
            },
            doubts=list(dict.fromkeys(doubt.clause for doubt in doubts)),
            advice=[doubt.advice for doubt in doubts],
            excursions=excursions(spaces, self._settings.limits, readings),
        )

    def view(self, finalists: Mapping[str, Player]) -> PlantView:
        played = {name: self._played(each, "test") for name, each in finalists.items()}
        return plant_view(self._fitted, played, self._trust.responses, self._settings.limits)


def _errors(leads: Tensor, members: int, level: float, clone_gap: float) -> dict[str, float]:
    """The parts of the standard error of a lead over the clone, from the lead in each model."""
    return {
        "spread": float(leads[:members].std()),
        "faults": float((leads[members:] - leads[0]).square().mean().sqrt()),
        "clone": level * max(-clone_gap, 0),
        "least": level * LEAST_ERROR,
    }


def _own_player(controller: OwnController, log: Log) -> simulation.Player:
    """A controller of its own for each play."""
    started = []

    def act(window: Tensor, step: int) -> Tensor:
        if step == 0:
            started[:] = [controller.start() for _ in window]
        readings = window[:, -1, : log.readings].numpy()
        actions = torch.tensor(
            np.stack([each(row) for each, row in zip(started, readings, strict=True)])
        )
        return torch.eye(log.actions.shape[1])[actions[:, 0].long()] if log.discrete else actions

    return simulation.Player(act)
