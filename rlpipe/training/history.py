"""A pipeline's `history` and `limits`, worked out for its log."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.control import ControlPipeline, EpisodicPipeline
from rlpipe.config.limits import LimitSettings
from rlpipe.data.dataset import Dataset, blocks
from rlpipe.errors import InputError
from rlpipe.formulas.columns import unknown_column
from rlpipe.plant.pairs import entries_named, pairs_of
from rlpipe.policy.header import Scaling
from rlpipe.policy.history import History, Limits, Pair, ReadingLimit
from rlpipe.spaces.specs import Spaces, action_names, reading_names

MOST_FEATURES = 8192
_HEADROOM, _LEAST_SHARE = 1.5, 0.02
"""A move may be this many times the greatest logged one, and at least this share of the range."""
_RAREST = 20
"""No logged change is more than this many units, however rare changes are."""
Vector = NDArray[np.float64]


def history_identity(settings: EpisodicPipeline, fresh: bool) -> dict[str, Any]:
    """What of all this decides a stage's weights. Nothing, for a pipeline that uses none of it."""
    if not isinstance(settings, ControlPipeline) or (settings.history == 1 and not settings.limits):
        return {}
    identity = {"limits": {name: limit.as_json() for name, limit in settings.limits.items()}}
    if not fresh:  # the checkpoint's history holds
        return identity if settings.limits else {}
    exogenous = settings.data and settings.data.columns.exogenous
    return identity | {"history": settings.history, "exogenous": exogenous}


def named_spaces(settings: EpisodicPipeline, dataset: Dataset) -> Spaces:
    """A dataset names only continuous actions, and a controller answers by name for any."""
    spaces, columns = dataset.spaces, settings.data and settings.data.columns.action
    if spaces.action.kind != "discrete" or not columns or len(columns) != 1:
        return spaces
    return spaces.model_copy(
        update={"action": spaces.action.model_copy(update={"names": tuple(columns)})}
    )


def limits_for(
    settings: EpisodicPipeline, dataset: Dataset, history: History | None = None
) -> Limits | None:
    if not (isinstance(settings, ControlPipeline) and settings.limits):
        return None
    spaces = named_spaces(settings, dataset)
    action, readings = spaces.action, reading_names(spaces.observation)
    actions = action_names(action.names, action.columns)
    low, high = list(action.low), list(action.high)
    max_move: list[float | None] = [None] * len(low)
    scales, limited = _usual_deviations(dataset, history), []
    for name, limit in settings.limits.items():
        if not (found := entries_named(name, [*actions, *readings])):
            raise InputError(f"limits: {unknown_column(name, [(n,) for n in actions + readings])}")
        for entry in found:
            if (reading := entry - len(actions)) >= 0:
                limited.append(_on_reading(limit, readings[reading], reading, scales[reading]))
                continue
            if action.kind == "discrete":
                raise InputError(f"limits.{name}: a discrete action has no range and no moves.")
            low[entry] = low[entry] if limit.min is None else max(low[entry], limit.min)
            high[entry] = high[entry] if limit.max is None else min(high[entry], limit.max)
            max_move[entry] = min(filter(None, (max_move[entry], limit.max_move)), default=None)
            if low[entry] > high[entry]:
                raise InputError(
                    f"limits.{name} leaves nothing of the action's bounds, which are "
                    f"{action.low[entry]:g} to {action.high[entry]:g}. See `data.action_bounds`."
                )
    return Limits(
        low=tuple(low), high=tuple(high), max_move=tuple(max_move), readings=tuple(limited)
    )


def _on_reading(limit: LimitSettings, name: str, entry: int, scale: float) -> ReadingLimit:
    if limit.max_move:
        raise InputError(f"limits: `max_move` is for actions, and {name} is a reading.")
    if limit.min is not None and limit.max is not None:
        scale = min(scale, limit.max - limit.min)
    return ReadingLimit(name=name, entry=entry, low=limit.min, high=limit.max, scale=scale)


def _usual_deviations(dataset: Dataset, history: History | None) -> list[float]:
    """From the setpoint where there is one, since a penalty must outweigh the pull towards it."""
    seen = dataset.statistics
    scales = _spread(seen.observation_mean, seen.observation_std)
    for place, pair in enumerate(history.pairs if history else ()):
        assert history is not None
        scales[pair.reading] = min(scales[pair.reading], history.spread[history.levels + place])
    return scales


def _spread(mean: list[float], std: list[float]) -> list[float]:
    return Scaling.fit(mean, std, 0, 0).observation_std


