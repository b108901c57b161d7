"""Scoring a policy in models that were fitted to rows which neither it nor its simulator saw."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.control import ControlPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.envs.code import network_factory
from rlpipe.plant import simulator as simulation
from rlpipe.plant.log import Log
from rlpipe.plant.simulator import Simulator, player_of
from rlpipe.plant.stored import Fitted
from rlpipe.plant.trust.checks import Trust
from rlpipe.plant.trust.stretches import Played, Stretches
from rlpipe.plant.trust.view import plant_view, traces_of
from rlpipe.policy.agent import load_agent
from rlpipe.progress import Progress
from rlpipe.spaces.specs import Floats
from rlpipe.training.compute.plan import threads
from rlpipe.validation.evidence import Method, Sample
from rlpipe.validation.limits import excursions
from rlpipe.validation.own_controller import OwnController
from rlpipe.validation.plant import PlantView
from rlpipe.validation.rounds import LOG, Player, Purpose

FAULTS = ((1.2, 0.0), (0.8, 0.0), (1.0, 0.5))
"""Errors that all judges could share: a factor on the actions' effect, and a delay in steps."""
LEAST_ERROR = 0.02
"""As a share of the clone's return, for what no model of the log can show."""


class Judge:
    """Candidates are chosen in the simulator that trained them, so the judge's rows stay unseen."""

    method: Method = "simulator"
    scenarios: Sequence[str] = ()

    def __init__(
        self, settings: ControlPipeline, log: Dataset, simulator: Path, source: str
    ) -> None:
        self._settings, self._fitted = settings, Fitted(simulator, log)
        self._trust, self._members = Trust(self._fitted), self._fitted.for_judging.ensemble.members
        self._plays: dict[tuple[object, Purpose, int], Played] = {}

    @cached_property
    def _with_faults(self) -> Simulator:
        """The judges, and then the first of them once with each fault."""
        judge = self._fitted.for_judging
        gains, delays = torch.tensor(FAULTS).T
        copies = judge.ensemble.only(0).repeated(len(FAULTS))
        gains = gains[:, None].expand(-1, judge.log.actions.shape[1])
        faulty = copies.varied(gains, delays * (copies.lags > 1))
        return judge.with_ensemble(judge.ensemble.joined(faulty))

    @cached_property
    def _earlier(self) -> Simulator:
        """The models that training used, on the judge's rows."""
        return self._fitted.for_training.on(self._fitted.for_judging.log)

    def _stretches(self, purpose: Purpose) -> Stretches:
        if purpose == "selection":
            return Stretches.of(self._fitted.for_training, max(200, 2 * self._fitted.horizon))
        return Stretches.of(self._fitted.for_judging, other=purpose != "test")

    def _played(self, policy: Player, purpose: Purpose, simulator: Simulator) -> Played:
        key = (policy.name if isinstance(policy, OwnController) else policy, purpose, id(simulator))
        if key not in self._plays:
            if isinstance(policy, OwnController):
                player = _own_player(policy, simulator.log)
            else:
                path = self._fitted.baseline if policy == LOG else policy
                player = player_of(load_agent(path, network_factory(self._settings.network)))
            with threads(1):
                self._plays[key] = Played.by(player, simulator, self._stretches(purpose))
        return self._plays[key]

    def _judged(self, policy: Player, purpose: Purpose) -> Played:
        return self._played(policy, purpose, self._with_faults).of(self._members)

    def _leads(self, policy: Player, purpose: Purpose, simulator: Simulator) -> Tensor:
        """In each member, the mean lead of a case over the clone."""
        own, clone = (self._played(each, purpose, simulator).rewards for each in (policy, LOG))
        return self._stretches(purpose).cases(own - clone).mean(1)

    def _errors(
        self, policy: Player, purpose: Purpose, level: float, gap: float
    ) -> dict[str, float]:
        """The parts of the standard error of a lead over the clone, whose return is `level`."""
        if policy == LOG:
            return {}
        in_each = self._leads(policy, purpose, self._with_faults)
        leads, faulty = in_each[: self._members], in_each[self._members :]
        earlier = self._leads(policy, "test", self._earlier).mean()
        later = self._leads(policy, "test", self._with_faults)[: self._members].mean()
        return {
            "spread": float(leads.std()),
            "faults": float((faulty - leads[0]).square().mean().sqrt()),
            "change": float((earlier - later).abs()) / 2,
            "clone": level * max(-gap, 0),
            "least": level * LEAST_ERROR,
        }

    def logged(self) -> list[float]:
        return []

    def score(
        self, policy: Player, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        stretches = self._stretches(purpose)
        progress("validate", 0, 1)
        if purpose == "selection":
            rewards = self._played(policy, purpose, self._fitted.for_training).rewards
            return Sample(values=stretches.cases(rewards).mean(0).tolist())
        played, clone = self._judged(policy, purpose), self._judged(LOG, purpose)
        level = abs(float(stretches.cases(clone.rewards).mean()))
        gap = self._trust.clone_gap(clone, stretches)
        errors = self._errors(policy, purpose, level, gap)
        doubts = [
            *self._trust.about_actions(played, clone),
            *self._trust.about_model,
            *self._trust.about_clone(gap),
            *self._trust.about_region(played),
        ]
        spaces = self._fitted.description.spaces
        readings = np.concatenate(
            [traces_of(played, spaces, n).readings for n in range(self._members)]
        )
        return Sample(
            values=stretches.cases(played.rewards).mean(0).tolist(),
            error=math.hypot(*errors.values()),
            diagnostics={
                **{f"error_{name}": error / (level or 1) for name, error in errors.items()},
                "clone_gap": gap,
                "disagreement": max(self._trust.disagreements, default=0),
                "independent_moves": min(self._fitted.description.judge.independent),
                "confounding": self._fitted.description.confounding,
                "outside": float(self._trust.outside(played).max()),
            },
            doubts=list(dict.fromkeys(doubt.clause for doubt in doubts)),
            advice=[doubt.advice for doubt in doubts],
            excursions=excursions(spaces, self._settings.limits, readings),
        )

    def view(self, finalists: Mapping[str, Player]) -> PlantView:
        played = {name: self._judged(each, "test") for name, each in finalists.items()}
        return plant_view(self._fitted, played, self._trust.responses, self._settings.limits)


def _own_player(controller: OwnController, log: Log) -> simulation.Player:
    """A controller of its own for each play."""
    started: list[Callable[[Floats], Floats]] = []

    def act(window: Tensor, step: int) -> Tensor:
        if step == 0:
            stands = window[:, -1, log.readings :].numpy()
            started[:] = [controller.start(None if log.discrete else each) for each in stands]
        readings = window[:, -1, : log.readings].numpy()
        actions = torch.tensor(
            np.stack([each(row) for each, row in zip(started, readings, strict=True)])
        )
        return torch.eye(log.actions.shape[1])[actions[:, 0].long()] if log.discrete else actions

    return simulation.Player(act)
