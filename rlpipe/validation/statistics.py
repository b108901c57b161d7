"""Summaries of scores, and one-sided bounds on the mean of paired differences."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rlpipe.validation.evidence import Sample

Values = NDArray[np.float64]
Statistic = Callable[[Values], Values]
DRAWS = 10_000
_CELLS = 1_000_000  # Resamples are drawn in blocks of this many numbers, to bound memory.
_LARGEST_RESAMPLE = 1_000


class Interval(BaseModel):
    """A statistic and its 95% interval."""

    mean: float
    low: float
    high: float


class Score(Interval):
    iqm: Interval
    worst_tenth: float
    episodes: int
    info: dict[str, Interval]
    normalized: Interval | None = None


def interquartile_mean(values: Values) -> Values:
    """The mean along the last axis, without the lowest and the highest quarter."""
    count = values.shape[-1]
    middle: Values = np.sort(values)[..., count // 4 : count - count // 4].mean(-1)
    return middle


def worst_tenth(values: Sequence[float]) -> float:
    return float(np.sort(values)[: math.ceil(len(values) / 10)].mean())


def mean_interval(values: Sequence[float], error: float = 0.0) -> Interval:
    return _bootstrap(values, lambda drawn: drawn.mean(-1), error)


def summarise(sample: Sample) -> Score:
    return Score(
        **mean_interval(sample.values, sample.error).model_dump(),
        iqm=_bootstrap(sample.values, interquartile_mean, sample.error),
        worst_tenth=worst_tenth(sample.values),
        episodes=len(sample.values),
        info={key: mean_interval(values) for key, values in sample.info.items()},
    )


def t_lower_bound(gains: Sample, confidence: float, logged: int | None = None) -> float:
    """Student's bound. A percentile bootstrap in its place promotes too eagerly.

    It is Banerjee's where `error` is that of the mean of so many `logged` episodes. Both tests
    share those, so their luck is allowed for at the confidence of the two together.
    """
    from scipy.special import stdtrit

    values = np.asarray(gains.values)
    own = stdtrit(len(values) - 1, confidence)
    other = stdtrit(logged - 1, 1 - (1 - confidence) ** 2) if logged else own
    margin = math.hypot(own * values.std(ddof=1) / math.sqrt(len(values)), other * gains.error)
    return float(values.mean() - margin)


def cautious_lower_bound(gains: Sample, confidence: float, worst: float) -> float:
    """A Bayesian bootstrap that also gives weight to one `worst` case that was never seen."""
    values = np.append(gains.values, worst)
    random = np.random.default_rng(0)
    blocks = (random.standard_exponential((rows, len(values))) for rows in _blocks(len(values)))
    means = np.concatenate([weights @ values / weights.sum(1) for weights in blocks])
    return float(np.quantile(means, 1 - confidence))


def unseen_failure_rate(episodes: int, confidence: float) -> float:
    """The highest rate of a failure that this many episodes may all have missed."""
    return float(1 - (1 - confidence) ** (1 / episodes))


def _bootstrap(scores: Sequence[float], statistic: Statistic, error: float) -> Interval:
    """Resamples of a part of the scores vary more than whole ones, by a ratio that is taken out."""
    values = np.asarray(scores, np.float64)
    random, size = np.random.default_rng(0), min(len(values), _LARGEST_RESAMPLE)
    blocks = (random.choice(values, (rows, size)) for rows in _blocks(size))
    draws = np.concatenate([statistic(block) for block in blocks])
    centre = float(statistic(values))
    if size < len(values):
        draws = centre + (draws - draws.mean()) * math.sqrt(size / len(values))
    low, high = np.quantile(draws + random.normal(0, error, DRAWS), [0.025, 0.975])
    return Interval(mean=centre, low=min(low, centre), high=max(high, centre))


def _blocks(width: int) -> list[int]:
    rows = max(1, _CELLS // width)
    return [min(rows, DRAWS - start) for start in range(0, DRAWS, rows)]
