"""A sweep's runs as rows of scores, and the test between its settings."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scipy.special import stdtr, stdtrit

from rlpipe.operations.sweep.runs import SweepRun
from rlpipe.pipeline import POLICIES
from rlpipe.store.documents import Document
from rlpipe.store.secrets import redact

_MOST_NAMED = 3


class Outcome(Document):
    """What became of one run."""

    label: str
    seed: int
    scores: dict[str, float] = {}
    weights: dict[str, str] = {}
    """The SHA-256 of each policy."""
    curves: dict[str, list[tuple[int, float]]] = {}
    """Each policy's mean return during its training, by step."""
    reused: bool = False
    error: str | None = None

    @classmethod
    def failed(cls, sweep_run: SweepRun, error: str) -> "Outcome":
        return cls(label=sweep_run.label, seed=sweep_run.seed, error=redact(error))


@dataclass(frozen=True)
class OverSeeds:
    iqm: float
    low: float
    high: float
    values: list[float]
    seeds: list[int]
    """The seed of each value."""

    @property
    def by_seed(self) -> dict[int, float]:
        return dict(zip(self.seeds, self.values, strict=True))


@dataclass(frozen=True)
class Row:
    label: str
    seeds: int
    failed: int
    pretrained: OverSeeds | None
    rehearsed: OverSeeds | None
    finetuned: OverSeeds | None

    @property
    def scores(self) -> dict[str, OverSeeds]:
        return {name: score for name in POLICIES if (score := getattr(self, name))}

    @property
    def best(self) -> str:
        """The policy with the highest interquartile mean."""
        return max(self.scores, key=lambda name: self.scores[name].iqm)


@dataclass(frozen=True)
class PairedTest:
    """The winner's improvement on another row's best policy, seed by seed: a paired t-test.

    The interval is at 95%, and the test two-sided. Both need two seeds that the rows share.
    """

    label: str
    policy: str
    seeds: int
    lead: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    significant: bool = False


def rows_of(outcomes: Sequence[Outcome]) -> list[Row]:
    labels = dict.fromkeys(outcome.label for outcome in outcomes)
    return [_row(label, [each for each in outcomes if each.label == label]) for label in labels]


def winner_of(rows: Sequence[Row]) -> Row | None:
    scored = (row for row in rows if row.scores)
    return max(scored, key=lambda row: row.scores[row.best].iqm, default=None)


def compare(winner: Row, rows: Sequence[Row]) -> list[PairedTest]:
    return [_compare(winner, row) for row in rows if row is not winner and row.scores]


def conclusion_of(winner: Row | None, comparisons: Sequence[PairedTest]) -> str:
    """A setting is called best only if it beats every other, which also allows for its choice."""
    if winner is None:
        return "No run finished."
    if not comparisons:
        return f"Only {winner.label} has scores, so nothing was compared."
    close = [each.label for each in comparisons if not each.significant]
    if not close:
        return f"Best: {winner.label}. It beats every other setting by more than chance explains."
    others = "; ".join(close) if len(close) <= _MOST_NAMED else f"{len(close)} other settings"
    return (
        f"No clear winner. {winner.label} scores highest, but these seeds cannot tell it from "
        f"{others}. More seeds may."
    )


def flat_rows(rows: Sequence[Row], comparisons: Sequence[PairedTest]) -> list[dict[str, Any]]:
    against = {each.label: each for each in comparisons}
    seeds = sorted({seed for row in rows for score in row.scores.values() for seed in score.seeds})
    tested = {"lead": "winner_lead", "low": "winner_lead_low", "high": "winner_lead_high"}
    # Last, so that the other columns have the same places with a learned simulator and without.
    names = ["pretrained", "finetuned", *{"rehearsed" for row in rows if row.rehearsed}]
    records = []
    for row in rows:
        record: dict[str, Any] = {"settings": row.label, "seeds": row.seeds, "failed": row.failed}
        for name in names:
            for figure in ("iqm", "low", "high"):
                record[f"{name}_{figure}"] = getattr(row.scores.get(name), figure, None)
        for figure in (*tested, "p_value"):
            record[tested.get(figure, figure)] = getattr(against.get(row.label), figure, None)
        for name in names:
            scores = row.scores[name].by_seed if name in row.scores else {}
            record |= {f"{name}_seed_{seed}": scores.get(seed) for seed in seeds}
        records.append(record)
    return records


def _row(label: str, outcomes: Sequence[Outcome]) -> Row:
    def over_seeds(name: str) -> OverSeeds | None:
        scores = {each.seed: each.scores[name] for each in outcomes if name in each.scores}
        values = list(scores.values())
        if not values:
            return None
        iqm, low, high, _ = _t_test(values, len(values) // 4)
        return OverSeeds(iqm, low, high, values, list(scores))

    failed = sum(outcome.error is not None for outcome in outcomes)
    return Row(label, len(outcomes), failed, *map(over_seeds, POLICIES))


def _t_test(values: Sequence[float], cut: int) -> tuple[float, float, float, float]:
    """The mean without `cut` values at each end, its 95% interval, and the p of its being zero.

    This is Tukey and McLaughlin's test. A bootstrap of so few values is far too narrow.
    """
    kept = sorted(values)[cut : len(values) - cut]
    mean, freedom = statistics.fmean(kept), len(kept) - 1
    squares = statistics.pvariance([kept[0]] * cut + kept + [kept[-1]] * cut) * len(values)
    if squares == 0:
        return mean, mean, mean, float(mean == 0)
    error = math.sqrt(squares / (len(kept) * freedom))
    margin = float(stdtrit(freedom, 0.975)) * error
    return mean, mean - margin, mean + margin, float(2 * stdtr(freedom, -abs(mean) / error))


def _compare(winner: Row, other: Row) -> PairedTest:
    ours, theirs = (row.scores[row.best].by_seed for row in (winner, other))
    # Runs on one seed start from the same draws, and may share their pretraining.
    gains = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    if len(gains) < 2:
        return PairedTest(other.label, other.best, len(gains), gains[0] if gains else None)
    mean, low, high, p_value = _t_test(gains, 0)
    return PairedTest(other.label, other.best, len(gains), mean, low, high, p_value, low > 0)
