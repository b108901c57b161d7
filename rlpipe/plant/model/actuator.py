"""An actuator's greatest speed, as a step between the command and the model.

A logging controller seldom asks for much at once, so a model of the commands alone would promise
a bolder policy more than a slow actuator can give.
"""

import copy
import math

import torch
from torch import Tensor

from rlpipe.plant.log import Log, thinned
from rlpipe.plant.model.regression import Regression, misfit

_CHUNK, _WARM_UP = 200, 200
_MOST_ACTIONS, _MOST_ROWS, _MOST_LAGS = 4, 8_000, 24
_EVIDENCE, _EVIDENCE_A_ROW = 40.0, 0.015
"""The least gain in twice the log-likelihood for which a limit is taken to be there."""


def moved(position: Tensor, command: Tensor, slew: Tensor) -> Tensor:
    return position + (command - position).clamp(-slew, slew)


def with_positions(log: Log, slew: Tensor) -> Log:
    """The log with the actuator's positions for its commands. Chunks of it run side by side."""
    if slew.isinf().all():
        return log
    rows = torch.arange(0, log.size, _CHUNK) + torch.arange(-_WARM_UP, _CHUNK)[:, None]
    rows = rows.clamp(0, log.size - 1)
    commands = log.actions[rows]
    slews = slew.where(log.age[rows][..., None] > 0, math.inf)  # a stretch starts at its command
    positions = [commands[0]]
    for command, most in zip(commands, slews, strict=True):
        positions.append(moved(positions[-1], command, most))
    followed = copy.copy(log)
    followed.set_actions(torch.stack(positions[-_CHUNK:], 1).flatten(0, 1)[: log.size])
    return followed


def fit_slew(log: Log, lags: int) -> Tensor:
    """The most that each actuator travels in a step: infinite, unless the log clearly shows it."""
    slew = torch.full((log.actions.shape[1],), math.inf)
    if log.discrete or lags == 1 or len(slew) > _MOST_ACTIONS:
        return slew
    lags = min(lags, _MOST_LAGS)
    rows = thinned(log.transitions(lags), _MOST_ROWS)
    evidence = max(_EVIDENCE, _EVIDENCE_A_ROW * len(rows))

    def trial(action: int, most: float) -> tuple[float, float]:
        tried = slew.index_fill(0, torch.tensor(action), most)
        return misfit(Regression(with_positions(log, tried), lags, rows)), most

    least, moves = trial(0, math.inf)[0], (log.actions - log.frames[:, log.readings :]).abs()
    for action, greatest in enumerate(moves.amax(0).tolist()):
        best = min(trial(action, greatest / 3**n) for n in range(1, 5))
        if not greatest or best[0] > least - evidence / 3:
            continue
        for factor in (1.6, 1.25, 1.1):
            best = min(best, trial(action, best[1] * factor), trial(action, best[1] / factor))
        if best[0] < least - evidence:
            least, slew[action] = best
    return slew
