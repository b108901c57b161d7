"""Whether the collected episodes return less than the log's."""

from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from rlpipe.data.dataset import Dataset

_RECENT_EPISODES = 5


@dataclass
class StandingState:
    recent: list[float] = field(default_factory=list)
    limit: int | None = None
    """The length of the longest episode that the environment cut off."""
    below_log: bool = False
    compares: bool = True
    """A stage that release 0.1.0 began ends as it would have there, with no floor."""


class Standing:
    def __init__(self, log: Dataset | None) -> None:
        self._log, self.state = log, StandingState()

    @property
    def below_log(self) -> bool:
        return self.state.below_log

    def add(self, total: float, length: int, terminated: bool) -> None:
        if self._log is None or not self.state.compares:
            return
        state, episodes = self.state, self._log.episodes
        state.recent = [*state.recent, total][-_RECENT_EPISODES:]
        if not terminated:
            state.limit = max(state.limit or 0, length)
        # Logged episodes that outlast the environment's count in proportion.
        shares = np.minimum((state.limit or np.inf) / episodes["length"], 1)
        state.below_log = fmean(state.recent) < float(np.mean(episodes["return"] * shares))
