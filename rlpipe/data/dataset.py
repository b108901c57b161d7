"""A dataset on disk: one packed float32 table in raw units, and an index of its episodes."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rlpipe.spaces import Floats, Spaces

EPISODE = np.dtype([("start", "<i8"), ("length", "<i8"), ("return", "<f8"), ("key", "<u8")])


@dataclass(frozen=True)
class Layout:
    """Where each field lies in a row. An episode's rows follow each other in order."""

    observation: slice
    next_observation: slice
    action: slice
    """In the environment's units, or the index of a choice counted from 0."""
    reward: int
    terminated: int
    """1 where the next observation is a true end, whose value is zero."""
    last: int
    """1 on an episode's last row, whatever ended it."""

    @classmethod
    def of(cls, spaces: Spaces) -> "Layout":
        size = spaces.observation.size
        end = 2 * size + spaces.action.columns
        return cls(
            slice(0, size), slice(size, 2 * size), slice(2 * size, end), end, end + 1, end + 2
        )

    @property
    def width(self) -> int:
        return self.last + 1


class Statistics(BaseModel):
    observation_mean: list[float]
    observation_std: list[float]
    reward_mean: float
    reward_std: float
    reward_min: float
    reward_max: float


class Description(BaseModel):
    format: int = 1
    spaces: Spaces
    rows: int
    statistics: Statistics


class Dataset:
    """A dataset folder, mapped and not copied."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        description = Description.model_validate_json((folder / "dataset.json").read_text())
        self.spaces = description.spaces
        self.statistics = description.statistics
        self.layout = Layout.of(self.spaces)
        shape = (description.rows, self.layout.width)
        self.table: Floats = np.memmap(folder / "table.f32", "<f4", "r", shape=shape)

    @cached_property
    def episodes(self) -> NDArray[np.void]:
        """`start`, `length`, `return` and `key`, a hash of the episode's first row."""
        episodes: NDArray[np.void] = np.load(self.folder / "episodes.npy", allow_pickle=False)
        return episodes

    def held_out(self, share: float) -> NDArray[np.bool_]:
        """Which episodes training must not see. It goes by content, so new logs change nothing."""
        return self.episodes["key"] / 2.0**64 < share

    def rows_of(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The row numbers of the chosen episodes."""
        return np.flatnonzero(np.repeat(chosen, self.episodes["length"]))


def write_dataset(folder: Path, spaces: Spaces, table: Floats) -> None:
    """Store rows that are already packed, and whose final row has `last` set."""
    layout = Layout.of(spaces)
    ends = np.flatnonzero(table[:, layout.last]) + 1
    episodes = np.zeros(len(ends), EPISODE)
    episodes["start"] = np.concatenate([[0], ends[:-1]])
    episodes["length"] = ends - episodes["start"]
    rewards = table[:, layout.reward].astype(np.float64)
    episodes["return"] = np.add.reduceat(rewards, episodes["start"])
    episodes["key"] = [
        int.from_bytes(hashlib.sha256(table[start, : layout.terminated].tobytes()).digest()[:8])
        for start in episodes["start"]
    ]
    observations = table[:, layout.observation].astype(np.float64)
    statistics = Statistics(
        observation_mean=observations.mean(0).tolist(),
        observation_std=observations.std(0).tolist(),
        reward_mean=rewards.mean(),
        reward_std=rewards.std(),
        reward_min=rewards.min(),
        reward_max=rewards.max(),
    )
    folder.mkdir(parents=True, exist_ok=True)
    table.astype("<f4").tofile(folder / "table.f32")
    np.save(folder / "episodes.npy", episodes)
    description = Description(spaces=spaces, rows=len(table), statistics=statistics)
    (folder / "dataset.json").write_text(description.model_dump_json())
