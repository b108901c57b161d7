"""The baseline's rewards by today's formula, and a record's improvement on them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from rlpipe.config.control import ControlPipeline
from rlpipe.data.arrays import Array
from rlpipe.data.dataset import Dataset
from rlpipe.formulas.columns import named
from rlpipe.formulas.expression import Expression, Variable, quoted
from rlpipe.spaces.specs import reading_names
from rlpipe.store.documents import DamagedError
from rlpipe.store.store import Store
from rlpipe.validation.statistics import Interval

CONFIDENCE = 0.99
"""Of each bound. It is above the gate's, since a record is looked at again and again."""
BATCHES = 20


@dataclass(frozen=True)
class Spread:
    """A series by its batch means, since neighbouring steps are alike."""

    mean: float
    variance: float
    """Of its mean, times its length."""
    length: int
    batches: Array

    @classmethod
    def of(cls, values: Array) -> "Spread":
        batches = np.array([*map(np.mean, np.array_split(values, BATCHES))])
        variance = len(values) * batches.var(ddof=1) / BATCHES
        return cls(float(values.mean()), float(variance), len(values), batches)

    def minus(self, usual: "Spread") -> Interval:
        """The difference of the means.

        A short record may have missed the plant's rare upsets, or met one, so its variance is
        pooled with the baseline's, and is never taken to be less.
        """
        pooled = max(math.sqrt(self.variance * usual.variance), usual.variance)
        error = math.sqrt(pooled / self.length + usual.variance / usual.length)
        mean, margin = self.mean - usual.mean, stdtrit(BATCHES - 1, CONFIDENCE) * error
        return Interval(mean=mean, low=mean - margin, high=mean + margin)


@dataclass(frozen=True)
class Baseline:
    rewards: Array
    returns: Array | None = None
    """Where an episode can end, lasting longer is part of doing well, so these are compared."""


def reward_formula(settings: ControlPipeline) -> Expression | None:
    if (data := settings.data) is None:
        return None
    return Expression(data.reward or quoted((data.columns.reward or ["reward"])[0]), "data.reward")


def tag_of(variable: Variable, tags: Sequence[str]) -> str:
    """Empty where it names none of them."""
    found = named(variable.name, tags)
    return found[0] if len(found) == 1 else ""


def baseline_of(logs: Sequence[str], settings: ControlPipeline, store: Store) -> Baseline:
    """From the earliest log that today's formula can score. Later ones hold champions' steps."""
    for reference in logs:
        if (artifact := store.get(reference)) is None:
            continue
        dataset = Dataset(artifact.path)
        table, layout = dataset.table, dataset.layout
        if same_reward(reference, settings, store):
            rewards = table[:, layout.reward].astype(float)
        else:
            rewards = scored(dataset, table, reward_formula(settings))
        if (known := np.isfinite(rewards)).any():
            ends = settings.env and table[:, layout.terminated].any()
            returns = np.add.reduceat(np.where(known, rewards, 0), dataset.episodes["start"])
            return Baseline(rewards[known], returns if ends else None)
    return Baseline(np.zeros(0))


def same_reward(log: str, settings: ControlPipeline, store: Store) -> bool:
    """Whether that dataset was scored by today's formula, however that is spaced."""
    with suppress(DamagedError):
        if manifest := store.manifest(log):
            then = (manifest.settings.get("data") or {}).get("reward")
            return _terms(then) == _terms(settings.data.reward if settings.data else None)
    return False


def _terms(formula: str | None) -> list[str]:
    return sorted(term.text for term in Expression(formula or "0", "data.reward").terms())


def scored(dataset: Dataset, table: Array, formula: Expression | None) -> Array:
    """Of its last rows, or a changed copy. NaN where a column or a neighbouring step is lacking."""
    layout, action = dataset.layout, dataset.spaces.action
    readings, actions = reading_names(dataset.spaces.observation), action.labels
    episodes = np.repeat(np.arange(len(dataset.episodes)), dataset.episodes["length"])
    episodes = episodes[len(episodes) - len(table) :]

    def lookup(variable: Variable, shift: int) -> Array:
        tag = tag_of(variable, [*readings, *actions])
        if tag in readings:
            side = layout.next_observation if shift > 0 else layout.observation
            column, shift = table[:, side][:, readings.index(tag)], shift - (shift > 0)
        elif tag:
            column = table[:, layout.action][:, actions.index(tag)] + action.start
        else:
            return np.full(len(table), np.nan)
        rows = np.arange(len(table)) + shift
        inside = (rows == rows % len(table)) & (np.roll(episodes, -shift) == episodes)
        return np.where(inside, np.roll(column, -shift).astype(float), np.nan)

    if formula is None:
        return np.full(len(table), np.nan)
    columns = {read: lookup(*read) for read in formula.reads}
    with np.errstate(all="ignore"):
        values = formula.value(lambda *read: columns[read])
    return np.asarray(values + 0 * sum(columns.values(), np.zeros(len(table))))
