"""Where batches come from: the mapped log, the frames collected so far, or a mix of both.

An update's rows depend on the seed, the update's number and the frames so far alone.
"""

import logging
import warnings

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.dataset import Dataset, Layout
from rlpipe.errors import InputError
from rlpipe.policy.scaler import Scaler
from rlpipe.spaces.specs import Floats
from rlpipe.training.compute.machine import available_memory, read_ahead
from rlpipe.training.experience.batch import Batch, BatchBuilder
from rlpipe.training.experience.priorities import Priorities

logger = logging.getLogger(__name__)

_ROWS_A_BLOCK = 8192
"""Rows are drawn for many updates at once, since each call costs more than its work."""
_ONLINE_UPDATES_A_BLOCK = 32
"""Fewer for collected frames, since the newest wait for the next block."""


def _uniform(seed: int, block: int, rows: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, block]).random(rows)).to(device)


class LogReplay:
    def __init__(
        self,
        dataset: Dataset,
        gather: BatchBuilder,
        *,
        seed: int,
        device: torch.device,
        holdout: float = 0.0,
        end: int | None = None,
        smoothing: int = 1,
    ) -> None:
        """Rows from `end` on are never read, nor are the held-out episodes."""
        self._gather, self._seed = gather, seed
        self.most_updates = 1 if gather.images else _ROWS_A_BLOCK
        """For which one block may be drawn."""
        table = dataset.table[:end] if smoothing == 1 else smoothed(dataset, smoothing)[:end]
        self._table = _on_device(table, device)
        self.returns: Tensor | None = None
        """Each row's scaled return-to-go, for the losses that need it."""
        # Episodes are kept as ranges, which cost nothing for each row.
        episodes = dataset.episodes[~dataset.held_out(holdout)]
        episodes = episodes[episodes["start"] < len(self._table)]
        episodes["length"] = np.minimum(episodes["length"], len(self._table) - episodes["start"])
        if not len(episodes):
            raise InputError(
                "Every episode of the log is held out for validation, so none is left to train "
                "on. Add episodes, or lower `validation.holdout`."
            )
        ends = np.cumsum(episodes["length"])
        self._size = int(ends[-1])
        self._ends = torch.tensor(ends, device=device)
        self._shifts = torch.tensor(episodes["start"] + episodes["length"] - ends, device=device)

    def block(self, number: int, count: int) -> Batch:
        rows = (_uniform(self._seed, number, count, self._table.device) * self._size).long()
        if self._size < len(self._table):
            rows += self._shifts[torch.searchsorted(self._ends, rows, right=True)]
        return self._gather(self._table, rows, returns=self.returns, seed=(self._seed, number))


def smoothed(dataset: Dataset, steps: int) -> Floats:
    """The table, with each amount as the mean of the coming `steps` in its episode.

    A person pauses and trembles, so a clone of single steps stalls where they paused. The mean
    carries it on as a chunk of actions would, and leaves the policy with no state to serve.
    """
    table, episodes = np.array(dataset.table), dataset.episodes
    columns = dataset.layout.action.start + np.array(dataset.spaces.action.amounts, int)
    last = np.repeat(episodes["start"] + episodes["length"] - 1, episodes["length"])
    amounts, rows = table[:, columns], np.arange(len(table))
    table[:, columns] = sum(amounts[np.minimum(rows + n, last)] for n in range(steps)) / steps
    return table


def _on_device(table: Floats, device: torch.device) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
        mapped = torch.from_numpy(table)
    if device.type != "cpu":
        try:
            return mapped.to(device)
        except torch.OutOfMemoryError:
            raise InputError(
                f"The log's table takes {table.nbytes / 1e9:.1f} GB, more than {device} has free. "
                "Set `runtime.device: cpu`, or train on less of it with `data.window`."
            ) from None
    if table.nbytes > available_memory():
        logger.warning(
            "The log's table takes %.1f GB, more than this machine can keep in memory. "
            "Updates will wait for the disk.",
            table.nbytes / 1e9,
        )
    else:
        read_ahead(table)
    return mapped


