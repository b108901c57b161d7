"""A dataset's rows as unbroken stretches of time, and which of them are kept for the judge."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlpipe.data.dataset import Dataset
from rlpipe.data.windows import windows_of
from rlpipe.plant.roles import Roles

MOST_VALUES = 8_000_000
"""Of a larger log the latest rows are taken."""
_RARE_SHARE, _RARE_VISITS = 0.05, 30
_FINE, _PILED = 50, 0.01


def first_judged_row(dataset: Dataset) -> int:
    """The judge has the last third, so a policy is tested on a later time than it learned from."""
    return 2 * len(dataset.table) // 3


def learning_rows(dataset: Dataset, holdout: float = 0.0) -> NDArray[Any]:
    """Those before the judge's, without the episodes that are held out for an estimator."""
    rows = np.arange(first_judged_row(dataset))
    kept = np.repeat(~dataset.held_out(holdout), dataset.episodes["length"])[rows]
    return rows[kept] if kept.any() else rows


def latest_rows(dataset: Dataset, count: float = np.inf) -> NDArray[Any]:
    return np.arange(int(max(0, len(dataset.table) - count)), len(dataset.table))


class PlantLog:
    """Values are in their own units. Frames and windows are as control.py describes them."""

    def __init__(self, dataset: Dataset, rows: NDArray[Any], roles: Roles | None = None) -> None:
        layout, self.spaces, self.roles = dataset.layout, dataset.spaces, roles or Roles()
        rows, steps = rows[-(MOST_VALUES // layout.width) :], dataset.test_steps
        table = torch.tensor(dataset.table[rows])
        self.probed = torch.tensor(
            np.zeros(len(rows), bool) if steps is None else steps[rows].any(1)
        )
        """Whether a probe's random step was in force in each row."""
        before, after = table[:, layout.observation], table[:, layout.next_observation]
        self.rewards, self.terminated = table[:, layout.reward], table[:, layout.terminated]
        self.masks = layout.mask and table[:, layout.mask]
        self.size, self.readings = before.shape
        self.rows = torch.arange(self.size)

        # An episode that `data.episode_length` cut off goes on in the next.
        goes_on = (table[:-1, layout.last] == 0) | (after[:-1] == before[1:]).all(1)
        opens = torch.cat([torch.tensor([True]), ~goes_on | (self.terminated[:-1] > 0)])
        firsts, stretch = opens.nonzero()[:, 0], opens.cumsum(0) - 1
        self.age = self.rows - firsts[stretch]
        """How many rows of its stretch lie before each row."""
        self.left = torch.cat([firsts[1:], torch.tensor([self.size])])[stretch] - self.rows
        """How many it has from each row on."""
        self._before, self._after = before, after
        self._layout = replace(layout, action=slice(self.readings, -1), last=-1)
        self._set_actions(self.encoded(table[:, layout.action]))

    def encoded(self, actions: Tensor) -> Tensor:
        """From a table's columns to a frame's."""
        encoded: Tensor = self.spaces.action.encode(actions + self.spaces.action.start, torch)
        return encoded

    def decoded(self, frames: Tensor) -> Tensor:
        """The frames' actions, as a table holds them."""
        values: Tensor = self.spaces.action.decode(frames[..., self.readings :], torch)
        return values - self.spaces.action.start

    def with_actions(self, actions: Tensor) -> "PlantLog":
        changed = copy.copy(self)
        changed._set_actions(actions)
        return changed

    def without(self, readings: set[int]) -> "PlantLog":
        """As a model sees it that leaves these out."""
        changed = copy.copy(self)
        changed.seen = [n for n in self.seen if n not in readings]
        changed.predicted = [n for n in self.predicted if n not in readings]
        return changed

    def _set_actions(self, actions: Tensor) -> None:
        self.actions = actions
        self._table = torch.cat([self._before, actions, self.left[:, None] == 1], 1)
        self.frames = self.windows(self.rows, 1)[:, 0]
        self.next_frames = torch.cat([self._after, actions], 1)
        self.low = torch.minimum(self.frames.amin(0), self.next_frames.amin(0))
        self.high = torch.maximum(self.frames.amax(0), self.next_frames.amax(0))

    @property
    def width(self) -> int:
        return self.frames.shape[1]

    @cached_property
    def predicted(self) -> list[int]:
        return [n for n in self.seen if n < self.readings and n not in self.roles.loads]

    @cached_property
    def seen(self) -> list[int]:
        """The columns of a frame that a model sees."""
        hidden = {*self.roles.setpoints, *self.roles.unrelated}
        hidden |= {*self.spaces.observation.derived_entries}
        return [n for n in range(self.width) if n not in hidden]

    @cached_property
    def walls(self) -> Tensor:
        """The readings' least and greatest values in a rollout, which keep an unstable one finite.

        They lie far outside the log, unless a reading piles up at an edge, as a level does that
        overflows. One with few values may do that only because it is rounded.
        """
        low, high, readings = (x[..., : self.readings] for x in (self.low, self.high, self.frames))
        edges, readings = torch.stack([low, high]), readings[thinned(self.rows, 20_000)]
        apart = (readings[:, None] - edges).abs() / (high - low)
        at_edge, near = ((apart <= share).float().mean(0) for share in (0.002, 0.02))
        fine = (readings.sort(0).values.diff(dim=0) > 0).sum(0) > _FINE
        piled = fine & (at_edge > _PILED) & (at_edge > near / 2)
        return edges + torch.tensor([[-2], [2]]) * (high - low) * ~piled

    @property
    def moves(self) -> Tensor:
        return self.actions - self.frames[:, self.readings :]

    @cached_property
    def smooth(self) -> bool:
        """Whether the amounts move bit by bit, as under a plant's feedback loop."""
        gentle = self.moves.square().mean(0) <= self.actions.var(0) / 4
        amounts = len(self.spaces.action.amounts)
        return bool(amounts and gentle[:amounts].all())

    @cached_property
    def rare(self) -> Tensor:
        """Whether each entry of an action is a choice's value that was too seldom tried to know."""
        rare = (self.actions.mean(0) < _RARE_SHARE) & ((self.moves > 0).sum(0) < _RARE_VISITS)
        return rare & (torch.arange(len(rare)) >= len(self.spaces.action.amounts))

    def windows(self, rows: Tensor, steps: int) -> Tensor:
        """The frames up to each row. Before a stretch the plant is taken to rest."""
        found: Tensor = windows_of(self._table, self._layout, rows.flatten(), steps, xp=torch)
        return found.view(*rows.shape, *found.shape[1:])

    def with_history(self, steps: int) -> Tensor:
        """The rows whose window is all real, or else the better half of them."""
        needed = 0 if steps == 1 else min(steps, int(self.age.median()))
        return self.rows[self.age >= needed]

    def transitions(self, steps: int) -> Tensor:
        """Those of them that show what followed. After a true end, many logs have a filler."""
        rows = self.with_history(steps)
        going = rows[self.terminated[rows] == 0]
        return going if 2 * len(going) > len(rows) else rows

    def following(self, rows: Tensor, steps: int) -> Tensor:
        """Each row and those after it, going round at the log's end."""
        return (rows[..., None] + torch.arange(steps)) % self.size


def split(dataset: Dataset, roles: Roles) -> list[PlantLog]:
    """All rows, those that policies learn from, and the judge's."""
    rows, first = latest_rows(dataset), first_judged_row(dataset)
    return [PlantLog(dataset, each, roles) for each in (rows, rows[:first], rows[first:])]


def thinned(rows: Tensor, most: int) -> Tensor:
    """Drawn at random but always alike. Every n-th row could fall in step with a period."""
    if len(rows) <= most:
        return rows
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order[:most].sort()[0]]


def spread_of(values: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 where it never moves."""
    spread = values.std(0, correction=0)
    return torch.where(spread > 1e-6 * values.abs().amax(0) + 1e-12, spread, 1.0)
