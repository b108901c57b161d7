"""The linear part of a model: ridge regression on lagged changes, from sums over blocks of rows."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from rlpipe.plant.description import LEAST_INDEPENDENT
from rlpipe.plant.log import PlantLog, spread_of, thinned

BLOCKS = 32
_MOST_ROWS, _MOST_VALUES, _MOST_FEATURES = 60_000, 20_000_000, 400
_SPANS = (0, 1, 2, 4, 6, 9, 14, 24, 40, 65, 258)
_FOLDS = 4
_EVIDENCE = 10.0
"""The F statistic from which actions are taken to follow the readings. Chance gives about 1."""
_PENALTIES = (1e-3, 0.1, 1.0, 10.0, 100.0)


def block_of(rows: Tensor, log: PlantLog) -> Tensor:
    return rows * BLOCKS // log.size


class Regression:
    """Features are the present levels and the changes at each lag, each with unit spread.

    Where those would be too many, a reading has the changes between its means over ever longer
    spans. An action keeps every lag, since its dead time must be found.
    """

    def __init__(self, log: PlantLog, lags: int, rows: Tensor) -> None:
        self.log, self.lags, self.width = log, lags, len(log.seen)
        self.readings = self.width - log.actions.shape[1]
        self.rows = thinned(rows, min(_MOST_ROWS, _MOST_VALUES // (lags * self.width)))
        self.centre = self.as_inputs(log.frames.mean(0))
        self.inputs = torch.cat([self._inputs(part) for part in torch.split(self.rows, 4096)])
        self.places = torch.arange(lags)[:, None] * self.width + torch.tensor(
            [log.seen.index(reading) for reading in log.predicted], dtype=torch.int64
        )
        """Of each predicted reading among the inputs, at each step of the window."""
        self._series = self._all_series()
        few = len(self._series) * lags <= _MOST_FEATURES
        parts = [
            _changes(picks, range(len(picks) + 1) if few or column >= log.readings else _SPANS)
            for column, picks in self._series
        ]
        self.basis = self._with_unit_spread(torch.cat([changes for changes, _ in parts]).T)
        self.lag = torch.cat([*(lag for _, lag in parts), torch.zeros(1)])
        self.column = torch.cat(
            [torch.full_like(p[1], s[0]) for p, s in zip(parts, self._series, strict=True)]
        )
        """Of a frame, that each feature comes from. The last feature is the constant 1."""
        self.features = torch.cat([self.inputs @ self.basis, torch.ones(len(self.rows), 1)], 1)
        change = (log.next_frames[self.rows] - log.frames[self.rows])[:, log.predicted]
        self.scale = spread_of(change)
        self.targets = change / self.scale
        self.to_readings = self.scale[:, None] * torch.eye(log.readings)[log.predicted]
        self.block = block_of(self.rows, log)

    def as_inputs(self, frame: Tensor) -> Tensor:
        """Those of a plant that rests at this frame."""
        seen = frame[self.log.seen]
        return torch.cat([seen.repeat(self.lags), seen[self.readings :]])

    def _inputs(self, rows: Tensor) -> Tensor:
        window = self.log.windows(rows, self.lags)[..., self.log.seen].flatten(1)
        return torch.cat([window, self.log.actions[rows]], 1) - self.centre

    def _with_unit_spread(self, basis: Tensor) -> Tensor:
        return basis / spread_of(self.inputs[:: len(self.rows) // 20_000 + 1] @ basis)

    def _all_series(self) -> list[tuple[int, Tensor]]:
        """Each column that moves, and what picks its values from the inputs, the newest first.

        A choice is seen as a number, so a rare value acts as its neighbours suggest. That fits its
        two commonest values exactly, and any other common one gets a flag of its own.
        """
        log, picks, columns = self.log, torch.eye(len(self.centre)), {}
        for place, column in enumerate(log.seen):
            slots = list(range(place, self.lags * self.width, self.width))
            if column >= log.readings:
                slots.append(self.lags * self.width + column - log.readings)
            columns[column] = picks[slots[::-1]]
        first = log.readings + len(log.spaces.action.amounts)
        series = [(n, columns[n]) for n in log.seen if n < first and log.high[n] > log.low[n]]
        for values in filter(None, (part.values for part in log.spaces.action.parts)):
            own = list(range(first, first := first + len(values)))
            series.append(
                (own[0], torch.stack([columns[n] for n in own], -1) @ torch.tensor(values))
            )
            others = [own[n] for n in log.frames[:, own].sum(0).argsort(descending=True)[2:]]
            series += [(n, columns[n]) for n in others if not log.rare[n - log.readings]]
        return series or [(0, picks[:1])]

    def summary(self) -> Tensor:
        """From the inputs to what a network sees: each column over ever longer spans.

        A predicted reading's changes stand for the plant's hidden state, such as a speed.
        """
        spans = _SPANS if self.lags > 1 else _SPANS[:2]
        parts = [
            _changes(picks, spans)[0] if column in self.log.predicted else _means(picks, spans)
            for column, picks in self._series
        ]
        return self._with_unit_spread(torch.cat(parts).T)

    def fading(self, time: float) -> tuple[Tensor, Tensor]:
        """The columns, and to their present values and their means with this time constant."""
        columns, means = torch.tensor([column for column, _ in self._series]), []
        for _, picks in self._series:
            mean = (-torch.arange(len(picks)) / time).softmax(0) @ picks
            means.append(torch.stack([picks[0], mean]) / spread_of(self.inputs @ picks[0]))
        return columns, torch.stack(means, 2)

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
        used = (self.lag <= lags - (lags == 1)).nonzero()[:, 0]
        fold = torch.eye(_FOLDS).double()[:, torch.arange(BLOCKS) * _FOLDS // BLOCKS]
        grams = torch.tensordot(fold, self._grams, 1)[:, used[:, None], used]
        sums = torch.tensordot(fold, self._sums(targets), 1)[:, used]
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

    @cached_property
    def _unforeseen_moves(self) -> Tensor:
        """Each action's squared error from the actions' past, with the loads', and with all."""
        log, sources = self.log, self.column
        before = ~self.basis[self.lags * self.width :].any(0)
        standing = log.frames[self.rows, log.readings :]
        moves = (log.actions[self.rows] - standing).double()
        level = torch.cat(
            [(standing - standing.mean(0)) / spread_of(standing), self.features[:, -1:]], 1
        )
        kinds = (sources >= log.readings, ~torch.isin(sources, torch.tensor(log.predicted)), before)
        pasts = (torch.cat([self.features[:, :-1][:, before & kind], level], 1) for kind in kinds)
        return torch.stack([unexplained(x.double(), moves, 1e-6).square().sum(0) for x in pasts])

    def independent_shares(self) -> Tensor:
        """Of what is new in each action's moves, how much the readings and loads do not foretell.

        Where that is nothing, the log cannot tell the plant from the inverse of its controller.
        """
        new, _, left = self._unforeseen_moves
        return torch.where(new > 1e-12, left / new, 0).sqrt().float()

    def is_excited(self) -> Tensor:
        return self.independent_shares() >= LEAST_INDEPENDENT

    def has_feedback(self) -> bool:
        """Whether the predicted readings foretell some action's moves, by an F test."""
        _, blind, left = self._unforeseen_moves
        return bool(
            ((blind - left) * len(self.rows) > _EVIDENCE * self.places.numel() * left).any()
        )

    def radius(self, weights: Tensor) -> Tensor:
        """Each member's largest pole, given its weights from the inputs to every reading."""
        own = weights[:, self.places.flatten()][..., self.log.predicted]
        shift = torch.eye(own.shape[1])[:, own.shape[2] :].expand(len(own), -1, -1)
        poles: Tensor = torch.linalg.eigvals(torch.cat([shift, own], 2))
        return poles.abs().amax(1)

    def unscaled(self, weights: Tensor, basis: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Members' weights and bias from the inputs to every reading's next value."""
        present = torch.zeros(len(self.centre), self.log.readings)
        present[self.places[-1], self.log.predicted] = 1
        weights, basis = weights @ self.to_readings, self.basis if basis is None else basis
        return basis @ weights[:, :-1] + present, weights[:, -1:] + self.centre @ present

    def precision(self) -> Tensor:
        """Of a target's weights, in units of its noise: small wherever the log leaves them open."""
        return self._grams.sum(0) + self._prior(1.0).diag()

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


def _means(picks: Tensor, spans: Sequence[int]) -> Tensor:
    return torch.stack([picks[a:b].mean(0) for a, b in pairwise(spans) if a < len(picks)])


def _changes(picks: Tensor, spans: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The present level and the change from each span to the next, and the lag of each."""
    means = _means(picks, spans)
    return torch.cat([means[:1], -means.diff(dim=0)]), torch.tensor(spans[: len(means)]).float()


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
