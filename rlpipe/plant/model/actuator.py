"""Finding in a log how fast an actuator can move, and whether it sticks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from rlpipe.plant.dynamics import Actuator
from rlpipe.plant.log import PlantLog, spread_of, thinned
from rlpipe.plant.model.regression import Regression, misfit, unexplained

ROWS = 10_000
"""That the search needs. It is given the latest."""
_MOST_ACTIONS, _MOST_READINGS, _MOST_LAGS, _MOST_INPUTS = 4, 8, 24, 200
_EVIDENCE, _EVIDENCE_A_ROW = 40.0, 0.015
"""The least gain in twice the log-likelihood for which a fault is taken to be there."""
_BANDS = torch.logspace(-2.3, -0.6, 160)
"""As shares of the logged range. A band that is a few percent off explains almost nothing."""
_SHORTFALLS = torch.linspace(0, 1, 9)
"""As shares of the band: from a jump to the command, to backlash."""
_PROMISING = 4.0
"""The least score that is followed up. Chance gives about 1."""
Misfit = Callable[[Actuator], float]


def fit_actuator(log: PlantLog, lags: int) -> Actuator:
    """It follows its commands at once, unless the log clearly shows otherwise."""
    actuator, amounts = Actuator(), len(log.spaces.action.amounts)
    if lags == 1 or not 0 < amounts <= _MOST_ACTIONS:
        return actuator
    log = _most_moved(log, lags)
    lags = min(lags, _MOST_LAGS, max(8, _MOST_INPUTS // len(log.seen)))
    rows = thinned(log.transitions(lags), ROWS)
    evidence = max(_EVIDENCE, _EVIDENCE_A_ROW * len(rows))

    def misfit_of(tried: Actuator) -> float:
        return misfit(Regression(tried.followed(log), lags, rows))

    least = misfit_of(actuator)
    for action in (log.high > log.low)[log.readings :][:amounts].nonzero()[:, 0].tolist():
        found = [
            _slowed(actuator, log, action, misfit_of, least - evidence / 3),
            *((misfit_of(each), each) for each in _sticking(actuator, log, action, lags, rows)),
        ]
        if (best := min(found, key=lambda each: each[0]))[0] < least - evidence:
            least, actuator = best
    return actuator


def _most_moved(log: PlantLog, lags: int) -> PlantLog:
    """With the few readings that follow the moves most closely. Others would only take time."""
    moves = log.windows(log.rows, lags)[..., log.readings :].diff(dim=1).flatten(1)
    changes = (log.next_frames - log.frames)[:, log.predicted]
    closeness = ((moves / spread_of(moves)).T @ (changes / spread_of(changes))).square().sum(0)
    return log.without({log.predicted[n] for n in closeness.argsort()[:-_MOST_READINGS]})


def _slowed(
    actuator: Actuator, log: PlantLog, action: int, misfit_of: Misfit, promising: float
) -> tuple[float, Actuator]:
    def slowed(most: float) -> Actuator:
        slew = torch.full_like(log.actions[0], math.inf) if actuator.slew is None else actuator.slew
        return replace(actuator, slew=slew.index_fill(0, torch.tensor(action), most))

    def trial(most: float) -> tuple[float, float]:
        return misfit_of(slowed(most)), most

    greatest = float(log.moves[:, action].abs().max())
    best = min(trial(greatest / 3**n) for n in range(1, 5))
    for factor in (1.6, 1.25, 1.1) if best[0] < promising else ():
        best = min(best, trial(best[1] * factor), trial(best[1] / factor))
    return best[0], slowed(best[1])


def _sticking(
    actuator: Actuator, log: PlantLog, action: int, lags: int, rows: Tensor
) -> Iterator[Actuator]:
    """The ways to stick whose jumps best foretell what a linear model misses: a score test."""
    regression = Regression(actuator.followed(log), lags, rows)
    missed = torch.zeros(log.size + lags, len(log.predicted))
    missed[rows] = unexplained(
        regression.features.double(), regression.targets.double(), 1e-3
    ).float()
    later = (missed / (missed.std(0) + 1e-12)).unfold(0, lags, 1)[: log.size].flatten(1)
    commands = log.actions[:, [action]]

    def scores(bands: Tensor, shortfall: Tensor) -> Tensor:
        sticking = Actuator(stiction=torch.stack([bands, bands * shortfall]))
        behind = sticking.positions(commands.expand(-1, len(bands)), log.age) - commands
        jumps = behind.diff(dim=0, prepend=behind[:1])
        return (later.T @ jumps).square().mean(0) / (jumps.square().sum(0) + 1e-30)

    bands = _BANDS * (commands.max() - commands.min())
    coarse, places = scores(*torch.cartesian_prod(bands, _SHORTFALLS).T).view(len(bands), -1).max(0)
    for n in coarse.argsort(descending=True)[: min(4, int((coarse > _PROMISING).sum()))]:
        near = bands[places[n]] * torch.linspace(0.97, 1.03, 13)
        shortfalls = (_SHORTFALLS[n] + torch.linspace(-0.08, 0.08, 9)).clamp(0, 1)
        tried = torch.cartesian_prod(near, shortfalls)
        best = tried[scores(*tried.T).argmax()].cumprod(0)
        stiction = torch.zeros(2, log.actions.shape[1])
        stiction = stiction if actuator.stiction is None else actuator.stiction.clone()
        stiction[:, action] = best
        yield replace(actuator, stiction=stiction)
