"""How often readings went beyond their `limits`, and actions to their bounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rlpipe.config.control import ControlPipeline
from rlpipe.config.limits import LimitSettings
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.formulas.columns import entries_named
from rlpipe.spaces.specs import Spaces, reading_names

Edges = tuple[float | None, float | None]


class Excursions(BaseModel):
    share: float
    """Of the steps that ended outside the limits."""
    excess: float
    """The mean distance beyond them over all steps, in the reading's units."""
    lowest: float
    highest: float


def limits_of(settings: PipelineSettings) -> Mapping[str, LimitSettings]:
    return settings.limits if isinstance(settings, ControlPipeline) else {}


def limits_by_tag(spaces: Spaces, limits: Mapping[str, LimitSettings]) -> dict[str, Edges]:
    """The tightest range of each action and reading that `limits` names, perhaps by a pattern."""
    tags = [*spaces.action.labels, *reading_names(spaces.observation)]
    found: dict[str, list[LimitSettings]] = {}
    for name, limit in limits.items():
        for entry in entries_named(name, tags):
            found.setdefault(tags[entry], []).append(limit)
    return {
        tag: (
            max((each.min for each in given if each.min is not None), default=None),
            min((each.max for each in given if each.max is not None), default=None),
        )
        for tag, given in found.items()
    }


def limited_readings(spaces: Spaces, limits: Mapping[str, LimitSettings]) -> dict[str, int]:
    """The column of each reading that has limits. An action that is also read counts as action."""
    limited = limits_by_tag(spaces, limits).keys() - spaces.action.labels
    return {
        name: column
        for column, name in enumerate(reading_names(spaces.observation))
        if name in limited
    }


def share_at_bounds(spaces: Spaces, actions: NDArray[Any]) -> float | None:
    """None unless the actions, `(..., columns)`, are continuous."""
    if spaces.action.kind != "continuous":
        return None
    low, high = np.array(spaces.action.low), np.array(spaces.action.high)
    return float(np.mean(np.minimum(actions - low, high - actions) <= 1e-3 * (high - low)))


def excursions(
    spaces: Spaces, limits: Mapping[str, LimitSettings], readings: NDArray[Any]
) -> dict[str, Excursions]:
    """`readings` is `(..., observed values)`, with NaN for steps after an episode's end."""
    found, ranges = {}, limits_by_tag(spaces, limits)
    for name, column in limited_readings(spaces, limits).items():
        values = np.asarray(readings[..., column], np.float64)
        values = values[~np.isnan(values)]
        # The readings are float32, in which a value that sits on its limit must not be beyond it.
        low, high = (None if edge is None else np.float32(edge) for edge in ranges[name])
        beyond = np.abs(values - np.clip(values, low, high))
        found[name] = Excursions(
            share=np.mean(beyond > 0),
            excess=beyond.mean(),
            lowest=values.min(),
            highest=values.max(),
        )
    return found
