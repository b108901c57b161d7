"""The linear part of a model: ridge regression on lagged changes, from sums over blocks of rows."""

from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from rlpipe.plant.log import PlantLog, spread_of, thinned

BLOCKS = 30
MOST_ROWS = 60_000
_FOLDS = 5
_PENALTIES = (1e-3, 0.1, 1.0, 10.0, 100.0)


class Regression:
    """Features are the present levels and the changes at each lag, each with unit spread."""

    def __init__(self, log: PlantLog, lags: int, rows: Tensor) -> None:
        self.log, self.lags, self.rows = log, lags, thinned(rows, MOST_ROWS)
        mean = log.frames.mean(0)
        self.centre = torch.cat([mean.repeat(lags), mean[log.readings :]])
        window = log.windows(self.rows, lags).flatten(1)
        self.inputs = torch.cat([window, log.actions[self.rows]], 1) - self.centre
        self.series = self._series()
        changes = [each[1:] - each[:-1] for each in self.series]
        self.lag = torch.cat(
            [torch.zeros(len(changes))] + [torch.arange(len(c), 0, -1) for c in changes]
        )
        basis = torch.cat([each[-1:] for each in self.series] + changes).T
        features = self.inputs @ basis
        spread = spread_of(features)
        self.basis = basis / spread
        self.features = torch.cat([features / spread, torch.ones(len(features), 1)], 1)
        self.lag = torch.cat([self.lag, torch.zeros(1)])
        change = (log.next_frames[self.rows] - log.frames[self.rows])[:, log.predicted]
        self.scale = spread_of(change)
        self.targets = change / self.scale
        self.block = torch.arange(len(change)) * BLOCKS // len(change)

    def _series(self) -> list[Tensor]:
        """For each column that the model sees, what picks its values from the inputs.

        A choice is seen as a number, so a rare value acts as its neighbours suggest. That fits its
        two commonest values exactly, and any other common one gets a flag of its own.
        """
        log, picks = self.log, torch.eye(len(self.centre))
        columns = []
        for column in range(log.width):
            slots = list(range(column, self.lags * log.width, log.width))
            if column >= log.readings:
                slots.append(self.lags * log.width + column - log.readings)
            columns.append(picks[slots])
        first = log.readings + len(log.spaces.action.amounts)
        seen = [
            n for n in range(first) if n not in log.roles.setpoints and log.high[n] > log.low[n]
        ]
        series = [columns[n] for n in seen]
        for values in filter(None, (part.values for part in log.spaces.action.parts)):
            own = torch.arange(first, first := first + len(values))
            series.append(torch.stack([columns[n] for n in own], -1) @ torch.tensor(values))
            others = own[log.frames[:, own].sum(0).argsort(descending=True)[2:]]
            series += [columns[n] for n in others if not log.rare[n - log.readings]]
        return series or [picks[:1]]

    def summary(self) -> Tensor:
        """From the inputs to each column's means over ever longer spans, with unit spread."""
        edges = (0, 1, 2, 4, 6, 9, 14, 24, 40, 65, 257) if self.lags > 1 else (0, 1)
        means = [
            picks.flip(0)[first:last].mean(0)
            for picks in self.series
            for first, last in pairwise(edges)
            if first < len(picks)
        ]
        summary = torch.stack(means, 1)
        return summary / spread_of(self.inputs @ summary)

    @cached_property
    def _grams(self) -> Tensor:
        return self._sums(self.features)

    def _sums(self, values: Tensor) -> Tensor:
        sizes = self.block.bincount(minlength=BLOCKS).tolist()
        pairs = zip(torch.split(self.features, sizes), torch.split(values, sizes), strict=True)
        return torch.stack([one.double().T @ other.double() for one, other in pairs])

    def _prior(self, penalty: float) -> Tensor:
        """Older changes are expected to matter less."""
        return (penalty * (0.01 + self.lag / 4)).double()

    def cross_validate(self, targets: Tensor, lags: int) -> tuple[Tensor, Tensor]:
        """With so many lags, each target's least held-out squared error, and its penalty."""
        used = self.lag <= lags - (lags == 1)
        fold = torch.eye(_FOLDS).double()[:, torch.arange(BLOCKS) * _FOLDS // BLOCKS]
        grams = torch.tensordot(fold, self._grams[:, used][:, :, used], 1)
        sums = torch.tensordot(fold, self._sums(targets)[:, used], 1)
        errors = []
        for penalty in _PENALTIES:
            others = grams.sum(0) - grams + self._prior(penalty)[used].diag()
            weights = solve(others, sums.sum(0) - sums)
            errors.append((weights * (grams @ weights - 2 * sums)).sum((0, 1)))
        means = (torch.stack(errors) + targets.double().square().sum(0)) / len(targets)
        least = means.amin(0).clamp_min(1e-12)
        # The strongest penalty that does as well: the log may leave some weights wholly open.
        as_good = means <= least * (1 + 2 / len(targets))
        return least, (torch.tensor(_PENALTIES)[:, None] * as_good).amax(0).clamp_min(_PENALTIES[0])

    def independent_shares(self) -> Tensor:
        """How much of each action's moves the model's other features do not foretell.

        Where that is nothing, the log cannot tell the plant from the inverse of its controller.
        """
        log = self.log
        now = self.basis[self.lags * log.width :].any(0)
        past = self.features[:, torch.cat([~now, torch.tensor([True])])]
        standing = log.frames[self.rows, log.readings :]
        past = torch.cat([past, (standing - standing.mean(0)) / spread_of(standing)], 1).double()
        moves = (log.actions[self.rows] - standing).double()
        left = unexplained(past, moves, 1e-6).square().sum(0)
        return (left / moves.square().sum(0).clamp_min(1e-24)).sqrt().float()

    def solve(self, counts: Tensor, targets: Tensor, draws: bool = False) -> Tensor:
        """Weights for each member, which counts each block so many times. `targets` are its own.

        With `draws`, the prior is centred on a random draw from itself. Members then differ
        wherever the log leaves a weight open, which resampling alone would not show.
        """
        noise, penalties = self.cross_validate(targets.mean(0), self.lags)
        weights = torch.zeros(len(counts), len(self.lag), len(noise))
        for member, count in enumerate(counts.double()):
            gram = torch.tensordot(count, self._grams, 1)
            sums = (self.features.T @ (targets[member] * counts[member, self.block, None])).double()
            for penalty in torch.unique(penalties):
                prior, own = self._prior(float(penalty)), penalties == penalty
                drawn = (prior[:, None] * noise[own]).sqrt() * torch.randn(
                    len(prior), int(own.sum())
                )
                solved = solve(gram + prior.diag(), sums[:, own] + draws * drawn)
                weights[member, :, own] = solved.float()
        return weights


def misfit(regression: Regression, *added: Tensor) -> float:
    """Minus twice the log-likelihood of a plain fit, with any `added` features.

    Squares are among the features, or whatever is tested would stand in for a curved response.
    """
    squares = (regression.inputs @ regression.summary()).square()
    features = torch.cat([regression.features, squares, *added], 1).double()
    errors = unexplained(features, regression.targets.double(), 1e-3)
    return len(errors) * float((errors.square().mean(0) + 1e-6).log().sum())


def unexplained(features: Tensor, targets: Tensor, ridge: float) -> Tensor:
    gram = features.T @ features + ridge * torch.eye(features.shape[1])
    left: Tensor = targets - features @ solve(gram, features.T @ targets)
    return left


def solve(matrix: Tensor, targets: Tensor) -> Tensor:
    """One system at a time: MKL fails on a batch of large ones once torch's threads were set."""
    if matrix.ndim > 2:
        return torch.stack([solve(*each) for each in zip(matrix, targets, strict=True)])
    solved: Tensor = torch.linalg.solve(matrix, targets)
    return solved
