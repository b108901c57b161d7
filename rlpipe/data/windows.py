"""The windows of a table's rows, as policy/history.py describes them."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.dataset import Dataset, Layout
from rlpipe.policy.history import History
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import Floats


def windows(dataset: Dataset, rows: NDArray[Any], history: History) -> Floats:
    table, action = np.asarray(dataset.table), dataset.spaces.action
    found: Floats = windows_of(
        table, dataset.layout, rows, history.steps, logged_rest(history), action=action
    )
    return dataset.filled(found)


def logged_rest(history: History) -> tuple[float, ...] | None:
    """A log does not say where the actuator stood before an episode.

    For moves it is taken to have stood at the first action. Any other policy would learn from that
    to copy it, so there it stood at `history.rest`.
    """
    return None if history.moves else history.rest


def windows_of(
    table: Any,
    layout: Layout,
    rows: Any,
    steps: int,
    rest: tuple[float, ...] | slice | None = None,
    *,
    action: Action | None = None,
    stride: int = 1,
    xp: ModuleType = np,
) -> Any:
    """Before an episode its first readings repeat, as at rest. `xp` is NumPy or torch.

    The action there is `rest`, or those columns of the first row, or else the first action.
    A row's forerunner is `stride` rows up. With `action`, actions are encoded.
    """
    rows, back = xp.asarray(rows)[:, None], xp.arange(1, steps + 1, device=table.device)
    earlier = rows - stride * back
    begun = (earlier < 0) | (table[earlier.clip(0), layout.last] > 0)
    known = (begun.cumsum(1) == 0).sum(1)[:, None]
    lags = steps - back
    places = rows - stride * xp.minimum(lags, known)
    actions = table[rows - stride * xp.minimum(lags + 1, known), layout.action]
    if action:
        actions = action.encode(actions + action.start if action.start else actions, xp)
    if rest is not None:
        first = table[places, rest] if isinstance(rest, slice) else rest
        first = xp.asarray(first, dtype=table.dtype, device=table.device)
        actions = xp.where((lags >= known)[:, :, None], first, actions)
    return xp.concatenate([table[places, layout.stored], actions], 2)
