"""How often and how far readings went beyond their `limits`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rlpipe.config.limits import LimitSettings
from rlpipe.spaces import Spaces, entry_labels


class Excursions(BaseModel):
    share: float
    """Of the steps that ended outside the limits."""
    excess: float
    """The mean distance beyond them over all steps, in the reading's units."""
    lowest: float
    highest: float


def reading_names(spaces: Spaces) -> Sequence[str]:
    return spaces.observation.names or entry_labels(spaces.observation)


def action_names(spaces: Spaces) -> Sequence[str]:
    return spaces.action.names or [f"action[{entry}]" for entry in range(spaces.action.columns)]


def limited_readings(spaces: Spaces, limits: Mapping[str, LimitSettings]) -> dict[str, int]:
    """The column of each reading that has limits. An action that is also read counts as action."""
    actions = action_names(spaces)
    return {
        name: column
        for column, name in enumerate(reading_names(spaces))
        if name in limits and name not in actions
    }


def excursions(
    spaces: Spaces, limits: Mapping[str, LimitSettings], readings: NDArray[Any]
) -> dict[str, Excursions]:
    """`readings` is `(..., observed values)`, with NaN for steps after an episode's end."""
    found = {}
    for name, column in limited_readings(spaces, limits).items():
        values, limit = np.asarray(readings[..., column], np.float64), limits[name]
        values = values[~np.isnan(values)]
        # The readings are float32, in which a value that sits on its limit must not be beyond it.
        low, high = (None if edge is None else np.float32(edge) for edge in (limit.min, limit.max))
        beyond = np.abs(values - np.clip(values, low, high))
        found[name] = Excursions(
            share=np.mean(beyond > 0),
            excess=beyond.mean(),
            lowest=values.min(),
            highest=values.max(),
        )
    return found
