"""An action under a pipeline file's `limits`. It needs no torch."""

import math
from collections.abc import Mapping
from itertools import pairwise

from rlpipe.config.limits import LimitSettings
from rlpipe.errors import InputError
from rlpipe.formulas.columns import entries_named
from rlpipe.spaces.action import LONGEST_HOLD, Action, Part

Limits = Mapping[str, LimitSettings]


def columns_named(name: str, action: Action) -> list[int]:
    """By the log's names, or else by the environment's, such as `action[0]`."""
    places = [label for leaf in action.leaves for label in leaf.labels]
    return entries_named(name, action.labels) or entries_named(name, places)


def limited(action: Action, limits: Limits, period: float | None = None) -> Action:
    """Ranges and values only narrow. Any other limit replaces the one that the part had.

    Names that are none of the action's are passed over, since they may be readings.
    """
    parts, given = list(action.parts), {name: columns_named(name, action) for name in limits}
    for column, label in enumerate(action.labels):
        if own := [limits[name] for name, columns in given.items() if column in columns]:
            if action.counted_from is not None:  # Its earlier limits may have been narrower.
                own = [_fitted(each, parts[column]) for each in own]
            try:
                parts[column] = _narrowed(parts[column], own, period or action.period)
            except InputError as error:
                raise InputError(f"limits.{label}: {error}.") from None
    return action.changed(parts=parts, counted_from=action.start)


def narrowed_values(action: Action, limits: Limits) -> Action:
    """Under `values` alone, which the log itself must keep to."""
    given = {name: LimitSettings(values=own.values) for name, own in limits.items() if own.values}
    return limited(action, given)


def with_given_values(action: Action, limits: Limits) -> Action:
    """They make a choice of an amount. A choice stays whole, since its mask has every value."""
    pairs = zip(action.parts, narrowed_values(action, limits).parts, strict=True)
    return action.changed(parts=[part if part.values else narrowed for part, narrowed in pairs])


def on_parts(limits: Limits) -> dict[str, LimitSettings]:
    """Those limits that say what the parts are, and so bear on reading a log."""
    keys = {"values", "step", "min_hold"}
    given = {name: own.model_dump(include=keys, exclude_none=True) for name, own in limits.items()}
    return {name: LimitSettings(**own) for name, own in given.items() if own}


def _fitted(limit: LimitSettings, part: Part) -> LimitSettings:
    values = [value for value in limit.values or () if _fits(value, part)]
    return limit.changed(values=values) if values else limit


def _narrowed(part: Part, limits: list[LimitSettings], period: float | None) -> Part:
    """Where several limits name a part, the tightest holds."""
    low = max([part.low, *(each.min for each in limits if each.min is not None)])
    high = min([part.high, *(each.max for each in limits if each.max is not None)])
    holds = [steps for each in limits if (steps := each.hold_in_steps(period)) is not None]
    hold = max(holds, default=part.min_hold)
    most = min((each.max_move for each in limits if each.max_move), default=part.max_move)
    step = max((each.step for each in limits if each.step), default=part.step)
    values = list(part.values)
    for wanted in filter(None, (each.values for each in limits)):
        if unfit := [value for value in wanted if not _fits(value, part)]:
            raise InputError(f"{unfit[0]:g} does not fit this action, which is {part}")
        values = [value for value in wanted if value in values or not values]
    if step and not _is_multiple(step, part.step if part.whole else None):
        raise InputError(f"`step: {step:g}` does not fit this action, which is {part}")
    chooses = bool(values)
    values = sorted(v for v in values if low <= v <= high and _is_multiple(v, step))
    if step and not chooses and math.isfinite(high - low):
        low = round(math.ceil(low / step - 1e-6) * step, 12)
        high = round(math.floor(high / step + 1e-6) * step, 12)
    if low > high or (chooses and not values):
        raise InputError(f"that leaves nothing of {part}. See `data.action_bounds`")
    gaps = [b - a for a, b in pairwise(values)] if chooses else [step or 0]
    if most and most < max(gaps, default=0) * (1 - 1e-6):
        raise InputError(f"`max_move: {most:g}` is less than its step of {max(gaps):g}")
    if hold > LONGEST_HOLD:
        raise InputError(f"`min_hold` is {hold:,} steps, and may be {LONGEST_HOLD:,} at most")
    if chooses:
        return Part.choice(values, name=part.name, max_move=most, min_hold=hold)
    return Part(name=part.name, low=low, high=high, step=step, max_move=most, min_hold=hold)


def _fits(value: float, part: Part) -> bool:
    if part.values:
        return value in part.values
    slack = 1e-6 * abs(value)  # An environment's bounds are float32.
    return part.low - slack <= value <= part.high + slack and _is_multiple(value, part.step)


def _is_multiple(value: float, step: float | None) -> bool:
    return step is None or abs(value / step - round(value / step)) < 1e-6
