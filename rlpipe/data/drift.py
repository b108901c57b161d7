"""How far new data lies from the data that a policy was trained on."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from rlpipe.data.arrays import Array, Flags
from rlpipe.data.dataset import Dataset
from rlpipe.data.rolling import new_episodes
from rlpipe.spaces.specs import entry_labels
from rlpipe.text import count

SAMPLE_ROWS = 20_000
SAMPLE_EPISODES = 400
REGROUPINGS = 199
MODERATE, LARGE = 0.1, 0.25

Level = Literal["none", "moderate", "large"]
Role = Literal["observation", "action", "reward"]


class ColumnDrift(BaseModel):
    name: str
    role: Role
    distance: float
    """Kolmogorov and Smirnov's: 0 for equal distributions, 1 for ones that do not overlap."""
    shift: float | None
    """Of the mean, in the reference's standard deviations. None if that is constant."""
    outside: float
    """The share of new values beyond the reference's range."""


class Drift(BaseModel):
    level: Level
    summary: str
    new_episodes: int = 0
    return_reference: float
    return_new: float | None = None
    chance: float | None = None
    """The distance that the furthest column stays within in 19 of 20 cases without any drift."""
    columns: list[ColumnDrift] = []
    """The furthest first."""


def measure_drift(new: Dataset, reference: Dataset) -> Drift | None:
    """Compare the episodes that `reference` lacks with it. None if their spaces differ."""
    if new.spaces.mismatch(reference.spaces, "the new data", "the reference"):
        return None
    fresh = new_episodes(new, reference)
    before = float(reference.episodes["return"].mean())
    if not fresh.any():
        return Drift(level="none", summary="No episode is new.", return_reference=before)
    random = np.random.default_rng(0)
    old_rows, old_episodes = _sample(reference, np.ones(len(reference.episodes), bool), random)
    new_rows, later = _sample(new, fresh, random)
    episodes = np.concatenate([old_episodes, later + old_episodes.max() + 1])
    # An episode's rows are far from independent, so whole episodes are regrouped to see what
    # chance alone gives. The first grouping is the real one.
    is_new = np.arange(episodes.max() + 1) > old_episodes.max()
    groupings = np.array([is_new, *(random.permutation(is_new) for _ in range(REGROUPINGS))])
    columns, furthest = [], np.zeros(len(groupings))
    for (name, role), old, recent in zip(_names(new), old_rows.T, new_rows.T, strict=True):
        distances = _distances(np.concatenate([old, recent]), episodes, groupings)
        furthest = np.maximum(furthest, distances)
        columns.append(
            ColumnDrift(
                name=name,
                role=role,
                distance=distances[0],
                shift=(recent.mean() - old.mean()) / old.std() if np.ptp(old) else None,
                outside=((recent < old.min()) | (recent > old.max())).mean(),
            )
        )
    columns.sort(key=lambda column: -column.distance)
    chance = float(np.quantile(furthest, 0.95, method="higher"))
    level, summary = _judge(columns[0], chance, int(fresh.sum()))
    return Drift(
        level=level,
        summary=summary,
        new_episodes=int(fresh.sum()),
        return_reference=before,
        return_new=new.episodes["return"][fresh].mean(),
        chance=chance,
        columns=columns,
    )


def _judge(worst: ColumnDrift, chance: float, episodes: int) -> tuple[Level, str]:
    among = f"in {count(episodes, 'new episode')}"
    furthest = f"{worst.name} is furthest, at a distance of {worst.distance:.2f}"
    if worst.distance < MODERATE:
        return "none", f"No drift {among}: {furthest}."
    if worst.distance <= chance:
        return "none", f"No clear drift {among}: {furthest}, and chance gives up to {chance:.2f}."
    level: Literal["moderate", "large"] = "large" if worst.distance >= LARGE else "moderate"
    return level, f"{level.title()} drift {among}: {furthest}."


def _names(dataset: Dataset) -> list[tuple[str, Role]]:
    observation, action = dataset.spaces.observation.logged, dataset.spaces.action
    return [
        *((name, "observation") for name in observation.names or entry_labels(observation)),
        *((name, "action") for name in action.labels),
        ("reward", "reward"),
    ]


def _sample(dataset: Dataset, chosen: Flags, random: np.random.Generator) -> tuple[Array, Array]:
    """Some rows' observation, action and reward, and a number for each one's episode."""
    episodes = dataset.episodes[chosen]
    if len(episodes) > SAMPLE_EPISODES:
        episodes = episodes[np.sort(random.choice(len(episodes), SAMPLE_EPISODES, replace=False))]
    ends = np.cumsum(episodes["length"])
    picks = np.sort(random.choice(ends[-1], min(ends[-1], SAMPLE_ROWS), replace=False))
    which = np.searchsorted(ends, picks, "right")
    rows = dataset.table[episodes["start"][which] + picks - (ends - episodes["length"])[which]]
    layout, logged = dataset.layout, dataset.spaces.observation.logged.size
    values = np.column_stack([rows[:, :logged], rows[:, layout.action.start : layout.reward + 1]])
    return values.astype(float), np.unique(which, return_inverse=True)[1]


def _distances(values: Array, episodes: Array, groupings: Flags) -> Array:
    """For each way to part the episodes in two, the largest gap at any of the percentiles."""
    levels = np.unique(np.quantile(values, np.linspace(0, 1, 201), method="lower"))
    counts = np.zeros((groupings.shape[1], len(levels)))
    np.add.at(counts, (episodes, np.searchsorted(levels, values)), 1)
    one, other = groupings @ counts.cumsum(1), ~groupings @ counts.cumsum(1)
    return np.asarray(np.abs(one / one[:, -1:] - other / other[:, -1:]).max(1))
