"""Fitting an ensemble to a log: ridge regression, a network on what that leaves, and free runs."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from rlpipe.plant.log import PlantLog
from rlpipe.plant.model.descent import descend
from rlpipe.plant.model.ensemble import Ensemble, network
from rlpipe.plant.model.refinement import refined
from rlpipe.plant.model.regression import BLOCKS, Regression

_BATCH, _USUAL_STEPS = 128, 900
_FOLDS, _LEAST_RUN = 8, 250
_REACH = 0.25
"""The share of its logged range by which an input of the correction may lie outside it."""


def folds(log: PlantLog, members: int) -> Tensor:
    """How often each member counts each block of rows: once, or never if it holds it out."""
    count = min(members, _FOLDS)
    runs = count * min(max(1, log.size // (count * _LEAST_RUN)), BLOCKS // count)
    fold = torch.arange(BLOCKS) * runs // BLOCKS % count
    return (fold != torch.arange(members)[:, None] % count).float()


def resamples(members: int) -> Tensor:
    """The same for a bootstrap, whose members differ as much as the log leaves open."""
    counts = torch.zeros(members, BLOCKS)
    return counts.scatter_add_(1, torch.randint(BLOCKS, counts.shape), torch.ones(counts.shape))


def fit_ensemble(
    regression: Regression, counts: Tensor, hidden: Sequence[int], steps: int, draws: bool = False
) -> Ensemble:
    members, summary = len(counts), regression.summary()
    targets, summaries = regression.targets.expand(members, -1, -1), regression.inputs @ summary
    linear = regression.solve(counts, targets)
    residuals = targets - regression.features @ linear
    layers = _fit_network(summaries, residuals, counts[:, regression.block], hidden, steps)
    curved = torch.cat(
        [network(part.expand(members, -1, -1), layers) for part in torch.split(summaries, 4096)], 1
    )
    whole = regression.solve(counts, targets - curved, draws)
    if len(hidden) == 1:
        whole, *layers = refined(regression, counts, [whole, *layers], linear, steps / _USUAL_STEPS)

    layers = [summary @ layers[0], *layers[1:-1], layers[-1] @ regression.to_readings]
    return assembled(regression, linear, regression.unscaled(whole), layers)


def assembled(
    regression: Regression,
    linear: Tensor,
    direct: tuple[Tensor, Tensor],
    layers: list[Tensor],
    hinged: bool = False,
) -> Ensemble:
    """The `direct` weights and bias and the network hold near the log, and `linear` beyond it."""
    (plain, bias), (full, full_bias), log = regression.unscaled(linear), direct, regression.log
    stable, room = _stable(plain, regression), _REACH * (log.high - log.low)
    reach = [regression.as_inputs(edge) for edge in (log.low - room, log.high + room)]
    return Ensemble(
        seen=torch.tensor(log.seen),
        centre=regression.centre,
        reach=torch.stack(reach) - regression.centre,
        weights=[stable, bias, full - stable, full_bias - bias, *layers],
        memory=regression.lags,
        hinged=hinged,
    )


def _stable(linear: Tensor, regression: Regression) -> Tensor:
    """With its poles drawn in to the unit circle. The correction gives back what that takes."""
    places, radius = regression.places, regression.radius(linear).clamp_min(1)
    factors = torch.ones(linear.shape[:2])
    factors[:, places] = radius[:, None, None] ** torch.arange(-len(places), 0)[:, None]
    return linear * factors[..., None]


def _fit_network(
    inputs: Tensor, targets: Tensor, counts: Tensor, hidden: Sequence[int], steps: int
) -> list[Tensor]:
    """Each member keeps the weights that did best on the rows that it holds out."""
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
