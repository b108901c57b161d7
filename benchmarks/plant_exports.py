"""What a historian does to a log before anyone reads it."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from scipy.signal import lfilter

Widths = Mapping[str, float]
"""By tag, how far the stored value may be from the measured one."""
AVERAGED_STEPS = 4


def compressed(log: pd.DataFrame, widths: Widths) -> pd.DataFrame:
    """By a swinging door, and exported with straight lines between the stored points."""

    def line(values: np.ndarray, width: float) -> np.ndarray:
        stored, slopes = [0], (-np.inf, np.inf)
        for row, value in enumerate(values[1:], 1):
            if not slopes[0] <= (value - values[stored[-1]]) / (row - stored[-1]) <= slopes[1]:
                stored.append(row - 1)
                slopes = (-np.inf, np.inf)
            rise, run = value - values[stored[-1]], row - stored[-1]
            slopes = (max(slopes[0], (rise - width) / run), min(slopes[1], (rise + width) / run))
        stored.append(len(values) - 1)
        return np.interp(np.arange(len(values)), stored, values[stored])

    return _each(log, widths, line)


def with_deadband(log: pd.DataFrame, widths: Widths) -> pd.DataFrame:
    def held(values: np.ndarray, width: float) -> np.ndarray:
        keep = np.frompyfunc(lambda old, new: old if abs(new - old) < width else new, 2, 1)
        return keep.accumulate(values, dtype=object).astype(float)

    return _each(log, widths, held)


def _each(log: pd.DataFrame, widths: Widths, store: Callable[..., np.ndarray]) -> pd.DataFrame:
    return log.assign(**{tag: store(log[tag].to_numpy(), width) for tag, width in widths.items()})


def averaged(log: pd.DataFrame) -> pd.DataFrame:
    return log.groupby(log.index // AVERAGED_STEPS).mean()


def stamped_late(log: pd.DataFrame, tags: list[str]) -> pd.DataFrame:
    return log.assign(**log[tags].shift().bfill())


def among_others(log: pd.DataFrame, sensors: int, seed: int) -> pd.DataFrame:
    """With sensors of other plants, which wander at speeds of their own."""
    rng = np.random.default_rng(seed)
    others = {}
    for n, pole in enumerate(1 - 10 ** rng.uniform(-3, -1, sensors)):
        wander = lfilter([1], [1, -pole], rng.standard_normal(len(log)))
        others[f"other_{n}"] = 50 + 5 * wander / wander.std() + rng.normal(0, 0.1, len(log))
    return log.assign(**others)
