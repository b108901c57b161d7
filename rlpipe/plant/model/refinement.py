"""Refining members for what they are used for: Levenberg-Marquardt steps on free runs.

Each group of weights has a normal prior whose width is estimated as it goes (MacKay, 1992). So a
short and noisy log keeps a nearly linear model, and an exact one may bend it as far as it needs.
"""

import math
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor

from rlpipe.plant.model.free_runs import FreeRuns, Runs, Weights
from rlpipe.plant.model.regression import Regression

_STAGES = ((1, 6), (24, 9), (160, 9))
"""The steps of a free run, and the updates that are made with it."""
_CHECKED_RUNS, _CHECKED_STEPS, _CHECK_EVERY = 32, 256, 3
_ERRORS = 3_000
"""In the free runs of one update."""
_MOST_WEIGHTS = 800
_MOST_BIAS = 0.01
_CHORDS = 2
_ASTRAY, _HANDICAP = math.log(10), math.log(2)
"""On the logarithm of a squared error."""
_LEAST_EFFORT = 1 / 3
_LEAST_GAIN, _TRIAL_ROWS = 0.1, 2_000
"""Unless the held-out squared error of so many rows falls by this share, refining stops."""
_OUTPUT_WIDTH, _HIDDEN_WIDTH = 0.6, 2.0


@torch.no_grad()
def refined(
    regression: Regression, counts: Tensor, weights: Weights, linear: Tensor, effort: float
) -> Weights:
    """Each member's best on held-out rows, be that the plain `linear` model.

    Every tensor starts with the members, and `counts` is by block. `effort` scales the updates.
    """
    size = weights[0][0].numel() + weights[-1][0].numel()
    worthwhile = effort >= _LEAST_EFFORT and size <= _MOST_WEIGHTS
    worthwhile = worthwhile and bool(regression.is_excited().any())
    free, feedback = FreeRuns(regression), regression.has_feedback()
    tried, errors, gains, held_out = [], {}, [], 0
    for member, own in enumerate(counts):
        start = [each[member] for each in weights]
        tried.append([start, plain := [linear[member], *start[1:-1], 0 * start[-1]]])
        if not 0 < (unseen := int((own[regression.block] == 0).sum())) < len(regression.rows):
            continue
        checked = free.drawn((own == 0).float(), _CHECKED_RUNS, _CHECKED_STEPS)
        if worthwhile:
            tried[-1] += _Descent(regression, free, own, start).updates(effort, plain)
        by_reading = torch.stack([_log_error(free, each, checked) for each in tried[-1]])
        errors[member] = found = by_reading.mean(1)
        if feedback:  # One reading's gain may not pay for a bias in another.
            found[2:] = found[0] + (by_reading[2:] - by_reading[0]).amax(1)
        gains.append(float(found[:2].min() - found.min()))
        held_out += unseen
        worthwhile &= held_out < _TRIAL_ROWS or fmean(gains) >= _LEAST_GAIN
    chosen = _chosen([each if worthwhile else each[:2] for each in errors.values()], feedback)
    best = dict(zip(errors, chosen, strict=True))
    kept = (own[best.get(member, 0)] for member, own in enumerate(tried))
    return [torch.stack(each) for each in zip(*kept, strict=True)]


def _chosen(errors: list[Tensor], feedback: bool) -> list[int]:
    """From each member's errors of its start, of the linear model and of its updates."""
    if feedback or not errors:  # A wrong model may run a little better, so the network is favoured.
        return [int((x + _HANDICAP * (torch.arange(len(x)) == 1)).argmin()) for x in errors]
    table = torch.stack(errors)
    table[:, 0] += _HANDICAP * (table.shape[1] > 2)  # The start was picked on these very rows.
    # One member's few rows would pick by chance, so all of theirs count.
    pooled = (table - table[:, 1:2]).nan_to_num(0).clamp(-2, 2).sum(0)
    return list(map(int, (table + pooled).argmin(1)))


def _log_error(free: FreeRuns, weights: Weights, runs: Runs) -> Tensor:
    """Of each reading's mean squared error."""
    errors = free.errors(free.predicted(weights, runs), runs)
    return (errors.square().sum((0, 1)) + 1e-20).log().nan_to_num(math.inf)


