"""Summaries of scores, and one-sided bounds on the mean of paired differences."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rlpipe.validation.evidence import BASELINE, Evidence, Round, Sample

Values = NDArray[np.float64]
DRAWS = 10_000
_CELLS = 1_000_000  # Resamples are drawn in blocks of this many numbers, to bound memory.
FEW, _PLENTY = 10, 100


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


def summarise_log(returns: Sequence[float]) -> Score:
    """Quick for any number of episodes, since a reused run does it again."""
    return Score(
        **_bootstrap(returns, lambda drawn: drawn.mean(-1), 0, _PLENTY).model_dump(),
        iqm=_bootstrap(returns, interquartile_mean, 0, _PLENTY),
        worst_tenth=worst_tenth(returns),
        episodes=len(returns),
        info={},
    )


def baseline_lead(evidence: Evidence, own: Sample, scores: Round) -> Sample | None:
    """Case by case, or else over the log's mean, whose standard error is then the `error`."""
    if BASELINE in scores:
        return difference(own, scores[BASELINE])
    if not (evidence.log and evidence.log.returns):
        return None
    logged, returns = np.array(evidence.log.returns), own.returns_over(evidence.log.steps)
    spread = logged.std(ddof=1) if len(logged) > 1 else 0.0
    if len(logged) < FEW:  # They may agree by chance.
        spread = max(spread, np.std(returns))
    leads = np.array(returns) - logged.mean()
    return Sample(values=leads.tolist(), error=spread / math.sqrt(len(logged)))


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


def unpaired_lower_bound(gains: Sample, logged: int, confidence: float) -> float:
    """Banerjee's bound, where `error` is that of the mean of so many logged episodes.

    Both tests share the log, so its luck is allowed for at the confidence of the two together.
    """
    from scipy.special import stdtrit

    together = stdtrit(logged - 1, 1 - (1 - confidence) ** 2)
    ratio = together / (stdtrit(len(gains.values) - 1, confidence) or 1)
    return t_lower_bound(Sample(values=gains.values, error=ratio * gains.error), confidence)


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
    scores: Sequence[float],
    statistic: Callable[[Values], Values],
    error: float,
    most: int | None = None,
) -> Interval:
    """Resamples of `most` scores vary more than whole ones, by a ratio that is taken out."""
    values = np.asarray(scores, np.float64)
    random, size = np.random.default_rng(0), min(len(values), most or len(values))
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
