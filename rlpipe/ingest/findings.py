"""What reading a log found, and the description that `inspect` and ingest both give."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array
from rlpipe.errors import InputError, NoRewardError
from rlpipe.text import count

logger = logging.getLogger(__name__)

Level = Literal["error", "warning", "info"]
LEVELS = ("error", "warning", "info")
SHOWN_OF_A_KIND = 5


class Place(BaseModel):
    """Where something is. Rows count from 0 in arrays; a text file's lines count from 1."""

    file: str | None = None
    episode: int | None = None
    row: int | None = None
    line: int | None = None
    column: str | None = None

    def __str__(self) -> str:
        numbers = {"episode": self.episode, "row": self.row, "line": self.line}
        words = [self.file] if self.file else []
        words += [f"{name} {number}" for name, number in numbers.items() if number is not None]
        return ", ".join(words + ([f"column {self.column!r}"] if self.column else []))


class Finding(BaseModel):
    level: Level
    kind: str
    """A short name that stays the same when the wording changes."""
    message: str
    """Whole in itself: it starts with the place."""
    file: str | None = None
    row: int | None = None
    column: str | None = None


class Findings:
    """Collects findings, and keeps a thousand alike files from giving a thousand lines."""

    def __init__(self) -> None:
        self._kept: list[Finding] = []
        self._seen: Counter[tuple[Level, str]] = Counter()
        self.dropped: Counter[str] = Counter()
        """How many rows were left out, by reason."""
        self.passed_over: Counter[str] = Counter()
        self.rows_of_emptied_logs = 0

    def add(self, level: Level, kind: str, text: str, place: Place | None = None) -> None:
        self._seen[level, kind] += 1
        if self._seen[level, kind] > SHOWN_OF_A_KIND:
            return
        place = place or Place()
        message = f"{place}: {text}" if str(place) else text
        where = place.model_dump(include={"file", "column"})
        row = place.row if place.line is None else place.line
        self._kept.append(Finding(level=level, kind=kind, message=message, row=row, **where))

    def drop(self, rows: int, reason: str) -> None:
        if rows:
            self.dropped[reason] += int(rows)

    def why_nothing_is_left(self) -> str:
        why = "; ".join(f"{reason} ({rows:,})" for reason, rows in self.dropped.items())
        return f"No transition is left. Rows were dropped: {why}."

    def as_list(self) -> list[Finding]:
        """The gravest first."""
        more = [
            Finding(level=level, kind=kind, message=f"{seen - SHOWN_OF_A_KIND:,} more like {kind}.")
            for (level, kind), seen in self._seen.items()
            if seen > SHOWN_OF_A_KIND
        ]
        dropped = [
            Finding(level="info", kind="dropped", message=f"{count(rows, 'row')} dropped: {why}.")
            for why, rows in self.dropped.items()
        ]
        return sorted(self._kept + more + dropped, key=lambda found: LEVELS.index(found.level))

    def summary(
        self, returns: Array | None, lengths: Array, sources: "list[SourceSummary]", **more: Any
    ) -> "LogSummary":
        """From each episode's return, if it has one, and its length."""
        return LogSummary(
            episodes=len(lengths),
            mean_return=returns.mean() if returns is not None and len(returns) else None,
            findings=self.as_list(),
            rows=sum(source.rows for source in sources) + self.rows_of_emptied_logs,
            dropped=dict(self.dropped),
            passed_over=dict(self.passed_over),
            returns={} if returns is None else _spread(returns),
            lengths=_spread(lengths),
            sources=sources,
            **more,
        )

    def refuse_errors(self) -> None:
        errors = [found for found in self.as_list() if found.level == "error"]
        if errors:
            kind = NoRewardError if any(each.kind == "no-reward" for each in errors) else InputError
            raise kind("\n".join(each.message for each in errors))


def on_bad_rows(data: DataSettings) -> tuple[Level, str]:
    """How grave they are, and the advice that follows the finding."""
    if data.bad_rows != "error":
        return "warning", ""
    return "error", (
        " Mend the log, or set data.bad_rows to drop_rows (which cuts the episode there) or "
        "drop_episodes."
    )


def log_warnings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        # Validation speaks of a lone episode itself, and a learned simulator does not mind one.
        if finding.level == "warning" and finding.kind != "one-episode":
            logger.warning("%s", finding.message)


class SourceSummary(BaseModel):
    """One file, or several that were read as one table."""

    file: str
    files: int = 1
    format: str
    table: bool = False
    rows: int
    roles: dict[str, list[str]] = {}
    """The columns or arrays that each role was read from."""
    unused: list[str] = []


class LogSummary(BaseModel):
    episodes: int = 0
    transitions: int = 0
    mean_return: float | None = None
    """Over every logged reward of the episodes kept, whether or not its row gave a transition."""
    kept_return: float | None = None
    """The same mean, over only the rewards that the dataset holds."""
    observation_size: int | None
    """None for text. Pixels do not count."""
    images: dict[str, tuple[int, ...]] = {}
    """The shape of each, by name."""
    action: str
    action_parts: dict[str, str] = {}
    """What each part is, by name."""
    findings: list[Finding] = []
    rows: int = 0
    """How many were read."""
    dropped: dict[str, int] = {}
    passed_over: dict[str, int] = {}
    """The lines of text files that are no rows, by what they are."""
    terminals: int = 0
    """How many transitions lead to a true end."""
    returns: dict[str, float] = {}
    """`min`, `p25`, `median`, `p75`, `max` and `std` of the episodes' returns."""
    lengths: dict[str, float] = {}
    period: float | None = None
    """The usual seconds from one row to the next. Plain numbers count as seconds, unless their
    column's name ends in another unit. None without a time column."""
    action_bounds: tuple[list[float], list[float]] | None = None
    sources: list[SourceSummary] = []
    env: str | None = None
    """The environment that the log itself names. It is never made."""
    reference_scores: tuple[float, float] | None = None
    """The returns that the log's metadata gives for a random and an expert policy."""


def _spread(values: Array) -> dict[str, float]:
    if not len(values):
        return {}
    quartiles = np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist()
    names = ("min", "p25", "median", "p75", "max", "std")
    return dict(zip(names, [*quartiles, float(values.std())], strict=True))
