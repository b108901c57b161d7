"""A pipeline's `history` and `limits`, worked out for its log."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.control import ControlPipeline, EpisodicPipeline
from rlpipe.config.limits import LimitSettings
from rlpipe.data.dataset import Dataset, blocks
from rlpipe.errors import InputError
from rlpipe.formulas.columns import entries_named, unknown_column
from rlpipe.ingest.limits import columns_named, limited
from rlpipe.plant.roles import find_roles
from rlpipe.policy.header import Scaling
from rlpipe.policy.history import History, Limits, Pair, ReadingLimit
from rlpipe.spaces.action import Part
from rlpipe.spaces.specs import reading_names

MOST_FEATURES = 8192
_HEADROOM, _LEAST_SHARE = 1.5, 0.02
"""A move may be this many times the greatest logged one, and at least this share of the range."""
_FEW_FEATURES = 64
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
    roles = settings.data and settings.data.columns.model_dump(include={"exogenous", "setpoints"})
    return identity | {"history": settings.history, "roles": roles}


def limits_for(
    settings: EpisodicPipeline, dataset: Dataset, history: History | None = None
) -> Limits | None:
    """The pipeline's, with those that the log showed."""
    given = settings.limits if isinstance(settings, ControlPipeline) else {}
    action, readings = dataset.spaces.action, reading_names(dataset.spaces.observation)
    if not (given or action.remembers):
        return None
    scales, on_readings = _usual_deviations(dataset, history), []
    for name, limit in given.items():
        found = entries_named(name, [*action.labels, *readings])
        if not (found or columns_named(name, action)):
            raise InputError(f"limits: {unknown_column(name, action.labels + readings)}")
        for entry in (each - action.columns for each in found if each >= action.columns):
            on_readings.append(_on_reading(limit, readings[entry], entry, scales[entry]))
    return Limits(action=limited(action, given), readings=tuple(on_readings))


def _on_reading(limit: LimitSettings, name: str, entry: int, scale: float) -> ReadingLimit:
    if keys := limit.model_dump(exclude={"min", "max"}, exclude_none=True):
        raise InputError(f"limits: `{next(iter(keys))}` is for actions, and {name} is a reading.")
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
    """None for a policy that sees one step and whose limits need no earlier action."""
    if not isinstance(settings, ControlPipeline):
        return None
    limits, steps = limits_for(settings, dataset), settings.history
    action, images = dataset.spaces.action, dataset.spaces.observation.images
    own = limits.action if limits else action
    if steps == 1 and not own.remembers:
        return None
    roles = find_roles(settings.data, dataset)
    if steps == "auto":
        from rlpipe.plant.model.lags import lags_needed

        steps = lags_needed(dataset, roles)
    if steps == 1 and not own.remembers:
        return None
    # What the log shows no use for may still matter in an environment, or to a limit.
    limited = {each.entry for each in limits.readings} if limits else set()
    ignored = set(roles.unrelated) - limited if settings.env is None else set()
    pairs = roles.pairs
    readings, seen, log = dataset.spaces.observation.size, dataset.statistics, _scan(dataset, pairs)
    # A schedule is no feedback loop, and what takes its place goes more by the loads than the past.
    if roles.scheduled and roles.loads and settings.history == "auto":
        steps = min(steps, max(2, _FEW_FEATURES // (readings + action.size)))
    steps = max(steps, own.min_hold) if images else steps
    if steps * (readings + action.size) > MOST_FEATURES:
        raise InputError(
            f"history: {steps} steps of {readings + action.size} values are more than the "
            f"{MOST_FEATURES:,} inputs that a policy may have. Lower it, or use fewer columns."
        )
    amounts, logged = list(action.amounts), len(dataset.table) > len(dataset.episodes)
    parts, ones = [own.parts[column] for column in amounts], np.ones(sum(action.choices))
    low, high = np.array([own.low, own.high])[:, amounts]
    centre = log.action_mean if logged else (low + high) / 2
    mean = [*seen.observation_mean, *centre, *0 * ones]
    std = [*seen.observation_std, *(log.action_std if logged else (high - low) / 2), *ones]
    changes = np.append(log.changes, ones)
    firsts = dataset.table[dataset.episodes["start"], dataset.layout.action][:, amounts]
    rest = (firsts.mean(0) if logged and settings.env else centre).clip(low, high)
    rest = np.array([_apart(value, part) for value, part in zip(rest, parts, strict=True)])
    # A linear clone of readings says nothing about a controller that sees images.
    smooth = steps > 1 and logged and not (images or roles.scheduled) and bool(amounts)
    smooth &= bool((log.moves <= log.action_std / 2).all())
    move_scale = None
    if smooth or any(part.max_move for part in parts):
        least = np.maximum(_LEAST_SHARE * (high - low), [_HEADROOM * (p.step or 0) for p in parts])
        wanted = np.maximum(_HEADROOM * log.greatest_move, least) if logged else np.inf
        most = np.minimum(high - low, [part.max_move or np.inf for part in parts])
        move_scale = np.append(np.minimum(wanted, most), ones)
    levels = np.array(_spread(mean, std))
    errors = np.where(log.errors > 0, log.errors, levels[[pair.reading for pair in pairs]])
    return History(
        steps=max(steps, own.min_hold),
        lags=steps,
        holds={n: part.min_hold for n, part in enumerate(own.parts) if part.min_hold > 1},
        pairs=pairs,
        ignored=tuple(sorted(ignored)),
        mean=tuple(mean),
        spread=(*levels, *errors, *np.where(changes > 0, changes, levels)),
        rest=(*rest.tolist(), *0 * ones),
        move_scale=None if move_scale is None else tuple(move_scale.clip(1e-30)),
        feedback=smooth,
        logged_low=tuple(log.low) if len(dataset.table) else None,
        logged_high=tuple(log.high) if len(dataset.table) else None,
    )


def _apart(guess: float, part: Part) -> float:
    """A first action starts a hold only if it differs from the position that is guessed."""
    if part.min_hold < 2:
        return guess
    inwards = 1 if guess < (part.low + part.high) / 2 else -1
    if part.step:
        return (round(guess / part.step) + inwards / 2) * part.step
    return guess + inwards * 1e-4 * (part.high - part.low)


class _Log(NamedTuple):
    low: Vector
    high: Vector
    errors: Vector
    """Each pair's root mean square."""
    changes: Vector
    """The unit for each reading's and each amount's change in a step."""
    moves: Vector
    greatest_move: Vector
    action_mean: Vector
    action_std: Vector


def _scan(dataset: Dataset, pairs: tuple[Pair, ...]) -> _Log:
    """Every row counts, since a setpoint may change only a few times."""
    table, layout = dataset.table, dataset.layout
    columns = np.array(dataset.spaces.action.amounts, int) + layout.action.start
    readings, actions = dataset.spaces.observation.size, len(columns)
    low, high = np.full(readings, np.inf), np.full(readings, -np.inf)
    errors, (total, squared) = np.zeros(len(pairs)), np.zeros((2, actions))
    squares, greatest = np.zeros((2, readings + actions))
    for block in blocks(len(table), 8 * layout.width):
        rows = np.array(table[block], np.float64)
        now, action = rows[:, layout.observation], rows[:, columns]
        following = table[np.arange(block.start + 1, block.stop + 1) % len(table)][:, columns]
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