class OnlineReplay:
    """Every collected frame, as a dataset's rows. The copies of the environment take turns."""

    def __init__(
        self,
        layout: Layout,
        gather: BatchBuilder,
        *,
        capacity: int,
        copies: int,
        seed: int,
        device: torch.device,
        window: int | None = None,
        priorities: Priorities | None = None,
    ) -> None:
        """Batches come from the latest `window` frames."""
        self._window, self._priorities = window or capacity, priorities
        self.layout = layout
        self.copies = copies
        self.size = 0
        self._gather, self._seed = gather, seed
        self.notes, self.images = gather.notes, gather.images
        self._table = torch.empty(capacity, self.notes.width, device=device)
        self.most_updates = 1 if gather.images or priorities or window else _ONLINE_UPDATES_A_BLOCK
        self.drawn = (-1, 0)
        """The latest block's number, and the frames that there were when it was drawn."""

    def extend(self, rows: Floats) -> None:
        self._table[self.size : self.size + len(rows)] = torch.from_numpy(rows)
        self.size += len(rows)

    def seen(self, rows: Floats, copies: list[int]) -> Tensor:
        """What the policy has seen in these copies. `rows` is the coming tick's, filled so far."""
        values = torch.from_numpy(rows[copies]).to(self._table.device)
        if not self.notes.stood:
            return self.filled(values[:, self.layout.stored])
        coming = self.size + torch.tensor(copies, device=values.device)
        self._table[coming] = values
        return self.filled(self._gather.seen(self._table, coming, self.copies, values))

    def stored(self, observation: Floats) -> Floats:
        """A flat observation as a row holds it."""
        return self.images.stored(observation[None])[0] if self.images else observation

    def filled(self, stored: Tensor) -> Tensor:
        if self.images is None:
            return stored
        flat = self.images.filled(stored.cpu().numpy(), self.layout.observation.stop)
        return torch.from_numpy(flat).to(stored.device)

    def cut(self, row: int) -> None:
        """End an episode at `row`, as a time limit would."""
        self._table[row, self.layout.last] = 1

    def rows(self, start: int = 0) -> Floats:
        return self._table[start : self.size].cpu().numpy()

    def block(self, number: int, count: int) -> Batch:
        if self.drawn[0] != number:
            self.drawn = number, self.size
        size, uniform = self.drawn[1], _uniform(self._seed, number, count, self._table.device)
        first = max(size - self._window, 0)
        if self._priorities:
            rows = self._priorities.draw(uniform, first, size)
        else:
            rows = (uniform * (size - first)).long() + first
        return self._gather(self._table[:size], rows, self.copies, seed=(self._seed, number))

    def latest(self, count: int) -> tuple[Batch, Tensor]:
        """The last frames in order, and which of them end an episode."""
        table = self._table[: self.size]
        rows = torch.arange(self.size - count, self.size, device=table.device)
        return self._gather(table, rows, self.copies), table[rows, self.layout.last] > 0


class Batches:
    """Each update's batch, from a block that is drawn for several updates."""

    def __init__(self, size: int, log: LogReplay | None, online: OnlineReplay | None) -> None:
        self._size, self._replays = size, (log, online)
        most = min(replay.most_updates for replay in self._replays if replay)
        self._updates = min(max(_ROWS_A_BLOCK // size, 1), most)
        self._drawn_for: tuple[int, int] | None = None
        self._batches: list[Batch] = []

    def __call__(self, update: int, share: float) -> Batch:
        """Exactly `round(share * size)` logged transitions, and then collected ones."""
        (number, place), logged = divmod(update, self._updates), round(share * self._size)
        if self._drawn_for != (number, logged):
            blocks = [
                replay.block(number, self._updates * count)
                for replay, count in zip(self._replays, (logged, self._size - logged), strict=True)
                if replay and count
            ]
            fields = [
                torch.cat([torch.unflatten(part, 0, (self._updates, -1)) for part in parts], 1)
                for parts in zip(*blocks, strict=True)
            ]
            self._batches = [Batch._make(each) for each in zip(*fields, strict=True)]
            self._drawn_for = number, logged
        return self._batches[place]


def returns_to_go(
    dataset: Dataset, gamma: float, scaler: Scaler | None = None, end: int | None = None
) -> Floats:
    """Each row's discounted rewards to come, in raw units, less the `scaler`'s penalties.

    Past a time limit, the episode's least reward is taken to go on. Adding nothing there would
    overstate the value wherever rewards are negative.
    """
    from scipy.signal import lfilter

    table = dataset.table[:end]
    returns = np.empty(len(table), np.float32)
    for start, length in dataset.episodes[["start", "length"]].tolist():
        if not len(rows := table[start : start + length]):
            break
        rewards = rows[::-1, dataset.layout.reward].astype(np.float64)
        if scaler and scaler.penalises:
            rewards -= penalties(scaler, rows[:, dataset.layout.next_observation])[::-1]
        if not rows[-1, dataset.layout.terminated]:
            rewards[0] += gamma * min(rewards.min(), 0) / (1 - gamma)
        returns[start : start + length] = lfilter([1], [1, -gamma], rewards)[::-1]
    return returns


def penalties(scaler: Scaler, observations: Floats) -> Floats:
    """What readings beyond their limits cost, in raw reward units."""
    costs = scaler.penalty(torch.tensor(observations, device=scaler.mean.device))
    return (costs / scaler.reward_scale).cpu().numpy()
