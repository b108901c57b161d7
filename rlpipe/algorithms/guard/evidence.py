"""What a few returns show. benchmarks/guard.py simulates how often these rules err."""

import math
from collections.abc import Sequence
from statistics import fmean, median, variance

MARGIN = 0.05
"""A policy counts as worse when it loses this share of the other's absolute return."""
FALSE_PASS = 0.2
"""The chance that a policy which is just that much worse passes its test."""
FALSE_ALARM = 0.1
"""The chance that a policy which is no worse than that is taken to have regressed."""

Returns = Sequence[float]


def less_margin(total: float) -> float:
    return total - MARGIN * abs(total)


def passes(gains: Returns, others: Returns, start: Returns) -> bool:
    """It gains on the start's seeds, where a paired one-sided t-test rules out that it is worse.

    `others` are its returns on further seeds, which can only speak against it.
    """
    if len(gains) < 2 or (others and regressed(others, start, [])):
        return False
    error = _quantile(len(gains) - 1, FALSE_PASS) * math.sqrt(variance(gains) / len(gains))
    return fmean(gains) > max(error - MARGIN * abs(fmean(start)), 0)


def outweighs_failures(gains: Returns, others: Returns, start: Returns, proof: Returns) -> bool:
    """It gains on most of the start's seeds, and clearly in all, with its `proof` from the search.

    One failure fails a t-test. But the start may fail as often, which few episodes seldom show.
    """
    if not (proof and gains and median(gains) > 0):
        return False
    level = fmean(start)
    return less_margin(fmean([*(level + gain for gain in gains), *others, *proof])) > level


def regressed_in_test(gains: Returns, others: Returns, start: Returns) -> bool:
    """Its returns so far, less the luck that it shared with the start, show it to be worse."""
    return regressed([*(fmean(start) + gain for gain in gains), *others], start, [])


def regressed(candidate: Returns, recent: Returns, start: Returns) -> bool:
    """A one-sided t-test shows it to be worse than the recent returns.

    A candidate may have a single episode, so the variance is pooled over all three.
    """
    groups = [group for group in (candidate, recent, start) if len(group) > 1]
    if not (groups and recent):
        return False
    freedom = sum(len(group) - 1 for group in groups)
    pooled = sum(variance(group) * (len(group) - 1) for group in groups) / freedom
    error = _quantile(freedom, FALSE_ALARM) * math.sqrt(
        pooled * (1 / len(candidate) + 1 / len(recent))
    )
    return fmean(candidate) + error < less_margin(fmean(recent))


def _quantile(freedom: float, chance: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - chance))
