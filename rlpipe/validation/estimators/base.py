"""What a method needs that scores policies from the log alone."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.control import EpisodicPipeline
from rlpipe.control import Controller, Readings
from rlpipe.data.dataset import Dataset, blocks
from rlpipe.data.windows import windows
from rlpipe.plant.log import first_judged_row
from rlpipe.policy.header import Header, read_header
from rlpipe.policy.history import History
from rlpipe.seeds import derive_seed
from rlpipe.spaces.specs import Floats
from rlpipe.validation.own_controller import OwnController, controller_of
from rlpipe.validation.rounds import Contender, Evaluator, Purpose

Rows = NDArray[np.int64]


class Estimator(Evaluator):
    """Subclass it, write `score`, and name it in `validation.estimator`."""

    def __init__(
        self, settings: EpisodicPipeline, log: Dataset, simulator: Path | None, source: str
    ) -> None:
        """`simulator` is the `fit` stage's folder. Every random choice derives from `source`."""
        self.settings, self.log, self.simulator, self.source = settings, log, simulator, source
        self.held_out = log.held_out(settings.holdout)
        if settings.learns_simulator:  # Training then has all but the last third.
            self.held_out = log.episodes["start"] >= first_judged_row(log)
        """For each episode, whether training was kept from it."""
        self._split = 0 < self.held_out.mean() < 1
        self.fitted = ~(self.held_out & self._split)
        self.tested = self.held_out if self._split else self.fitted
        """The episodes to learn from and to test on: all of them, where the log is not split."""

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
            f"none of the log's {len(self.tested):,} episode(s) is held out from training (split "
            "long ones with data.episode_length, log more, or change validation.holdout)"
        ]

    def actions(self, policy: Contender, rows: Rows, following: bool = False) -> Floats:
        """What the policy would have done at these rows, or at their next observations.

        The log has no action after an episode's last row, so that row's own is given.
        """
        table, layout, spaces = self.log.table, self.log.layout, self.log.spaces
        if isinstance(policy, str):
            return table[rows + (following & (table[rows, layout.last] == 0)), layout.action]
        controller = controller_of(policy, self.settings, spaces)
        if isinstance(policy, OwnController):
            return self._own_actions(controller, rows, following)
        history = read_header(
            policy.with_suffix(".safetensors") if policy.suffix == ".onnx" else policy, Header
        ).history
        width = 4 * (layout.width + spaces.observation.pixels) * (history.steps if history else 1)
        actions = []
        for block in blocks(len(rows), width):
            seen, mask = self.seen(rows[block], history, following)
            present = seen[:, -1, : spaces.observation.flat_size] if history else seen
            state = controller.start(seen if history else seen[:, :0])
            actions.append(controller.step(state, Readings(present, mask=mask)).action)
        return np.concatenate(actions)

    def seen(
        self, rows: Rows, history: History | None, following: bool = False
    ) -> tuple[Floats, Floats | None]:
        """The observations or windows that a policy is given, and the action masks."""
        layout, action, table = self.log.layout, self.log.spaces.action, self.log.table[rows]
        mask = layout.next_mask if following else layout.mask
        seen = self.log.filled(table[:, layout.next_stored if following else layout.stored])
        if history and following:
            step = np.hstack([seen, action.encode(table[:, layout.action] + action.start)])[:, None]
            seen = np.concatenate([windows(self.log, rows, history)[:, 1:], step], axis=1)
        elif history:
            seen = windows(self.log, rows, history)
        return seen, None if mask is None else table[:, mask]

    def _own_actions(self, controller: Controller, rows: Rows, following: bool) -> Floats:
        """Its state is its own secret, so it is taken through each episode from the start."""
        table, layout, starts = self.log.table, self.log.layout, self.log.episodes["start"]
        episodes = np.searchsorted(starts, rows, side="right") - 1
        actions = np.empty((len(rows), self.log.spaces.action.columns), np.float32)
        for episode in np.unique(episodes):
            wanted, start = episodes == episode, starts[episode]
            logged = table[start : rows[wanted].max() + 1]
            state, position, taken = controller.start(logged[:1, :0]), logged[:1, layout.action], []
            for seen in np.vstack(
                [logged[:, layout.observation], logged[-1:, layout.next_observation]]
            ):
                position, state, _ = controller.step(state, Readings(seen[None], position))
                taken.append(position[0])
            actions[wanted] = np.array(taken)[rows[wanted] - start + following]
        return actions
