"""The log's own returns as the baseline for played episodes, where the two can be compared."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.limits import LimitSettings
from rlpipe.data.dataset import Dataset
from rlpipe.validation.evidence import LogBaseline, Sample
from rlpipe.validation.formatting import number
from rlpipe.validation.limits import excursions, share_at_bounds

_LEAST_WHOLE = 0.5
"""The share of the log's steps that must lie in whole episodes."""
_REFERENCES, _LEAST_NEAR = 4_000, 20


def log_baseline(
    log: Dataset, summary: Mapping[str, Any], played: Sample, limits: Mapping[str, LimitSettings]
) -> LogBaseline:
    """`summary` is the ingest stage's."""
    cut = [n for n, ended in zip(played.lengths, played.terminated, strict=True) if not ended]
    if cut:
        whole = whole_episodes(log, min(cut), max(cut))
    else:
        whole = whole_episodes(log, max(played.lengths, default=0), np.inf)
    rows = _some_rows(log)
    problem = other_lengths(log, whole, cut or played.lengths) or _other_rewards(log, rows, played)
    return LogBaseline(
        returns=[] if problem else _returns(log, summary)[whole].tolist(),
        incomparable=problem,
        excursions=excursions(log.spaces, limits, log.table[:, log.layout.next_observation]),
        at_bounds=share_at_bounds(log.spaces, rows[:, log.layout.action]),
    )


def whole_episodes(log: Dataset, shortest: float, longest: float) -> NDArray[np.bool_]:
    """Those that an environment could have given, which cuts episodes off at such lengths.

    A log without next observations has no transition for an episode's last row.
    """
    lengths = log.episodes["length"]
    return np.asarray((lengths <= longest) & (_terminated(log) | (lengths >= shortest - 1)))


def other_lengths(log: Dataset, whole: NDArray[np.bool_], played: list[int]) -> str | None:
    lengths = log.episodes["length"]
    if lengths[whole].sum() >= _LEAST_WHOLE * lengths.sum():
        return None
    return (
        f"the log's episodes run for about {np.median(lengths[~whole]):,.0f} steps, and the "
        f"environment's for up to {max(played):,}"
    )


def _terminated(log: Dataset) -> NDArray[np.bool_]:
    last = log.episodes["start"] + log.episodes["length"] - 1
    return np.asarray(log.table[last, log.layout.terminated] > 0)


def _returns(log: Dataset, summary: Mapping[str, Any]) -> NDArray[np.float64]:
    """With the rewards of last rows that gave no transition, which only the summary has counted."""
    returns, cut = np.array(log.episodes["return"]), ~_terminated(log)
    if cut.any() and summary.get("episodes") == len(returns):
        returns[cut] += (summary["mean_return"] * len(returns) - returns.sum()) / cut.sum()
    return returns


def _some_rows(log: Dataset) -> NDArray[np.float64]:
    random, size = np.random.default_rng(0), len(log.table)
    chosen = np.sort(random.choice(size, min(size, _REFERENCES), replace=False))
    return np.asarray(log.table[chosen, : log.layout.reward + 1], np.float64)


def _other_rewards(log: Dataset, rows: NDArray[np.float64], played: Sample) -> str | None:
    """Whether played steps were paid otherwise than logged steps that are much like them."""
    if len(played.steps) < _LEAST_NEAR or len(rows) < 2 * _LEAST_NEAR:
        return None
    steps, own = np.array(played.steps), np.arange(len(rows)) % 10 == 0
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
    allowed = max(
        2 * np.abs(rows[own, -1] - usual).mean(),
        4 * (paid - logged).std() / np.sqrt(len(paid)),
        0.1 * np.hypot(log.statistics.reward_mean, log.statistics.reward_std),
    )
    if abs(paid.mean() - logged.mean()) <= allowed:
        return None
    return (
        f"the environment pays {number(paid.mean())} for steps like those for which the log has "
        f"{number(logged.mean())}"
    )
