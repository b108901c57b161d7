"""Which readings of a wide log have nothing to do with its actions. It needs no torch."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.dataset import Dataset

Matrix = NDArray[np.float64]
_FEW_READINGS, _LEAST_ROWS, _MOST_VALUES = 8, 1_000, 1_000_000
_SPANS = (0, 1, 2, 4, 9, 24)
_EVIDENCE = 15.0
"""By how many standard deviations a gain in likelihood must exceed what chance gives."""


def unrelated_readings(dataset: Dataset, needed: set[int]) -> tuple[int, ...]:
    """Those that neither foretell nor follow the actions, the reward or a reading that does."""
    layout, count = dataset.layout, dataset.spaces.observation.logged.size
    if count <= _FEW_READINGS or len(dataset.table) < _LEAST_ROWS:
        return ()
    table = np.asarray(dataset.table[-max(4 * _LEAST_ROWS, _MOST_VALUES // count) :], float)
    readings, done = table[:, :count], table[:, layout.action]
    done = np.column_stack([done, table[:, layout.reward]])
    # An action may act at once, and may follow a reading at once.
    tests = [_Foresight(np.hstack([readings, np.roll(done, late, 0)])) for late in (0, 1)]
    related = needed | {*range(count, count + done.shape[1])}
    while others := sorted({*range(count)} - related):
        linked = {each for test in tests for each in test.linked(sorted(related), others)}
        if not linked:
            break
        related |= linked
    return tuple(others) if len(others) < count else ()


class _Foresight:
    """Granger's test, from each column's means over a few spans to each column's next change."""

    def __init__(self, series: Matrix) -> None:
        sums, rows = np.cumsum(series - series.mean(0), 0), np.arange(_SPANS[-1], len(series) - 1)
        means = [(sums[rows - a] - sums[rows - b]) / (b - a) for a, b in pairwise(_SPANS)]
        own = [means[0], *(new - old for new, old in pairwise(means))]
        values = np.stack([*own, series[rows + 1] - series[rows]], 2).reshape(len(rows), -1)
        values = ((values - values.mean(0)) / (values.std(0) + 1e-30)).astype(np.float32)
        self._rows = len(rows)
        self._products = (values.T @ values) / len(rows) + 1e-4 * np.eye(values.shape[1])
        places = np.arange(values.shape[1]).reshape(series.shape[1], -1)
        self._pasts, self._changes = places[:, :-1], places[:, -1]

    def linked(self, related: list[int], others: list[int]) -> list[int]:
        products, known = self._products, self._pasts[related].ravel()
        left = products - products[known].T @ np.linalg.solve(
            products[known][:, known], products[known]
        )
        changes, found = self._changes[related], []
        for column in others:
            past, change = self._pasts[column], self._changes[[column]]
            foretells = left[changes, changes] / _unexplained(left, past, changes)
            follows = _unexplained(products, past, change) / _unexplained(left, past, change)
            if self._is_clear(foretells.max(), len(past)) or self._is_clear(follows[0], len(known)):
                found.append(column)
        return found

    def _is_clear(self, ratio: float, weights: int) -> bool:
        return bool(self._rows * np.log(ratio) > weights + _EVIDENCE * np.sqrt(2 * weights))


def _unexplained(products: Matrix, features: NDArray[np.int_], targets: NDArray[np.int_]) -> Matrix:
    shared = products[np.ix_(features, targets)]
    weights = np.linalg.solve(products[np.ix_(features, features)], shared)
    return np.asarray(products[targets, targets] - (weights * shared).sum(0))
