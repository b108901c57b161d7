"""A dataset's rows as unbroken stretches of time, in the form that the simulator takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.dataset import Dataset
from rlpipe.policy.history import Pair

MOST_VALUES = 8_000_000
"""Of a larger log the latest rows are taken."""


@dataclass(frozen=True)
class Roles:
    """Observations, by position, that the simulator replays from the log and does not predict."""

    exogenous: Sequence[int] = ()
    setpoints: Sequence[int] = ()
    """They reach the plant only through the controller, so the model must not see them."""


def setpoints_among(pairs: Sequence[Pair], dataset: Dataset) -> list[int]:
    """Those that mostly stand still or are followed. A reward may also subtract a mere load."""
    rows, layout = dataset.table[:: len(dataset.table) // 20_000 + 1], dataset.layout
    now, then = rows[:, layout.observation], rows[:, layout.next_observation]

    def is_set(reading: int, setpoint: int) -> bool:
        error = np.abs(now[:, setpoint] - now[:, reading]).mean()
        return bool(
            np.mean(now[:, setpoint] == then[:, setpoint]) > 0.5 or error < now[:, setpoint].std()
        )

    return sorted(
        {p.setpoint for p in pairs if p.setpoint is not None and is_set(p.reading, p.setpoint)}
    )


class Log:
    """A frame is the readings, and then the action that was applied before them.

    Values are in their own units, and a discrete action is one-hot.
    """

    def __init__(self, dataset: Dataset, rows: slice, roles: Roles) -> None:
        layout, self.spaces, self.roles = dataset.layout, dataset.spaces, roles
        table = torch.tensor(np.asarray(dataset.table[rows][-(MOST_VALUES // layout.width) :]))
        before, after = table[:, layout.observation], table[:, layout.next_observation]
        self.actions = table[:, layout.action]
        self.discrete = self.spaces.action.kind == "discrete"
        if self.discrete:
            self.actions = torch.eye(self.spaces.action.size)[self.actions[:, 0].long()]
        self.rewards, self.terminated = table[:, layout.reward], table[:, layout.terminated]
        self.masks = layout.mask and table[:, layout.mask]
        self.size, self.readings = len(table), before.shape[1]

        # An episode that `data.episode_length` cut off goes on in the next.
        goes_on = (table[:-1, layout.last] == 0) | (after[:-1] == before[1:]).all(1)
        opens = torch.cat([torch.tensor([True]), ~goes_on | (self.terminated[:-1] > 0)])
        firsts, stretch, self.rows = (
            opens.nonzero()[:, 0],
            opens.cumsum(0) - 1,
            torch.arange(self.size),
        )
        self.age = self.rows - firsts[stretch]
        """How many rows of its stretch lie before each row."""
        self.left = torch.cat([firsts[1:], torch.tensor([self.size])])[stretch] - self.rows
        """How many it has from each row on."""
        self._before, self._after = before, after
        self.set_actions(self.actions)

    def set_actions(self, actions: Tensor) -> None:
        self.actions = actions
        self.frames = torch.cat([self._before, actions[self.rows - (self.age > 0).long()]], 1)
        self.next_frames = torch.cat([self._after, actions], 1)
        self.low = torch.minimum(self.frames.amin(0), self.next_frames.amin(0))
        self.high = torch.maximum(self.frames.amax(0), self.next_frames.amax(0))

    @property
    def width(self) -> int:
        return self.frames.shape[1]

    @cached_property
    def predicted(self) -> list[int]:
        replayed = {*self.roles.exogenous, *self.roles.setpoints}
        return [n for n in range(self.readings) if n not in replayed]

    @cached_property
    def smooth(self) -> bool:
        """Whether the actions move bit by bit, as under a plant's feedback loop."""
        moves = (self.actions - self.frames[:, self.readings :]).square().mean(0)
        return not self.discrete and bool((moves <= self.actions.var(0) / 4).all())

    def windows(self, rows: Tensor, steps: int) -> Tensor:
        """The frames up to each row, oldest first. Before a stretch the plant is taken to rest."""
        back = torch.minimum(torch.arange(steps - 1, -1, -1), self.age[rows][..., None])
        return self.frames[rows[..., None] - back]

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


def thinned(rows: Tensor, most: int) -> Tensor:
    """Drawn at random but always alike. Every n-th row could fall in step with a period."""
    if len(rows) <= most:
        return rows
    return rows[
        torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most].sort()[0]
    ]


def spread_of(values: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 where it never moves."""
    spread = values.std(0, correction=0)
    return torch.where(spread > 1e-6 * values.abs().amax(0) + 1e-12, spread, 1.0)
