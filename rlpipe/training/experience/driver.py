"""What drives a trainer, one tick at a time."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlpipe.policy.agent import Agent
from rlpipe.training.experience.priorities import Priorities
from rlpipe.training.job import Job


class Episode(NamedTuple):
    """A collected episode that has ended."""

    total: float
    length: int
    copy: int
    """Which copy of the environment ran it."""
    start: int
    """The frames that had been collected before it."""
    penalty: float = 0.0
    """What its readings beyond their limits cost, which `total` leaves out."""
    seed: int | None = None
    """That of its reset."""


class Driver:
    """TorchRL's trainer takes it for a collector. Frames are saved once each, apart from states."""

    init_random_frames = 0
    ended: Sequence[Episode] = ()
    """In the latest tick."""
    overrides = 0
    """The frames in which the environment applied another action."""

    def __iter__(self) -> Iterator[TensorDictBase]:
        raise NotImplementedError

    def named(self, tick: TensorDictBase) -> TensorDictBase | None:
        """The tick's frames under TorchRL's keys, in raw units. None if nothing is collected."""
        return tick

    def keep_info(self) -> None:
        """Have `named` give the numbers in the environment's `info` too."""

    def frames_since(self, step: int) -> bytes:
        return b""

    def take_back(self, chunk: bytes) -> None:
        """Add what `frames_since` gave before a restart."""

    def write_frames(self, folder: Path) -> None:
        """As a log that a later run can read."""

    def shutdown(self) -> None:
        """Close whatever it has opened."""


class Learner(Protocol):
    """What collection and replay need of a loss."""

    job: Job[Any]
    agent: Agent
    needs_returns: bool
    priorities: Priorities | None
    saw_masks: Callable[[], bool]

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor: ...
    def repeated_seed(self, episode: int) -> int | None: ...


class BatchSource(NamedTuple):
    driver: Driver
    sample: Callable[[int, int], Any]
    """An update's batch as a named tuple of tensors, given its number and the frames so far."""


class Ticks(Driver):
    """Counts pretraining's updates as frames, so that both stages share their hooks."""

    def __init__(self, interval: int, total: int, most: int = 20) -> None:
        """A tick has at most `most` updates, and ends at each multiple of `interval`."""
        self._interval = interval or total
        self._total = total
        self._most = most
        self._done = 0

    def __iter__(self) -> Iterator[TensorDictBase]:
        while self._done < self._total:
            to_next_point = self._interval - self._done % self._interval
            count = min(self._most, to_next_point, self._total - self._done)
            self._done += count
            yield TensorDict(batch_size=[count])

    def named(self, tick: TensorDictBase) -> None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._done = state["done"]