class _Descent:
    """One member's weights as a vector. Where they are many, its hidden layer stays as it is."""

    def __init__(
        self, regression: Regression, free: FreeRuns, counts: Tensor, start: Weights
    ) -> None:
        self._free, self._counts, self._start = free, counts, start
        self._feedback = regression.has_feedback()
        self._rows = int((counts[regression.block] > 0).sum())
        self._inner = sum(each.numel() for each in start) <= _MOST_WEIGHTS
        self._trained = [0, 1, 2, 3] if self._inner else [0, 3]
        self._vector = torch.cat([start[n].flatten() for n in self._trained])

        # The readings' levels, their changes and the rest each have a width, as has each input of
        # the network. Group 0 keeps the width that it has.
        lag, column, log = regression.lag[:-1], regression.column, regression.log
        is_own = torch.isin(column, torch.tensor(log.predicted))
        group = torch.where(lag > 0, 1 + is_own, 3 * is_own)
        precision = torch.where(lag > 0, 0.5 + lag / 2, 0.01 + is_own)
        rows = [
            (torch.cat([group, torch.zeros(1)]), torch.cat([precision, torch.full((1,), 1e-6)])),
            (5 + torch.arange(len(start[1])), torch.tensor([_HIDDEN_WIDTH**-2])),
            (torch.zeros(1), torch.tensor([_HIDDEN_WIDTH**-2])),
            (torch.tensor([4]), torch.tensor([_OUTPUT_WIDTH**-2])),
        ]
        groups, self._usual = (
            torch.cat([rows[n][k][:, None].expand_as(start[n]).flatten() for n in self._trained])
            for k in (0, 1)
        )
        self._groups, self._prior = groups.long(), self._usual

    def _weights(self, vector: Tensor) -> Weights:
        weights = list(self._start)
        parts = torch.split(vector, [weights[n].numel() for n in self._trained])
        for n, part in zip(self._trained, parts, strict=True):
            weights[n] = part.view_as(weights[n])
        return weights

    def updates(self, effort: float, linear: Weights) -> Iterator[Weights]:
        """The weights now and then. If their runs go astray, they begin again as `linear`."""
        for steps, updates in _STAGES:
            self._damping, count = 1e-3, max(1, _ERRORS // (steps * self._start[0].shape[1]))
            if steps > 1 and self._is_astray(linear):
                self._vector = torch.cat([linear[n].flatten() for n in self._trained])
                self._prior = self._usual
            for update in range(1, _CHECK_EVERY * math.ceil(effort * updates / _CHECK_EVERY) + 1):
                runs = self._free.drawn(self._counts, count, steps)
                self._update(runs, update > 2)
                weights = self._weights(self._vector)
                if update % _CHECK_EVERY == 0 and (
                    self._is_sound(weights, runs) if steps > 1 else self._feedback
                ):
                    yield weights
            if not self._is_sound(weights, runs):
                return

    def _is_astray(self, linear: Weights) -> bool:
        runs = self._free.drawn(self._counts, _CHECKED_RUNS, _CHECKED_STEPS)
        own, plain = (
            _log_error(self._free, x, runs) for x in (self._weights(self._vector), linear)
        )
        return bool((own - plain).mean() > _ASTRAY)

    def _is_sound(self, weights: Weights, runs: Runs) -> bool:
        """Under feedback the logged actions give away the upsets that come during a free run.

        A fit learns the controller's inverse from that, in about the share of the readings'
        changes that it leaves unexplained. A fit to single steps does not.
        """
        return not self._feedback or self._free.unexplained(weights, runs) <= _MOST_BIAS

    def _update(self, runs: Runs, adapt: bool) -> None:
        free, vector, prior = self._free, self._vector, self._prior
        weights = self._weights(vector)
        predicted = free.predicted(weights, runs)
        errors = free.errors(predicted, runs)
        variance = errors.square().sum((0, 1)) + 1e-20
        rows = min(self._rows, int((runs.counts > 0).sum()))
        evidence = rows / _correlation_time(errors / variance.sqrt())
        scale = (evidence / variance).sqrt()
        slopes = (
            free.slopes(weights, runs, predicted, self._inner).mul_(scale[:, None]).flatten(0, 2)
        )
        curvature = (slopes.T @ slopes).double() + prior.diag()
        ridge = curvature.diag() / 100 + curvature.diag().median()

        def cost(vector: Tensor, errors: Tensor) -> float:
            fit = (errors.square().sum((0, 1)) + 1e-20).log().sum()
            return float((evidence * fit + prior @ vector.square()).nan_to_num(math.inf))

        least = cost(vector, errors)
        for _ in range(8):
            factor = torch.linalg.cholesky_ex(curvature + (self._damping * ridge).diag()).L
            tried, left = vector, errors
            # Further steps on the same slopes follow a valley that bends.
            for _ in range(_CHORDS):
                gradient = (left * scale).flatten() @ slopes + prior * tried
                gradient = gradient.double() + self._damping * ridge * (tried - vector)
                tried = tried - torch.cholesky_solve(gradient[:, None], factor)[:, 0].float()
                left = free.errors(free.predicted(self._weights(tried), runs), runs)
                if (now := cost(tried, left)) < least:
                    self._vector, least = tried, now
            if self._vector is not vector:
                self._damping = max(self._damping / 5, 1e-9)
                break
            self._damping = min(5 * self._damping, 1e3)
        if adapt:
            self._adapt(curvature)

    def _adapt(self, curvature: Tensor) -> None:
        factor, failed = torch.linalg.cholesky_ex(curvature + (1e-7 * curvature.diag()).diag())
        if failed:
            return
        known = (1 - self._prior * torch.cholesky_inverse(factor).diag()).clamp(0, 1).float()
        sizes = self._groups.bincount(self._usual * self._vector.square())
        factors = (self._groups.bincount(known) + 1) / (sizes + 0.1)
        self._prior = self._usual * factors[self._groups].where(self._groups > 0, 1)


def _correlation_time(errors: Tensor) -> float:
    """How many steps of a free run's errors tell as much as one independent error."""
    steps = errors.shape[1]
    power = torch.fft.rfft(errors, 2 * steps, 1).abs().square()
    products = torch.fft.irfft(power, dim=1).sum((0, 2))[:steps]
    return max(1.0, float(2 * (products * (products > 0).cumprod(0)).sum() / products[0] - 1))
