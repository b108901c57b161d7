"""The action's parts: from the environment, the log's metadata, `limits`, or the logged values."""

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array
from rlpipe.envs.make import EnvFacts
from rlpipe.errors import InputError
from rlpipe.ingest.checks.alignment import align_actions
from rlpipe.ingest.limits import Limits, columns_named, with_given_values
from rlpipe.ingest.log import Log
from rlpipe.spaces.action import Action, Part

MOST_CHOICES = 10_000
MOST_GUESSED_CHOICES = 64
"""For a lone action that jumps between its values, as an index does."""
_MOST_STAGES, _MOST_LEVELS = 12, 5
_LEAST_ROWS_A_VALUE = 5
_REMEDY = "For an amount, give it a `step` under `limits`, or set `data.action_kind: continuous`."


def agree_on_action(logs: list[Log], limits: Limits, facts: EnvFacts | None, label: str) -> Action:
    """A bound that nothing declares is infinite here, until the logged range is known."""
    first, width, data = logs[0], logs[0].width("action"), logs[0].data
    declared = next((log.header.action for log in logs if log.header.action), None)
    found = False
    if facts:
        space, owner = facts.spaces.action, label
        if data.action_kind not in (None, space.kind):
            raise InputError(f"data.action_kind is {data.action_kind}, but {label} has {space}.")
    elif declared and data.action_kind in (None, declared.kind):
        space, owner = declared, "the log's metadata"
    elif data.action_kind == "discrete" and width > 1:
        space, owner = Action.choice(width), str(first.place())
    else:
        space, owner = Action.box([-np.inf] * width, [np.inf] * width), str(first.place())
        found = data.action_kind != "continuous"
    align_actions(logs, space)
    names = first.header.roles.get("action", [])
    if len(names) == space.columns == width and (first.header.table or width > 1):
        space = space if space.leaves[0].path else space.named(names)
    action = space
    if space.amounts and width == space.columns:
        action = _with_bounds(space, logs, facts is not None)
    action = with_given_values(action, limits)
    if found:
        action = _with_found_choices(action, logs, limits)
    for log in logs:
        _check_fit(log, space, action, owner)
    return action


def _check_fit(log: Log, space: Action, action: Action, owner: str) -> None:
    own, width = log.header.action, log.width("action")
    one_hot = action.kind == "discrete" and width == action.size > 1
    other = own and str(own) not in (str(space), str(action)) and not log.data.action_kind
    if (width != action.columns and not one_hot) or other:
        raise InputError(
            f"{log.place()}: actions are {own or f'{width} values'}, but {action} in {owner}. "
            "Check that they belong together; for a table, data.columns.action chooses the columns."
        )
    if own and own.leaves[0].path and space.leaves[0].path and own.labels != space.labels:
        raise InputError(
            f"{log.place()}: actions are {list(own.labels)}, but {list(space.labels)} in {owner}."
        )
    if one_hot:
        text = f"actions have {width} values, which are read as one-hot choices."
        log.note("info", "one-hot", text)
    amounts = action.kind == "continuous" and not action.parts[0].step
    if log.header.action_kind == "discrete" and amounts:
        text = f"actions are stored as choices or integers, but they are {action} in {owner}."
        log.note("warning", "action-kind", text)


def _with_found_choices(action: Action, logs: list[Log], limits: Limits) -> Action:
    told = {c for name, own in limits.items() if own.step for c in columns_named(name, action)}
    parts, first, data = list(action.parts), logs[0], logs[0].data
    masks = [log.width("mask") for log in logs if "mask" in log]
    masks += [part.size for part in first.header.observation.parts if part.path == ("action_mask",)]
    stored = None if data.action_bounds else first.header.action_kind
    stated = action.columns == 1 and (data.action_kind or stored or (masks and "discrete"))
    for column in set(action.amounts) - told if stated != "continuous" else ():
        logged, label = _logged(logs, column, action.columns), action.labels[column]
        values = np.unique(logged[:4096])  # Most columns are ruled out by their first rows.
        values = np.unique(logged) if stated or len(values) <= MOST_GUESSED_CHOICES else values
        whole = len(values) > 0 and bool((values % 1 == 0).all())
        lone = action.columns == 1 and not data.action_bounds
        if len(values) and (stated or (lone and whole and _is_an_index(logged, values))):
            action = Action.choice(*_counted(values, masks, first), parts[0].name)
            text = f"{label} is read as {action.parts[0]}. {_REMEDY}"
            first.note("info" if stated else "warning", "action-kind", text)
            return action
        if _is_a_choice(parts[column], values, len(logged)):
            exact = [float(str(value)) for value in values]
            parts[column] = Part.choice(exact, name=parts[column].name)
            text = f"{label} is read as {parts[column]}. {_REMEDY}"
            stages = whole and values[-1] < _MOST_STAGES
            first.note("info" if stages else "warning", "action-kind", text)
        elif (lone and whole) or _mostly_stages(logged):
            text = (
                f"{label} is {'always' if whole else 'nearly always'} a whole number, and is read "
                f"as an amount. If it is a choice, set `limits: {{{label}: {{values: [...]}}}}`"
                f"{' or `data.action_kind: discrete`' if lone else ''}."
            )
            first.note("warning", "action-kind", text)
    return action.changed(parts=parts)


