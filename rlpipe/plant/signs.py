"""Making every member's settled response to an action have the sign that the engineer knows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe.errors import InputError
from rlpipe.formulas.columns import entries_named, unknown_column
from rlpipe.plant.diagnostics import step_responses
from rlpipe.plant.log import PlantLog, spread_of
from rlpipe.plant.model.ensemble import Ensemble
from rlpipe.plant.model.regression import Regression
from rlpipe.plant.simulator import Simulator
from rlpipe.spaces.specs import reading_names

_STEPS, _ROUNDS, _OPEN_ROUNDS = 128, 30, 6
_LEAST = 0.02
"""Of the reading's spread: how much a step must move it in the known direction."""
_CONTRADICTION = 50.0
"""The loss in twice the log-likelihood from which the log is said to show the other sign."""


class Sign(NamedTuple):
    action: str
    reading: int
    direction: int
    text: str


def known_signs(signs: Mapping[str, Mapping[str, str]], log: PlantLog) -> Iterator[Sign]:
    actions, readings = log.spaces.action.labels, reading_names(log.spaces.observation)
    for action, effects in signs.items():
        for reading, sign in effects.items():
            for name, names in ((action, actions), (reading, readings)):
                if len(entries_named(name, names)) != 1:
                    raise InputError(f"simulator.signs: {unknown_column(name, names)}")
            (entry,), (column,) = entries_named(reading, readings), entries_named(action, actions)
            if entry not in log.predicted:
                raise InputError(f"simulator.signs: {reading} is not a reading that actions move.")
            text = f"that {action} {'lowers' if sign == '+' else 'raises'} {reading}"
            yield Sign(actions[column], entry, 1 if sign == "+" else -1, text)


def obeying(
    simulator: Simulator, regression: Regression, signs: list[Sign]
) -> tuple[Ensemble, list[str]]:
    """The changed members, and the effects that the log clearly shows the other way round.

    The linear weights move where the log leaves them most open, which is along the
    controller's inverse.
    """
    ensemble, spread = simulator.dynamics, spread_of(simulator.log.frames)
    assert isinstance(ensemble, Ensemble)
    precision, features = regression.precision()[:-1, :-1], regression.basis
    noise = regression.cross_validate(regression.targets, regression.lags)[0].sqrt().float()
    to_readings, (linear, *others) = noise[:, None] * regression.to_readings, ensemble.weights
    moved = torch.zeros(ensemble.members, features.shape[1], len(noise))

    def changed(by: Tensor) -> Ensemble:
        return replace(ensemble, weights=[linear + features @ by @ to_readings, *others])

    # The response is linear in these, and would pass through infinity if the poles led the way.
    levels = (regression.column >= simulator.log.readings) & (regression.lag[:-1] == 0)
    against: dict[str, None] = {}
    for turn in range(_ROUNDS if signs else 0):
        responses = step_responses(
            replace(simulator, dynamics=changed(moved.requires_grad_())), _STEPS
        )
        effects = [
            (each.changes[:, -1, sign.reading] * sign.direction / spread[sign.reading], sign)
            for sign in signs
            for each in responses
            if each.name == sign.action
        ]
        worst, which = torch.stack([effect for effect, _ in effects]).min(0)
        if (worst >= _LEAST).all():
            break
        (slope,) = torch.autograd.grad(worst.sum(), moved)
        slope = slope * levels[:, None]
        way = torch.linalg.solve(precision, slope.double().transpose(0, 1).flatten(1)).float()
        way = way.view(len(precision), len(slope), -1).transpose(0, 1)
        way = way if turn < _OPEN_ROUNDS else slope  # The log resists, so the rest stays.
        missing = (2 * _LEAST - worst.detach()).clamp_max(1) * (worst < _LEAST)
        moved = (
            moved.detach() + way * (missing / ((way * slope).sum((1, 2)) + 1e-30))[:, None, None]
        )
        if (moved * (precision.float() @ moved)).sum((1, 2)).median() > _CONTRADICTION:
            against = against or {effects[int(which.mode().values)][1].text: None}
    return changed(moved.detach()), list(against)
