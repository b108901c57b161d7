"""A dataset on disk: one packed float32 table in raw units, and an index of its episodes."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rlpipe.data.image_store import ImageStore
from rlpipe.errors import InputError
from rlpipe.spaces.images import KEY_COLUMNS
from rlpipe.spaces.specs import Floats, Spaces

FORMAT = 3
EPISODE = np.dtype([("start", "<i8"), ("length", "<i8"), ("return", "<f8"), ("key", "<u8")])
BLOCK_BYTES = 8 << 20
TEST_STEPS = "test_steps.npy"


def blocks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Ranges of rows that are small enough to hold in memory, a few copies at a time."""
    size = max(1, BLOCK_BYTES // max(1, row_bytes))
    for start in range(0, rows, size):
        yield slice(start, min(start + size, rows))


@dataclass(frozen=True)
class Layout:
    """Where each field lies in a row. An episode's rows follow each other in order."""

    observation: slice
    next_observation: slice
    """The readings. Where there are images, their key follows each of the two."""
    action: slice
    """The value of each part. A `discrete` action is counted from 0."""
    reward: int
    terminated: int
    """1 where the next observation is a true end, whose value is zero."""
    last: int
    """1 on an episode's last row, whatever ended it."""
    mask: slice | None = None
    """1 for each choice that was allowed, where the log says so."""
    next_mask: slice | None = None
    """The same for the next observation. It always allows some choice."""

    @classmethod
    def of(cls, spaces: Spaces, masked: bool = False) -> "Layout":
        size, columns, choices = (
            spaces.observation.size,
            spaces.observation.columns,
            spaces.action.size,
        )
        end = 2 * columns + spaces.action.columns
        masks = end + 3
        return cls(
            observation=slice(0, size),
            next_observation=slice(columns, columns + size),
            action=slice(2 * columns, end),
            reward=end,
            terminated=end + 1,
            last=end + 2,
            mask=slice(masks, masks + choices) if masked else None,
            next_mask=slice(masks + choices, masks + 2 * choices) if masked else None,
        )

    @cached_property
    def stored(self) -> slice:
        """The observation with its images' key."""
        return slice(0, self.next_observation.start)

    @cached_property
    def next_stored(self) -> slice:
        return slice(self.next_observation.start, self.action.start)

    def image_keys(self, rows: Floats) -> Floats:
        keys = [rows[:, side][:, -KEY_COLUMNS:] for side in (self.stored, self.next_stored)]
        return np.vstack(keys)

    @property
    def width(self) -> int:
        return self.next_mask.stop if self.next_mask else self.last + 1


class Statistics(BaseModel):
    observation_mean: list[float]
    observation_std: list[float]
    reward_mean: float
    reward_std: float
    reward_min: float
    reward_max: float


class Description(BaseModel):
    format: int = FORMAT
    spaces: Spaces
    masked: bool = False
    rows: int
    statistics: Statistics


class Dataset:
    """A dataset folder, mapped and not copied."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        document = json.loads((folder / "dataset.json").read_bytes())
        if document["format"] > FORMAT:
            raise InputError(
                f"The dataset in {folder} has format {document['format']}, and this rlpipe reads "
                f"up to {FORMAT}. Upgrade rlpipe."
            )
        description = Description.model_validate(document)
        self.spaces = description.spaces
        self.statistics = description.statistics
        self.layout = Layout.of(self.spaces, description.masked)
        shape = (description.rows, self.layout.width)
        self.table: Floats = (
            np.memmap(folder / "table.f32", "<f4", "r", shape=shape)
            if description.rows
            else np.empty(shape, np.float32)
        )

    @cached_property
    def episodes(self) -> NDArray[np.void]:
        """`start`, `length`, `return` and `key`, a hash of the row that the episode first had."""
        episodes: NDArray[np.void] = np.load(self.folder / "episodes.npy", allow_pickle=False)
        return episodes

    @cached_property
    def test_steps(self) -> Floats | None:
        """`(rows, parts)`: the random step that a probe had added to each action, and else 0."""
        file = self.folder / TEST_STEPS
        return np.load(file, "r", allow_pickle=False) if file.exists() else None

    @cached_property
    def images(self) -> ImageStore | None:
        return ImageStore.of(self.spaces.observation, self.folder, writable=False)

    def filled(self, stored: Floats) -> Floats:
        """Observations or windows of its table, with pixels in place of keys."""
        return self.images.filled(stored, self.spaces.observation.size) if self.images else stored

    def held_out(self, share: float) -> NDArray[np.bool_]:
        """Which episodes training must not see. It goes by content, so new logs change nothing."""
        held: NDArray[np.bool_] = np.asarray(self.episodes["key"] / 2.0**64 < share)
        return held & ~held.all()  # Some must be left to learn from.

    def terminated(self, episodes: NDArray[np.void]) -> NDArray[np.bool_]:
        """Whether each of these came to a true end, and was not cut off."""
        last = episodes["start"] + episodes["length"] - 1
        return np.asarray(self.table[last, self.layout.terminated] > 0)

    def stretch_ends(self) -> NDArray[np.bool_]:
        """The rows that the next does not go on from. `data.episode_length` cuts no stretch."""
        layout, cuts = self.layout, self.episodes["start"][1:] - 1
        before, after = self.table[cuts], self.table[cuts + 1]
        joined = (before[:, layout.next_observation] == after[:, layout.observation]).all(1)
        ends = np.asarray(self.table[:, layout.last] > 0)
        ends[cuts] = ~joined | (before[:, layout.terminated] > 0)
        return ends

    def rows_of(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The row numbers of the chosen episodes."""
        return np.flatnonzero(np.repeat(chosen, self.episodes["length"]))


class DatasetWriter:
    """Takes packed rows a block at a time. An episode may span blocks."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._layout = layout
        (folder / "table.f32").write_bytes(b"")
        self._rows = 0

    def append(self, rows: Floats) -> None:
        with (self._folder / "table.f32").open("ab") as file:
            file.write(np.ascontiguousarray(rows, "<f4").data)
        self._rows += len(rows)

    def finish(self, spaces: Spaces) -> None:
        """Index the table. That reads it back, so the result cannot depend on how it was fed."""
        layout = self._layout
        shape = (self._rows, layout.width)
        table = np.asarray(np.memmap(self._folder / "table.f32", "<f4", "r", shape=shape))
        episodes, statistics = index_table(table, layout)
        np.save(self._folder / "episodes.npy", episodes)
        description = Description(
            spaces=spaces, masked=layout.mask is not None, rows=self._rows, statistics=statistics
        )
        (self._folder / "dataset.json").write_text(description.model_dump_json(), "utf-8")


def index_table(table: Floats, layout: Layout) -> tuple[NDArray[np.void], Statistics]:
    rewards = np.empty(len(table))
    last = np.empty(len(table), bool)
    mean = squares = np.zeros(layout.observation.stop)
    for block in blocks(len(table), table.strides[0]):
        rows = table[block]
        rewards[block], last[block] = rows[:, layout.reward], rows[:, layout.last]
        # Chan's update, which stays exact for values far from zero.
        observations = rows[:, layout.observation].astype(np.float64)
        shift, weight = observations.mean(0) - mean, len(rows) / block.stop
        squares = squares + observations.var(0) * len(rows) + shift**2 * block.start * weight
        mean = mean + shift * weight
    ends = np.flatnonzero(last) + 1
    episodes = np.zeros(len(ends), EPISODE)
    episodes["length"] = np.diff(ends, prepend=0)
    episodes["start"] = ends - episodes["length"]
    episodes["return"] = np.add.reduceat(rewards, episodes["start"])
    episodes["key"] = [
        int.from_bytes(hashlib.sha256(table[start, : layout.terminated].tobytes()).digest()[:8])
        for start in episodes["start"]
    ]
    return episodes, Statistics(
        observation_mean=mean.tolist(),
        observation_std=np.sqrt(squares / len(table)).tolist(),
        reward_mean=rewards.mean(),
        reward_std=rewards.std(),
        reward_min=rewards.min(),
        reward_max=rewards.max(),
    )


def write_dataset(
    folder: Path, spaces: Spaces, table: Floats, images: ImageStore | None = None
) -> None:
    """Store rows that are already packed, and whose final row has `last` set."""
    layout = Layout.of(spaces, masked=table.shape[1] > Layout.of(spaces).width)
    writer = DatasetWriter(folder, layout)
    own = ImageStore.of(spaces.observation, folder)
    for block in blocks(len(table), 4 * layout.width + 2 * spaces.observation.pixels):
        writer.append(table[block])
        if own and images:
            own.load(images.dump(own.lacks(layout.image_keys(table[block]))))
    writer.finish(spaces)


def write_empty_dataset(folder: Path, spaces: Spaces) -> None:
    """For a pipeline with no log. Its statistics leave observations and rewards unscaled."""
    size = spaces.observation.size
    neutral = Statistics(
        observation_mean=[0.0] * size,
        observation_std=[1.0] * size,
        reward_mean=0,
        reward_std=0,
        reward_min=0,
        reward_max=0,
    )
    np.save(folder / "episodes.npy", np.zeros(0, EPISODE))
    description = Description(spaces=spaces, rows=0, statistics=neutral)
    (folder / "dataset.json").write_text(description.model_dump_json(), "utf-8")
