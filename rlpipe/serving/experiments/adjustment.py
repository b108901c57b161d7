"""What the setpoints and loads alone say about a step's reward, which a trial adjusts for."""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel

from rlpipe.data.arrays import Array

_MOST_INPUTS, _RIDGE = 12, 1e-4
_TIME_CONSTANTS = 2.0 ** np.arange(-4, 2)
"""As shares of the plant's response."""


class Adjustment(BaseModel):
    """No action moves its inputs, so it narrows a trial's interval and cannot shift it."""

    names: list[str]
    """The setpoints, and then the loads."""
    setpoints: int
    horizon: int
    mean: list[float]
    spread: list[float]
    errors: list[list[float]] = []
    """For each loop, the weights that give its error, in units of what they leave unexplained."""
    weights: list[float] = []

    @classmethod
    def fit(
        cls,
        setpoints: dict[str, Array],
        loads: dict[str, Array],
        errors: list[Array],
        rewards: Array,
        horizon: int,
    ) -> Self:
        """From a log's columns: first each loop's error, and with their help the reward."""
        columns = dict([*setpoints.items(), *loads.items()][:_MOST_INPUTS])
        rows = np.reshape([*columns.values()], (len(columns), len(rewards))).T
        fitted = cls(
            names=[*columns],
            setpoints=min(len(setpoints), _MOST_INPUTS),
            horizon=horizon,
            mean=rows.mean(0, dtype=float).tolist(),
            spread=np.where(np.ptp(rows, axis=0) > 0, rows.std(0, dtype=float), 1).tolist(),
        )
        averages = [fitted.averaged(None, rows[0])]
        for row in rows[1:]:
            averages.append(fitted.averaged(averages[-1], row))
        linear = fitted._linear(history := np.array(averages), rows)
        for error in errors[:_MOST_INPUTS]:
            weights = _ridge(linear, error)
            fitted.errors.append((weights / ((error - linear @ weights).std() or 1)).tolist())
        fitted.weights = _ridge(fitted._features(history, rows), rewards).tolist()
        return fitted

    def averaged(self, averages: Array | None, values: Array) -> Array:
        """The moving averages `(..., time constants, inputs)` after one more step."""
        scaled = self._scaled(values)[..., None, :]
        before = scaled if averages is None else averages
        return np.asarray(before + self._rates * (scaled - before))

    def covariates(self, averages: Array, values: Array) -> Array:
        """The expected reward, and how the setpoints have moved, which a quiet log cannot teach."""
        moved = abs(self._scaled(values)[..., None, :] - averages[..., 3:5, :])
        expected = self._features(averages, values) @ self.weights
        return np.stack([expected, moved[..., : self.setpoints].sum((-1, -2))], -1)

    def _scaled(self, values: Array) -> Array:
        return np.asarray((values - self.mean) / self.spread)

    @cached_property
    def _rates(self) -> Array:
        return np.asarray(1 / (1 + self.horizon * _TIME_CONSTANTS[:, None]))

    @cached_property
    def _products(self) -> tuple[Array, Array]:
        return np.triu_indices(len(self.names))

    def _linear(self, averages: Array, values: Array) -> Array:
        now = self._scaled(values)
        changes = (now[..., None, :] - averages).reshape(*now.shape[:-1], -1)
        return np.concatenate([np.ones((*now.shape[:-1], 1)), now, changes], -1)

    def _features(self, averages: Array, values: Array) -> Array:
        """A loop costs the size of its error, and a bill follows products, as of price and load."""
        linear, now = self._linear(averages, values), self._scaled(values)
        squares = (linear @ np.reshape(self.errors, (-1, linear.shape[-1])).T) ** 2
        products = now[..., self._products[0]] * now[..., self._products[1]]
        return np.concatenate([linear, np.sqrt(squares + 0.5), squares, products], -1)


def _ridge(features: Array, target: Array) -> Array:
    sizes = np.sqrt(np.square(features).mean(0)) + 1e-3
    gram = features.T @ features / np.outer(sizes, sizes) + _RIDGE * len(target) * np.eye(
        len(sizes)
    )
    return np.asarray(np.linalg.solve(gram, features.T @ target / sizes) / sizes)
