"""Whether operators moved actions because of something that the log does not hold.

Their moves then come with an upset, and a model takes the upset's effect for the action's. That
does little harm beside changes of setpoint or a probe's steps, which show the action's own effect.
"""

import torch
from torch import Tensor

from rlpipe.plant.controllers.clone import feedback_of, linear_errors
from rlpipe.plant.log import PlantLog, thinned
from rlpipe.plant.model.lags import most_lags
from rlpipe.plant.model.regression import Regression, misfit
from rlpipe.policy.agent import Agent

_JUMP = 5.0
"""A move by hand differs from the clone's by this many mean moves."""
_ENOUGH_CHANGES, _ENOUGH_PROBED, _LAGS, _SPAN = 5, 500, 64, 4


def confounding(clone: Agent, log: PlantLog, lags: int) -> float:
    """How much moves by hand foretell beyond their effect as actions: about 1 if nothing.

    It is twice the gain in log-likelihood, for each weight that their own features add.
    """
    changes = (log.next_frames != log.frames)[:, list(log.roles.setpoints)].any(1).sum()
    # A schedule's jumps are no moves by hand.
    is_loop = feedback_of(clone) and (log.roles.pairs or (log.moves != 0).float().mean() > 0.3)
    if not is_loop or changes >= _ENOUGH_CHANGES or log.probed.sum() >= _ENOUGH_PROBED:
        return 0.0
    lags = max(lags, most_lags(log, 48))  # or the moves would stand in for a longer memory
    rows = thinned(log.transitions(lags), 20_000)
    errors = torch.cat([linear_errors(clone, log, part) for part in torch.split(log.rows, 8192)])
    jumps = log.moves[:, : errors.shape[1]] * (errors > _JUMP) * (log.age >= 2)[:, None]
    if not jumps.any():
        return 0.0
    regression, added = Regression(log, lags, rows), _recent(jumps / jumps.abs().max(), rows)
    gain = misfit(regression) - misfit(regression, added)
    return gain / (added.shape[1] * len(log.predicted))


def _recent(values: Tensor, rows: Tensor) -> Tensor:
    """Their sums over each short span before a row."""
    padded = torch.nn.functional.pad(values, (0, 0, _LAGS - 1, 0))
    return padded.unfold(0, _LAGS, 1)[rows].reshape(len(rows), -1, _SPAN).sum(-1)
