"""The windows of a table's rows, as policy/history.py describes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.dataset import Dataset, Layout
from rlpipe.policy.history import History
from rlpipe.spaces import Floats


def windows(dataset: Dataset, rows: NDArray[Any], history: History) -> Floats:
    """A log does not say where the actuator stood before an episode.

    For moves it is taken to have stood at the first action. Any other policy would learn from that
    to copy it, so there it stood at `history.rest`.
    """
    action = dataset.spaces.action
    choices = action.size if action.kind == "discrete" else 0
    rest = None if history.moves else history.rest
    return windows_of(dataset.table, dataset.layout, rows, history.steps, rest, choices=choices)


def windows_of(
    table: Floats,
    layout: Layout,
    rows: NDArray[Any],
    steps: int,
    rest: tuple[float, ...] | None = None,
    *,
    choices: int = 0,
    stride: int = 1,
) -> Floats:
    """Before an episode, its first readings repeat, with the action `rest` or else its first.

    A row's forerunner is `stride` rows up. With `choices`, actions are made one-hot.
    """
    rows, table = np.asarray(rows)[:, None], np.asarray(table)
    earlier = rows - stride * np.arange(1, steps + 1)
    begun = (earlier < 0) | (table[earlier.clip(0), layout.last] > 0)
    known = (begun.cumsum(1) == 0).sum(1, keepdims=True)
    lags = np.arange(steps)[::-1]
    readings = table[rows - stride * np.minimum(lags, known), layout.observation]
    actions = table[rows - stride * np.minimum(lags + 1, known), layout.action]
    if choices:
        actions = (actions == np.arange(choices)).astype(np.float32)
    if rest is not None:
        actions[lags >= known] = rest
    return np.concatenate([readings, actions], 2)
