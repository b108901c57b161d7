"""A slower period for a log that is far faster than its plant. It needs no torch."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rlpipe.data.dataset import Dataset
from rlpipe.plant.roles import Roles

Matrix = NDArray[np.float64]
_PERIODS = (
    3600,
    1800,
    900,
    600,
    300,
    120,
    60,
    30,
    15,
    10,
    5,
    2,
    1,
    0.5,
    0.2,
    0.1,
    0.05,
    0.02,
    0.01,
)
_LEAST_FACTOR, _LEAST_ROWS, _MOST_VALUES = 8, 3_000, 8_000_000
_STEPS = 15
"""That the plant's response, and the course of an upset, must still take at the slower period."""
_LAGS, _MOST_COLUMNS = 12, 30


def slower_period(dataset: Dataset, roles: Roles) -> float | None:
    """A model and a policy see at most 64 steps, which must reach beyond the plant's dead time."""
    layout, period = dataset.layout, dataset.spaces.action.period
    hidden = {*roles.setpoints, *roles.unrelated}
    seen = [n for n in range(dataset.spaces.observation.logged.size) if n not in hidden]
    moved = [place for place, n in enumerate(seen) if n not in roles.loads]
    if not (period and moved) or len(seen) > _MOST_COLUMNS:
        return None
    table = dataset.table[-(_MOST_VALUES // layout.width) :]
    readings, actions = (
        np.asarray(table[:, part], float) for part in (layout.observation, layout.action)
    )
    errors = [
        readings[:, p.reading] - (0 if p.setpoint is None else readings[:, p.setpoint])
        for p in roles.pairs
    ]
    readings = readings[:, seen]
    upsets = np.column_stack(errors) if errors else readings[:, moved]
    for slower in _PERIODS:
        stride = round(slower / period)
        if stride < _LEAST_FACTOR or len(table) < stride * _LEAST_ROWS:
            continue
        if _lasts(upsets, stride * _STEPS) and _is_slow(
            readings[::stride], actions[::stride], moved
        ):
            return slower
    return None


def _lasts(values: Matrix, rows: int) -> bool:
    """Whether each column, without its noise, is still like itself after so many rows."""
    centred = values - values.mean(0)
    near, far = ((centred[lag:] * centred[:-lag]).mean(0) for lag in (1, rows))
    return bool((far >= near / np.e).all())


def _is_slow(readings: Matrix, actions: Matrix, moved: list[int]) -> bool:
    """Whether every action takes its time in a linear model, as a slow load may not show."""
    frames = np.hstack([readings, actions])
    frames = (frames - frames.mean(0)) / (frames.std(0) + 1e-30)
    past = sliding_window_view(frames[:-1], _LAGS, 0).reshape(len(frames) - _LAGS, -1)
    weights = np.linalg.lstsq(past.T @ past, past.T @ frames[_LAGS:, moved], rcond=1e-9)[0]
    stepped = np.eye(frames.shape[1])[readings.shape[1] :]
    run = np.zeros((*stepped.shape, 5 * _STEPS + _LAGS))
    run[..., _LAGS - 1 :] = stepped[..., None]
    for step in range(5 * _STEPS):
        run[:, moved, step + _LAGS] = run[..., step : step + _LAGS].reshape(len(run), -1) @ weights
    sizes = np.linalg.norm(run[:, moved, _LAGS:], axis=1)
    early, late = sizes[:, _STEPS // 5], sizes[:, _STEPS]
    return bool(((early <= 0.4 * late) & (late <= 0.7 * sizes.max(1))).all())