def history_for(settings: EpisodicPipeline, dataset: Dataset) -> History | None:
    """None for a policy that sees one step and has no `max_move`."""
    if not isinstance(settings, ControlPipeline):
        return None
    limits, steps = limits_for(settings, dataset), settings.history
    if steps == "auto":
        from rlpipe.plant.model.lags import lags_needed

        steps = lags_needed(dataset)
    slowed = bool(limits and any(limits.max_move))
    if steps == 1 and not slowed:
        return None
    action, pairs = dataset.spaces.action, pairs_of(settings, dataset)
    readings, seen = dataset.spaces.observation.size, dataset.statistics
    if steps * (readings + action.size) > MOST_FEATURES:
        raise InputError(
            f"history: {steps} steps of {readings + action.size} values are more than the "
            f"{MOST_FEATURES:,} inputs that a policy may have. Lower it, or use fewer columns."
        )
    log = _scan(dataset, pairs)
    mean, std = seen.observation_mean, seen.observation_std
    move_scale, smooth = None, False
    if action.kind == "discrete":
        rest = np.zeros(action.size)
        mean, std = [*mean, *rest], [*std, *rest + 1]
        changes = np.append(log.changes[:readings], rest + 1)
    else:
        low, high = np.array([(limits or action).low, (limits or action).high])
        logged = len(dataset.table) > len(dataset.episodes)
        centre = log.action_mean if logged else (low + high) / 2
        mean, std = [*mean, *centre], [*std, *(log.action_std if logged else (high - low) / 2)]
        changes = log.changes
        firsts = dataset.table[dataset.episodes["start"], dataset.layout.action]
        rest = (firsts.mean(0) if logged and settings.env else centre).clip(low, high)
        # A linear clone of readings says nothing about a controller that sees images.
        smooth = (
            steps > 1
            and logged
            and not dataset.spaces.observation.images
            and bool((log.moves <= log.action_std / 2).all())
        )
        if smooth or slowed:
            most = [each or np.inf for each in limits.max_move] if limits else np.inf
            wanted = np.maximum(_HEADROOM * log.greatest_move, _LEAST_SHARE * (high - low))
            move_scale = np.minimum(wanted if logged else np.inf, np.minimum(high - low, most))
    levels = np.array(_spread(mean, std))
    errors = np.where(log.errors > 0, log.errors, levels[[pair.reading for pair in pairs]])
    return History(
        steps=steps,
        pairs=pairs,
        mean=tuple(mean),
        spread=(*levels, *errors, *np.where(changes > 0, changes, levels)),
        rest=tuple(rest.tolist()),
        move_scale=None if move_scale is None else tuple(move_scale.clip(1e-30)),
        feedback=smooth,
        logged_low=tuple(log.low) if len(dataset.table) else None,
        logged_high=tuple(log.high) if len(dataset.table) else None,
    )


class _Log(NamedTuple):
    low: Vector
    high: Vector
    errors: Vector
    """Each pair's root mean square."""
    changes: Vector
    """The unit for each reading's and each action's change in a step."""
    moves: Vector
    greatest_move: Vector
    action_mean: Vector
    action_std: Vector


def _scan(dataset: Dataset, pairs: tuple[Pair, ...]) -> _Log:
    """Every row counts, since a setpoint may change only a few times."""
    table, layout = dataset.table, dataset.layout
    readings, actions = dataset.spaces.observation.size, dataset.spaces.action.columns
    low, high = np.full(readings, np.inf), np.full(readings, -np.inf)
    errors, (total, squared) = np.zeros(len(pairs)), np.zeros((2, actions))
    squares, greatest = np.zeros((2, readings + actions))
    for block in blocks(len(table), 8 * layout.width):
        rows = np.array(table[block], np.float64)
        now, action = rows[:, layout.observation], rows[:, layout.action]
        following = table[np.arange(block.start + 1, block.stop + 1) % len(table), layout.action]
        moves = (following - action) * (1 - rows[:, [layout.last]])
        changes = np.hstack([rows[:, layout.next_observation] - now, moves])
        low, high = np.minimum(low, now.min(0)), np.maximum(high, now.max(0))
        squares, greatest = squares + (changes**2).sum(0), np.maximum(greatest, abs(changes).max(0))
        total, squared = total + action.sum(0), squared + (action**2).sum(0)
        for place, pair in enumerate(pairs):
            setpoint = pair.level if pair.setpoint is None else now[:, pair.setpoint]
            errors[place] += ((setpoint - now[:, pair.reading]) ** 2).sum()
    count = max(len(table), 1)
    return _Log(
        low=low,
        high=high,
        errors=np.sqrt(errors / count),
        changes=np.maximum(np.sqrt(squares / count), greatest / _RAREST),
        moves=np.sqrt(squares[readings:] / max(len(table) - len(dataset.episodes), 1)),
        greatest_move=greatest[readings:],
        action_mean=total / count,
        action_std=np.sqrt((squared / count - (total / count) ** 2).clip(0)),
    )
