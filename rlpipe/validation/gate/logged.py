"""The log's own returns as the baseline for rollouts, where the two can be compared."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.limits import LimitSettings
from rlpipe.data.dataset import Dataset
from rlpipe.text import count, number
from rlpipe.validation.evidence import FEW, Evidence, LogBaseline, Sample
from rlpipe.validation.limits import excursions, share_at_bounds

_MOST = 0.5
"""How much of the log must lie in whole episodes, or else how much of an episode is compared."""
_REFERENCES, _LEAST_NEAR = 4_000, 20


def set_beside(
    evidence: Evidence,
    log: Dataset,
    summary: Mapping[str, Any],
    limits: Mapping[str, LimitSettings],
) -> None:
    """Add the log to the evidence as its baseline. `summary` is the ingest stage's."""
    own = evidence.test[evidence.candidate]
    lengths = np.array([len(rewards) for rewards in own.rewards])
    cut = lengths[~np.array(own.terminated)]
    shortest, longest = (cut.min(), cut.max()) if len(cut) else (lengths.max(), np.inf)
    baseline, rows = logged_returns(log, summary, shortest, longest), _some_rows(log)
    if baseline.incomparable:
        ours, theirs = number(sum(own.values) / lengths.sum()), number(log.statistics.reward_mean)
        baseline.incomparable += f" (it earns {ours} a step, and the log {theirs})"
    elif problem := _other_rewards(log, rows, own):
        baseline = LogBaseline(returns=[], incomparable=problem)
    baseline.excursions = excursions(log.spaces, limits, log.table[:, log.layout.next_observation])
    baseline.at_bounds = share_at_bounds(log.spaces, rows[:, log.layout.action])
    evidence.log = baseline
    for _, scores in evidence.tests if baseline.steps else ():
        for sample in scores.values():
            sample.shortened = [sum(rewards[: baseline.steps]) for rewards in sample.rewards]


def logged_returns(
    log: Dataset, summary: Mapping[str, Any], shortest: int, longest: float
) -> LogBaseline:
    """To set beside an environment that cuts episodes off at such lengths."""
    lengths, ended = log.episodes["length"], log.terminated(log.episodes)
    # A log without next observations has no transition for an episode's last row.
    whole = (lengths <= longest) & (ended | (lengths >= shortest - 1))
    if lengths[whole].sum() >= _MOST * lengths.sum():
        return LogBaseline(returns=_returns(log, summary)[whole].tolist())
    usual = int(np.median(lengths[~whole]))
    steps = min(usual, shortest)
    reaching = log.episodes[ended | (lengths >= steps)]
    if steps < _MOST * shortest or len(reaching) < FEW:
        problem = (
            f"the log has {count(len(lengths), 'episode')} of about {usual:,} steps, and the "
            f"environment's run for {shortest:,}"
        )
        return LogBaseline(returns=[], incomparable=problem)
    total = np.append(0, np.cumsum(log.table[:, log.layout.reward], dtype=np.float64))
    starts = reaching["start"]
    returns = total[starts + np.minimum(reaching["length"], steps)] - total[starts]
    return LogBaseline(returns=returns.tolist(), steps=steps if steps < longest else None)


def _returns(log: Dataset, summary: Mapping[str, Any]) -> NDArray[np.float64]:
    """With the rewards of last rows that gave no transition, which only the summary has counted."""
    returns, cut = np.array(log.episodes["return"]), ~log.terminated(log.episodes)
    if cut.any() and summary.get("episodes") == len(returns):
        returns[cut] += (summary["mean_return"] * len(returns) - returns.sum()) / cut.sum()
    return returns


def _some_rows(log: Dataset) -> NDArray[np.float64]:
    random, size = np.random.default_rng(0), len(log.table)
    chosen = np.sort(random.choice(size, min(size, _REFERENCES), replace=False))
    return np.asarray(log.table[chosen, : log.layout.reward + 1], np.float64)


def _other_rewards(log: Dataset, rows: NDArray[np.float64], sample: Sample) -> str | None:
    """Whether the rollouts' steps were paid otherwise than logged steps that are much like them."""
    if len(sample.steps) < _LEAST_NEAR or len(rows) < 2 * _LEAST_NEAR:
        return None
    steps, own = np.array(sample.steps), np.arange(len(rows)) % 10 == 0
    known, scale = rows[~own], rows[:, :-1].std(0) + 1e-9

    def nearest(queries: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        ours, theirs = ((each[:, :-1] - known[0, :-1]) / scale for each in (queries, known))
        squares = (ours**2).sum(1)[:, None] - 2 * ours @ theirs.T + (theirs**2).sum(1)
        return squares.min(1), known[squares.argmin(1), -1]

    usual_distances, usual = nearest(rows[own])
    distances, logged = nearest(steps)
    near = distances <= np.quantile(usual_distances, 0.9) + 1e-9
    if near.sum() < _LEAST_NEAR:
        return None
    paid, logged = steps[near, -1], logged[near]
    error, spread = np.abs(rows[own, -1] - usual).mean(), log.statistics.reward_std
    if error > spread / 2:  # Neighbours tell little, so only what the log never paid counts.
        logged = np.clip(paid, rows[:, -1].min(), rows[:, -1].max())
    allowed = max(2 * error, 4 * (paid - logged).std() / np.sqrt(len(paid)), 0.1 * spread)
    if abs(paid.mean() - logged.mean()) <= allowed:
        return None
    return (
        f"the environment pays {number(paid.mean())} for steps like those for which the log has "
        f"{number(logged.mean())}"
    )
