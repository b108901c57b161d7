"""Summaries of scores, and one-sided bounds on the mean of paired differences."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rlpipe.validation.evidence import Sample

Values = NDArray[np.float64]
DRAWS = 10_000
_CELLS = 1_000_000  # Resamples are drawn in blocks of this many numbers, to bound memory.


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


def iqm_interval(values: Sequence[float], error: float = 0.0) -> Interval:
    return _bootstrap(values, interquartile_mean, error)


def summarise(sample: Sample) -> Score:
    return Score(
        **mean_interval(sample.values, sample.error).model_dump(),
        iqm=iqm_interval(sample.values, sample.error),
        worst_tenth=worst_tenth(sample.values),
        episodes=len(sample.values),
        info={key: mean_interval(values) for key, values in sample.info.items()},
    )


def difference(first: Sample, second: Sample) -> Sample:
    """`first` minus `second`, case by case."""
    values = [one - other for one, other in zip(first.values, second.values, strict=True)]
    return Sample(values=values, error=math.hypot(first.error, second.error))


def t_lower_bound(gains: Sample, confidence: float) -> float:
    """Student's bound. A percentile bootstrap in its place promotes too eagerly."""
    from scipy.special import stdtrit

    values = np.asarray(gains.values)
    spread = math.hypot(values.std(ddof=1) / math.sqrt(len(values)), gains.error)
    return float(values.mean() - stdtrit(len(values) - 1, confidence) * spread)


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


def _bootstrap(
    scores: Sequence[float], statistic: Callable[[Values], Values], error: float
) -> Interval:
    values = np.asarray(scores, np.float64)
    random = np.random.default_rng(0)
    blocks = (random.choice(values, (rows, len(values))) for rows in _blocks(len(values)))
    draws = np.concatenate([statistic(block) for block in blocks])
    low, high = np.quantile(draws + random.normal(0, error, DRAWS), [0.025, 0.975])
    centre = float(statistic(values))
    return Interval(mean=centre, low=min(low, centre), high=max(high, centre))


def _blocks(width: int) -> list[int]:
    rows = max(1, _CELLS // width)
    return [min(rows, DRAWS - start) for start in range(0, DRAWS, rows)]
