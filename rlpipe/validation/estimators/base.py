"""What a method needs that scores policies from the log alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.control import EpisodicPipeline
from rlpipe.data.dataset import Dataset, blocks
from rlpipe.data.windows import windows
from rlpipe.envs.code import network_factory
from rlpipe.policy.history import History
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.spaces.specs import Floats
from rlpipe.validation.evidence import Method, Sample
from rlpipe.validation.own_controller import OwnController
from rlpipe.validation.rounds import Player, Purpose

Rows = NDArray[np.int64]


class Estimator(ABC):
    """Subclass it, write `score`, and name it in `validation.estimator`."""

    method: Method = "estimate"
    scenarios: Sequence[str] = ()

    def __init__(
        self, settings: EpisodicPipeline, log: Dataset, simulator: Path | None, source: str
    ) -> None:
        """`simulator` is the `fit` stage's folder. Every random choice derives from `source`."""
        self.settings, self.log, self.simulator, self.source = settings, log, simulator, source
        self.held_out = log.held_out(settings.validation.holdout)
        """For each episode, whether training was kept from it."""
        self._split = 0 < self.held_out.mean() < 1
        self.fitted = ~(self.held_out & self._split)
        self.tested = self.held_out if self._split else self.fitted
        """The episodes to learn from and to test on: all of them, where the log is not split."""

    @abstractmethod
    def score(
        self, policy: Player, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        """A value for each case. The cases depend on the purpose, and never on the policy."""

    def logged(self) -> list[float]:
        """What the log itself earned in the test's cases, if that can be told."""
        return []

    def cases(self, purpose: Purpose, most: int) -> NDArray[np.void]:
        """Episodes, with their `start` and `length`. The held-out ones never choose a candidate."""
        episodes = self.log.episodes[self.fitted if purpose == "selection" else self.tested]
        return episodes[np.argsort(episodes["key"], kind="stable")[:most]]

    def some_rows(self, episodes: NDArray[np.bool_], most: int, label: str) -> Rows:
        rows = self.log.rows_of(episodes)
        random = np.random.default_rng(derive_seed(self.source, label))
        return np.sort(random.choice(rows, most, replace=False)) if len(rows) > most else rows

    def split_doubts(self) -> list[str]:
        if self._split:
            return []
        return [
            f"validation.holdout does not split the log's {len(self.tested):,} episode(s) in two "
            "(split long ones with data.episode_length, log more, or change it)"
        ]

    def actions(self, policy: Player, rows: Rows, following: bool = False) -> Floats:
        """What the policy would have done at these rows, or at their next observations.

        The log has no action after an episode's last row, so that row's own is given.
        """
        table, layout = self.log.table, self.log.layout
        if isinstance(policy, OwnController):
            return self._own_actions(policy, rows, following)
        if not isinstance(policy, Path):
            return table[rows + (following & (table[rows, layout.last] == 0)), layout.action]
        from rlpipe.policy.policy import load_policy

        loaded = load_policy(policy, factory=network_factory(self.settings.network))
        width = (
            4
            * (layout.width + self.log.spaces.observation.pixels)
            * (loaded.history.steps if loaded.history else 1)
        )
        parts = (rows[block] for block in blocks(len(rows), width))
        return np.concatenate(
            [loaded.on_windows(*self.seen(part, loaded.history, following)) for part in parts]
        )

    def seen(
        self, rows: Rows, history: History | None, following: bool = False
    ) -> tuple[Floats, Floats | None]:
        """The observations or windows that a policy is given, and the action masks."""
        layout, action, table = self.log.layout, self.log.spaces.action, self.log.table[rows]
        mask = layout.next_mask if following else layout.mask
        seen = self.log.filled(table[:, layout.next_stored if following else layout.stored])
        if history and following:
            taken = table[:, layout.action]
            taken = taken == np.arange(action.size) if action.kind == "discrete" else taken
            step = np.concatenate([seen, taken], axis=1)[:, None]
            seen = np.concatenate([windows(self.log, rows, history)[:, 1:], step], axis=1)
        elif history:
            seen = windows(self.log, rows, history)
        return seen, None if mask is None else table[:, mask]

    def _own_actions(self, controller: OwnController, rows: Rows, following: bool) -> Floats:
        """It may keep a state, so it is led through each episode from the start."""
        table, layout, starts = self.log.table, self.log.layout, self.log.episodes["start"]
        episodes = np.searchsorted(starts, rows, side="right") - 1
        actions = np.empty((len(rows), self.log.spaces.action.columns), np.float32)
        order = np.argsort(episodes, kind="stable")
        for wanted in np.split(order, np.flatnonzero(np.diff(episodes[order])) + 1):
            start, end = starts[episodes[wanted[0]]], rows[wanted].max()
            observations = [*table[start : end + 1, layout.observation]]
            observations += [table[end, layout.next_observation]] * following
            answers = np.stack(
                list(map(controller.start(table[start, layout.action]), observations))
            )
            actions[wanted] = answers[rows[wanted] - start + following]
        return actions
