"""Fitting an ensemble to a log. Each member sees its own resample of blocks of rows."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from rlpipe.plant.log import PlantLog
from rlpipe.plant.model.descent import descend
from rlpipe.plant.model.ensemble import Ensemble, network
from rlpipe.plant.model.regression import BLOCKS, Regression

_BATCH = 128


def fit_ensemble(
    log: PlantLog, lags: int, members: int, hidden: Sequence[int], steps: int, draws: bool = False
) -> Ensemble:
    regression = Regression(log, lags, log.transitions(lags))
    features, targets = regression.features, regression.targets.expand(members, -1, -1)
    counts = torch.zeros(members, BLOCKS)
    counts.scatter_add_(1, torch.randint(BLOCKS, counts.shape), torch.ones(counts.shape))
    summary = regression.summary()
    summaries = regression.inputs @ summary
    residuals = targets - features @ regression.solve(counts, targets)
    weights = _fit_network(summaries, residuals, counts[:, regression.block], hidden, steps)
    curved = torch.cat(
        [network(part.expand(members, -1, -1), weights) for part in torch.split(summaries, 4096)], 1
    )
    linear = regression.solve(counts, targets - curved, draws)

    # From the scaled change of the predicted readings to every reading's next value.
    placed = torch.eye(log.readings)[log.predicted]
    to_readings = regression.scale[:, None] * placed
    present = (
        torch.eye(len(regression.centre))[:, (lags - 1) * log.width :][:, log.predicted] @ placed
    )
    tensors = [
        regression.centre.repeat(members, 1, 1),
        regression.basis @ linear[:, :-1] @ to_readings + present,
        linear[:, -1:] @ to_readings + regression.centre @ present,
    ]
    return Ensemble(
        [*tensors, summary @ weights[0], *weights[1:-1], weights[-1] @ to_readings], lags
    )


def _fit_network(
    inputs: Tensor, targets: Tensor, counts: Tensor, hidden: Sequence[int], steps: int
) -> list[Tensor]:
    """Each member keeps the weights that did best on the rows that its resample left out."""
    members, size = len(counts), inputs.shape[1]
    scale = targets.square().mean((0, 1)).sqrt().clamp_min(1e-6)
    targets, each = targets / scale, torch.arange(members)[:, None]
    weights = [torch.randn(members, size, hidden[0]) / math.sqrt(size)]
    weights.append(torch.randn(members, 1, hidden[0]) / 2)
    for before, width in pairwise(hidden):
        weights.append(torch.randn(members, before, width) * 2 / math.sqrt(before))
        weights.append(torch.zeros(members, 1, width))
    weights.append(torch.zeros(members, hidden[-1], targets.shape[-1]))
    drawn = torch.multinomial(counts + 1e-9, steps * _BATCH, replacement=True).chunk(steps, 1)
    unseen = torch.multinomial((counts == 0) + 1e-9, 4096, replacement=True)

    def errors(rows: Tensor) -> Tensor:
        outputs = network(inputs[rows], weights)
        return functional.huber_loss(outputs, targets[each, rows], "none", delta=3).mean((1, 2))

    best, least = [tensor.clone() for tensor in weights], errors(unseen)
    for step in descend(weights, lambda step: errors(drawn[step]).sum(), steps, 1e-2, decay=0.02):
        if (steps - 1 - step) % max(1, steps // 6) == 0:
            with torch.no_grad():
                better = (now := errors(unseen)) < least
                least = torch.where(better, now, least)
                for kept, tensor in zip(best, weights, strict=True):
                    kept[better] = tensor[better]
    return [*best[:-1], best[-1] * scale]