def _logged(logs: list[Log], column: int, width: int) -> Array:
    columns = [
        log.column("action")[:, log.permutations.get("action", range(width))[column]]
        for log in logs
        if log.width("action") == width
    ]
    values = np.concatenate(columns).astype(np.float32)
    finite: Array = values[np.isfinite(values)]
    return finite


def _is_an_index(logged: Array, values: Array) -> bool:
    """A valve in whole percent may fill its range as well, but it moves in small steps."""
    count = values[-1] - min(values[0], 0) + 1
    if not 1 < count <= min(2 * len(values), MOST_GUESSED_CHOICES):
        return False
    moves = abs(np.diff(logged))
    return bool(count <= _MOST_STAGES or np.median(moves[moves > 0]) > count / 8)


def _counted(values: Array, masks: list[int], log: Log) -> tuple[int, int]:
    """How many choices there are, and the first."""
    start = min(int(values[0]), 0)
    count = masks[0] if masks else int(values[-1]) - start + 1
    if count > MOST_CHOICES:
        raise InputError(
            f"{log.place()}: the actions would be {count:,} choices, and at most "
            f"{MOST_CHOICES:,} are supported. For amounts, set `data.action_kind: continuous`."
        )
    return count, start


def _is_a_choice(part: Part, values: Array, rows: int) -> bool:
    """A few stages that count from about 0, or else off and a few levels up to any upper bound."""
    if not 2 <= len(values) <= min(_MOST_STAGES, rows / _LEAST_ROWS_A_VALUE):
        return False
    low, high = values[0], values[-1]
    if low < part.low or high > part.high:
        return False
    bounded = np.isfinite(part.high - part.low)
    span = part.high - part.low if bounded else high - min(low, 0)
    if (values % 1 == 0).all() and low <= 1 and span < min(_MOST_STAGES, 2 * len(values)):
        return True
    return len(values) <= _MOST_LEVELS and low == 0 and (not bounded or high == part.high)


def _mostly_stages(logged: Array) -> bool:
    """As a switch is when a historian has interpolated its changes."""
    whole = logged[(logged % 1 == 0) & (logged >= 0) & (logged < _MOST_STAGES)]
    return 0.9 * len(logged) < len(whole) < len(logged) and whole.min() < whole.max()


def _with_bounds(action: Action, logs: list[Log], from_env: bool) -> Action:
    bounds, data = np.array([action.low, action.high], float), logs[0].data
    if data.action_bounds:
        given = _given_bounds(data, action.columns)
        fixed = np.isfinite(bounds) & from_env
        if not np.allclose(bounds[fixed], given[fixed]):
            text = "data.action_bounds differs from the environment's bounds, which are used."
            logs[0].findings.add("warning", "action-bounds", text)
        bounds = np.where(fixed, bounds, given)
    for log in logs:
        if (own := log.header.action) and own.amounts and own.columns == action.columns:
            stored = np.array([own.low, own.high], float)
            bounds = np.where(np.isfinite(bounds), bounds, stored)
            if from_env and not np.allclose(np.where(np.isfinite(stored), stored, bounds), bounds):
                text = (
                    f"its actions run from {list(own.low)} to {list(own.high)}, and the "
                    f"environment's from {bounds[0].tolist()} to {bounds[1].tolist()}."
                )
                log.note("warning", "action-bounds", text)
    if data.normalized_actions and not np.isfinite(bounds).all():
        raise InputError("data.normalized_actions needs an environment or data.action_bounds.")
    return action.between(*bounds)


def _given_bounds(data: DataSettings, size: int) -> Array:
    assert data.action_bounds
    try:
        bounds = np.array([np.broadcast_to(bound, size) for bound in data.action_bounds], float)
    except ValueError:
        raise InputError(
            f"data.action_bounds should be [low, high], each one number or a list of {size}."
        ) from None
    if (bounds[0] >= bounds[1]).any():
        raise InputError("data.action_bounds should be [low, high], with each low below its high.")
    return bounds
