"""A member's free runs over stretches of its log, and their slopes with respect to its weights."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlpipe.plant.model.regression import Regression, block_of

Weights = list[Tensor]
"""The linear part's, the hidden layer's and its bias, and the output layer's, in scaled units."""


@dataclass(frozen=True)
class Runs:
    """Each tensor starts with the runs. Values are less their centre."""

    inputs: Tensor
    """For each step, with 0 in place of the predicted readings."""
    readings: Tensor
    """The predicted ones as they were logged: a window of them, and then one for each step."""
    counts: Tensor
    """How often each step counts: never beyond a gap, or beyond the member's own rows."""


class FreeRuns:
    def __init__(self, regression: Regression) -> None:
        self._regression, log = regression, regression.log
        self._lags, self._scale, self._places = regression.lags, regression.scale, regression.places
        self._basis, self._summary = regression.basis, regression.summary()
        self._walls = log.walls[:, log.predicted] - regression.centre[self._places[0]]

    def drawn(self, counts: Tensor, runs: int, steps: int) -> Runs:
        """From the blocks that count."""
        regression, log, lags = self._regression, self._regression.log, self._lags
        allowed = regression.rows[counts[regression.block] > 0]
        starts = allowed[torch.randperm(len(allowed))[:runs]]
        rows = log.following(starts, steps)
        counted = counts[block_of(rows, log)] * (torch.arange(steps) < log.left[starts, None])
        counted = counted * (log.terminated[rows] == 0)
        frames = torch.cat([log.windows(starts, lags), log.next_frames[rows]], 1)[..., log.seen]
        frames = frames - regression.centre[: regression.width]
        readings = frames[..., self._places[0]]
        frames[..., self._places[0]] = 0
        windows = frames.flatten(1).unfold(1, lags * regression.width, regression.width)[:, :-1]
        inputs = torch.cat([windows, frames[:, lags:, regression.readings :]], 2)
        return Runs(inputs, readings, counted * (counted > 0).cumprod(1))

    def _first_layer(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """From the inputs to the linear part's readings and then the hidden units, and its bias."""
        linear, hidden, bias, _ = weights
        direct = self._basis @ linear[:-1] * self._scale
        direct[self._places[-1]] += torch.eye(len(self._scale))
        layer = torch.cat([direct, self._summary @ hidden], 1)
        return layer, torch.cat([linear[-1] * self._scale, bias[0]])

    def predicted(self, weights: Weights, runs: Runs) -> Tensor:
        """Like `runs.readings`, but only the first window is as it was logged."""
        (layer, bias), size = self._first_layer(weights), len(self._scale)
        own, output = layer[self._places.flatten()], weights[-1] * self._scale
        readings, (low, high) = runs.readings.clone(), self._walls
        windows = readings.flatten(1).unfold(1, len(own), size).unbind(1)
        driven, following = (runs.inputs @ layer + bias).unbind(1), readings.unbind(1)[self._lags :]
        for drive, window, out in zip(driven, windows, following, strict=False):
            direct, hidden = drive.addmm(window, own).tensor_split([size], 1)
            torch.clamp(direct.addmm(hidden.sigmoid(), output), low, high, out=out)
        return readings

    def errors(self, predicted: Tensor, runs: Runs) -> Tensor:
        """Each is weighted, so that a reading's sum of squares is its mean squared error."""
        return (predicted - runs.readings)[:, self._lags :] * self._shares(runs)

    def unexplained(self, weights: Weights, runs: Runs) -> float:
        """The worst reading's squared error, over that of predicting that nothing changes."""
        unchanged = runs.readings[:, self._lags - 1, None].expand_as(runs.readings)
        own, other = (
            self.errors(each, runs).square().sum((0, 1))
            for each in (self.predicted(weights, runs), unchanged)
        )
        return float((own / other.clamp_min(1e-30)).max())

    def _shares(self, runs: Runs) -> Tensor:
        return (runs.counts / runs.counts.sum().clamp_min(1)).sqrt()[..., None]

    def slopes(self, weights: Weights, runs: Runs, predicted: Tensor, inner: bool) -> Tensor:
        """Of the errors, `(runs, steps, readings, weights)`. `inner` adds the hidden layer's."""
        (layer, bias), size, lags = self._first_layer(weights), len(self._scale), self._lags
        places, inputs = self._places.flatten(), runs.inputs.clone()
        inputs[..., places] = predicted.flatten(1).unfold(1, len(places), size)[:, :-1]
        hidden = (inputs @ layer[:, size:] + bias[size:]).sigmoid()
        free = ((predicted > self._walls[0]) & (predicted < self._walls[1]))[:, lags:, :, None]
        to_readings = self._scale.diag() * free
        through = (hidden * (1 - hidden))[:, :, None] * (to_readings @ weights[-1].T)
        pairs = [(pad(inputs @ self._basis, (0, 1), value=1), to_readings)]
        pairs += [(pad(inputs @ self._summary, (0, 1), value=1), through)] * inner
        parts = [
            (before[:, :, None, :, None] * after[..., None, :]).flatten(-2)
            for before, after in [*pairs, (hidden, to_readings)]
        ]
        slopes = torch.cat(parts, -1)
        carried = layer[places, :size].T * free + through @ layer[places, size:].T
        for step in range(1, slopes.shape[1]):
            earlier = slopes[:, max(0, step - lags) : step].flatten(1, 2)
            slopes[:, step] += carried[:, step, :, -earlier.shape[1] :] @ earlier
        return slopes.mul_(self._shares(runs)[..., None])
