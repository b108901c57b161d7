"""Finding an actuator's greatest speed in a log."""

import math

import torch

from rlpipe.plant.dynamics import Actuator
from rlpipe.plant.log import PlantLog, thinned
from rlpipe.plant.model.regression import Regression, misfit

_MOST_ACTIONS, _MOST_ROWS, _MOST_LAGS = 4, 8_000, 24
_EVIDENCE, _EVIDENCE_A_ROW = 40.0, 0.015
"""The least gain in twice the log-likelihood for which a limit is taken to be there."""


def fit_actuator(log: PlantLog, lags: int) -> Actuator:
    """It follows its commands at once, unless the log clearly shows otherwise."""
    slew, amounts = torch.full((log.actions.shape[1],), math.inf), len(log.spaces.action.amounts)
    if lags == 1 or not 0 < amounts <= _MOST_ACTIONS:
        return Actuator()
    lags = min(lags, _MOST_LAGS)
    rows = thinned(log.transitions(lags), _MOST_ROWS)
    evidence = max(_EVIDENCE, _EVIDENCE_A_ROW * len(rows))

    def trial(action: int, most: float) -> tuple[float, float]:
        tried = Actuator(slew.index_fill(0, torch.tensor(action), most))
        return misfit(Regression(tried.followed(log), lags, rows)), most

    least = trial(0, math.inf)[0]
    for action, greatest in enumerate(log.moves.abs().amax(0).tolist()[:amounts]):
        best = min(trial(action, greatest / 3**n) for n in range(1, 5))
        if not greatest or best[0] > least - evidence / 3:
            continue
        for factor in (1.6, 1.25, 1.1):
            best = min(best, trial(action, best[1] * factor), trial(action, best[1] / factor))
        if best[0] < least - evidence:
            least, slew[action] = best
    return Actuator(slew if slew.isfinite().any() else None)
