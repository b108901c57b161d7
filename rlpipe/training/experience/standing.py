"""Whether the collected episodes return less than the log's."""

from statistics import fmean

import numpy as np

from rlpipe.data.dataset import Dataset

_RECENT_EPISODES = 5


class Standing:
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
