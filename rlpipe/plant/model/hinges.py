"""A second kind of member, for a plant with corners: a sparse network of soft hinges.

A thermostat that holds its setpoint or else rests is such a plant. Under a schedule, every load
foretells the action, and a regression would share the action's effect out among them. A penalty
on each input's weights as a group leaves it with the few inputs that explain it.
"""

import torch
from torch import Tensor

from rlpipe.plant.model.descent import descend
from rlpipe.plant.model.ensemble import Ensemble, hinge
from rlpipe.plant.model.fitting import assembled
from rlpipe.plant.model.free_runs import FreeRuns, Runs
from rlpipe.plant.model.regression import Regression

_BATCH, _RUNS, _RUN_STEPS = 256, 32, 16
_SPARSITY, _PINNED = 2e-2, 0.15
_MOST_INPUTS, _LEAST_ROWS = 300, 1_000


def _features(regression: Regression) -> Tensor:
    """Each column's means, and the gap between an amount and any reading that it often pins.

    Such an action is a setpoint. Without that gap, a model lets the reading drift from it.
    """
    log, means = regression.log, regression.span_means()
    actions, readings = (
        log.actions[:, : len(log.spaces.action.amounts)],
        log.next_frames[:, log.predicted],
    )
    apart = (actions[:, :, None] - readings[:, None]).abs().kthvalue(log.size // 5, 0).values
    pinned = (apart < _PINNED * readings.std(0)).nonzero()
    gaps, columns = torch.zeros(len(means), len(pinned)), torch.arange(len(pinned))
    gaps[pinned[:, 0] - log.actions.shape[1], columns] = 1
    gaps[regression.places[-1][pinned[:, 1]], columns] = -1
    return torch.cat([means, gaps / (2 * regression.scale[pinned[:, 1]])], 1)


def may_have_corners(regression: Regression) -> bool:
    """Whether this kind is worth trying. In a feedback loop its free runs would be biased."""
    is_small = regression.span_means().shape[1] <= _MOST_INPUTS
    return is_small and not regression.log.roles.pairs and len(regression.rows) >= _LEAST_ROWS


def fit_hinges(regression: Regression, counts: Tensor, hidden: int, steps: int) -> Ensemble:
    """By gradient descent on single steps, and then on short free runs."""
    members, summary, targets = len(counts), _features(regression), regression.targets
    size, outputs, scale = summary.shape[1], targets.shape[1], regression.scale
    inputs, own = regression.inputs @ summary, regression.places[-1]
    first = torch.randn(members, size, outputs + hidden) / size**0.5
    first[..., :outputs] = 0
    bias = (
        torch.randn(members, 1, outputs + hidden) / 2 * (torch.arange(outputs + hidden) >= outputs)
    )
    last, kept = torch.zeros(members, hidden, outputs), torch.zeros(members, 1, outputs)
    presents, weights = regression.inputs[:, own], [first, bias, last, kept]

    def changes(drive: Tensor, present: Tensor) -> Tensor:
        """A reading may forget its own value at no cost, as a flow does."""
        direct, units = drive.tensor_split([outputs], -1)
        return torch.addcmul(direct + hinge(units) @ last, present / scale, kept)

    def loss(errors: Tensor) -> Tensor:
        penalty = (first.square().sum(2) + 1e-8).sqrt().sum() + last.square().sum() / 2
        return torch.add((errors + 1e-4).log().sum() / 2, penalty, alpha=_SPARSITY)

    def single(step: int) -> Tensor:
        rows = batches[step]
        predicted = changes(torch.baddbmm(bias, inputs[rows], first), presents[rows])
        return loss((predicted - targets[rows]).square().mean(1))

    def free(_: int) -> Tensor:
        drawn = (free_runs.drawn(each, _RUNS, _RUN_STEPS) for each in counts)
        runs = Runs(*map(torch.stack, zip(*(vars(each).values() for each in drawn), strict=True)))
        given = (runs.inputs @ summary) @ first[:, None] + bias[:, None]
        fed_back, lags = summary[regression.places.flatten()] @ first, regression.lags
        window, predicted = runs.readings[:, :, :lags].flatten(2), []
        for drive in given.unbind(2):
            present = window[..., -outputs:]
            predicted.append(present + scale * changes(drive.baddbmm(window, fed_back), present))
            window = torch.cat([window[..., outputs:], predicted[-1]], -1)
        errors = ((torch.stack(predicted, 2) - runs.readings[:, :, lags:]) / scale).square()
        counted = runs.counts[..., None]
        return loss((errors * counted).sum((1, 2)) / counted.sum((1, 2)).clamp_min(1))

    shares, free_runs = counts[:, regression.block] + 1e-9, FreeRuns(regression)
    batches = torch.multinomial(shares, 2 * steps * _BATCH, replacement=True).chunk(2 * steps, 1)
    for _ in descend(weights, single, 2 * steps, 2e-2):
        pass
    for _ in descend(weights, free, -(-steps // 6), 2e-3):
        pass
    with torch.no_grad():
        layer = summary @ first
        layer[:, own, torch.arange(outputs)] += kept[:, 0] / scale
        present = torch.zeros(len(summary), regression.log.readings)
        present[own, regression.log.predicted] = 1
        full = layer[..., :outputs] @ regression.to_readings + present
        constant = bias[..., :outputs] @ regression.to_readings + regression.centre @ present
        layers = [layer[..., outputs:], bias[..., outputs:].clone(), last @ regression.to_readings]
    linear = regression.solve(counts, targets.expand(members, -1, -1))
    return assembled(regression, linear, (full, constant), layers, hinged=True)
