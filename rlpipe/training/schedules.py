"""How the log's share of a batch and the chance of a random choice move over a stage."""

import math
from statistics import fmean

import numpy as np

from rlpipe.config.algorithms import FinetuneDQN
from rlpipe.config.optimizers import Shape
from rlpipe.config.stage import OffPolicySettings
from rlpipe.data.dataset import Dataset

_RECENT_EPISODES = 5


def _remaining(shape: Shape, progress: float) -> float:
    """From 1 at the start to 0 at `progress` 1 and beyond. A constant stays at 1."""
    if shape == "constant":
        return 1.0
    if shape == "linear":
        return max(0.0, 1.0 - progress)
    return 0.5 + 0.5 * math.cos(math.pi * min(progress, 1.0))


def offline_share(settings: OffPolicySettings, frames: int, below_log: bool = False) -> float:
    left = _remaining(settings.anneal, frames / (settings.anneal_frames or settings.frames))
    share = settings.offline_fraction * left + settings.final_offline_fraction * (1.0 - left)
    if (floor := settings.offline_floor) is None:
        floor = 0.0 if settings.anneal_frames else settings.offline_fraction / 2
    return max(share, floor) if below_log else share


def epsilon(settings: FinetuneDQN, pretrained: bool, frames: int) -> float:
    """The chance of a random choice."""
    first = (0.1 if pretrained else 1.0) if settings.epsilon is None else settings.epsilon
    left = _remaining("linear", frames / (settings.epsilon_frames or settings.frames / 5))
    return first * left + settings.final_epsilon * (1 - left)


class Standing:
    """Whether the collected episodes return less than the log's."""

    def __init__(self) -> None:
        self.recent: list[float] = []
        self.limit = 0
        """The length of the longest episode that the environment cut off."""
        self.below_log = False

    def add(self, log: Dataset, total: float, length: int, terminated: bool) -> None:
        self.recent = [*self.recent, total][-_RECENT_EPISODES:]
        if not terminated:
            self.limit = max(self.limit, length)
        # Logged episodes that outlast the environment's count in proportion.
        shares = np.minimum((self.limit or np.inf) / log.episodes["length"], 1)
        self.below_log = fmean(self.recent) < float(np.mean(log.episodes["return"] * shares))
