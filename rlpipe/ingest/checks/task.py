"""The spaces that the logs are read into, and whether each log and the environment agree."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.data.arrays import Array
from rlpipe.envs.make import EnvFacts, describe_env, make_env
from rlpipe.errors import InputError
from rlpipe.ingest.checks.alignment import align_actions, align_observations
from rlpipe.ingest.findings import Findings
from rlpipe.ingest.log import Log
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, mask_entries

# Gymnasium's tasks whose `step` never reports a termination.
NEVER_TERMINATE = {"Pendulum", "HalfCheetah", "Swimmer", "Reacher", "Pusher", "HumanoidStandup"}
MOST_CHOICES = 10_000
MOST_GUESSED_CHOICES = 64


@dataclass(frozen=True)
class Task:
    observation: ObservationSpec
    action: Action
    """A bound that nothing declares is infinite here, until the logged range is known."""
    env: EnvFacts | None
    env_label: str
    can_terminate: bool
    masked: bool
    observation_range: Array
    """The lowest and the highest observation that the environment declares."""


def agree_on_task(
    logs: list[Log],
    data: DataSettings,
    env: EnvSettings | None,
    findings: Findings,
    image_size: int | None = None,
) -> Task:
    facts = describe_env(env) if env else None
    label = env.label if env else ""
    observation = align_observations(logs, facts, label, findings, image_size)
    action = _action(logs, data, facts, label, findings)
    align_actions(logs, findings)
    for log in logs:
        if env and env.id and log.header.env and log.header.env != env.id:
            text = f"it was recorded on {log.header.env}, and the environment is {env.id}."
            findings.add("warning", "other-env", text, log.place())
        for name in ("mask", "next_mask"):
            if name in log and (action.kind != "discrete" or log.width(name) != action.size):
                raise InputError(
                    f"{log.place()}: the action mask has {log.width(name)} entries, but actions "
                    f"are {action}. `data.columns.action_mask: []` ignores it."
                )
    return Task(
        observation=observation,
        action=action,
        env=facts,
        env_label=label,
        can_terminate=label.rsplit("-v", 1)[0] not in NEVER_TERMINATE,
        masked=bool(mask_entries(observation, action)) or any("mask" in log for log in logs),
        observation_range=_declared_range(env, observation),
    )


def _declared_range(env: EnvSettings | None, spec: ObservationSpec) -> Array:
    unbounded: Array = np.full((2, spec.size), np.inf) * [[-1], [1]]
    if (
        env is None or env.real or not spec.parts
    ):  # A real system is not connected to again for a mere hint.
        return unbounded
    with make_env(env) as made:
        whole: Any = made.observation_space
    ranges = []
    for part in spec.parts:
        space = functools.reduce(operator.getitem, part.path, whole)
        bounded = isinstance(space, Box)
        ranges.append(
            [space.low.ravel(), space.high.ravel()] if bounded else unbounded[:, : part.size]
        )
    return np.asarray(np.concatenate(ranges, axis=1), float)


def _action(
    logs: list[Log], data: DataSettings, facts: EnvFacts | None, label: str, findings: Findings
) -> Action:
    declared = next((log.header.action for log in logs if log.header.action), None)
    if facts:
        spec, owner = facts.spaces.action, label
        if data.action_kind not in (None, spec.kind):
            raise InputError(f"data.action_kind is {data.action_kind}, but {label} has {spec}.")
    elif declared and data.action_kind in (None, declared.kind):
        spec, owner = declared, "the log's metadata"
    else:
        spec, owner = _undeclared_action(logs, data, findings), str(logs[0].place())
    for log in logs:
        own, width = log.header.action, log.width("action")
        one_hot = spec.kind == "discrete" and width == spec.size > 1
        if (width != spec.columns and not one_hot) or (
            own and str(own) != str(spec) and not data.action_kind
        ):
            raise InputError(
                f"{log.place()}: actions are {own or f'{width} values'}, but {spec} in {owner}. "
                "Check that they belong together; for a table, data.columns.action chooses the "
                "columns."
            )
        if one_hot:
            text = f"actions have {width} values, which are read as one-hot choices."
            findings.add("info", "one-hot", text, log.place())
        if log.header.action_kind == "discrete" and spec.kind == "continuous":
            text = f"actions are stored as choices or integers, but they are {spec} in {owner}."
            findings.add("warning", "action-kind", text, log.place())
    names = logs[0].header.roles.get("action", [])
    if logs[0].header.table and len(names) == spec.columns == logs[0].width("action"):
        spec = spec.named(names)
    if spec.kind == "discrete":
        return spec
    return _with_bounds(spec, logs, data, from_env=facts is not None, findings=findings)


def _undeclared_action(logs: list[Log], data: DataSettings, findings: Findings) -> Action:
    first = logs[0]
    width = first.width("action")
    unbounded = Action.box([-np.inf] * width, [np.inf] * width)
    kind = data.action_kind or ("continuous" if data.action_bounds else None)
    if kind == "discrete" and width > 1:
        return Action.choice(width)
    if kind == "continuous" or width > 1:
        return unbounded
    columns = [log.column("action") for log in logs if log.width("action") == 1]
    values = np.unique(np.concatenate([np.unique(column) for column in columns]))
    values = values[np.isfinite(values)]
    if not len(values) or (kind is None and (values != np.round(values)).any()):
        return unbounded
    start = min(int(values[0]), 0)
    masks = [log.width("mask") for log in logs if "mask" in log]
    masks += [part.size for part in first.header.observation.parts if part.path == ("action_mask",)]
    choices = masks[0] if masks else int(values[-1]) - start + 1
    dense = 2 * len(values) >= choices and 1 < choices <= MOST_GUESSED_CHOICES
    stated = kind or first.header.action_kind or ("discrete" if masks else None)
    if (stated or ("discrete" if dense else "continuous")) == "continuous":
        text = (
            "every action is a whole number, and they are read as continuous. If they are "
            "choices, set `data.action_kind: discrete`."
        )
        findings.add("warning", "action-kind", text, first.place())
        return unbounded
    if choices > MOST_CHOICES:
        raise InputError(
            f"{first.place()}: the actions would be {choices:,} choices, and at most "
            f"{MOST_CHOICES:,} are supported. For amounts, set `data.action_kind: continuous`."
        )
    text = (
        f"actions are read as {choices} choices, from {start} to {start + choices - 1}. For "
        "amounts, set `data.action_kind: continuous`."
    )
    findings.add("info" if stated else "warning", "action-kind", text, first.place())
    return Action.choice(choices, start=start)


def _with_bounds(
    spec: Action, logs: list[Log], data: DataSettings, from_env: bool, findings: Findings
) -> Action:
    bounds = np.array([spec.low, spec.high], float)
    if data.action_bounds:
        given = _given_bounds(data, spec.size)
        fixed = np.isfinite(bounds) & from_env
        if not np.allclose(bounds[fixed], given[fixed]):
            text = "data.action_bounds differs from the environment's bounds, which are used."
            findings.add("warning", "action-bounds", text)
        bounds = np.where(fixed, bounds, given)
    for log in logs:
        if (own := log.header.action) and own.kind == "continuous":
            stored = np.array([own.low, own.high], float)
            bounds = np.where(np.isfinite(bounds), bounds, stored)
            if from_env and not np.allclose(np.where(np.isfinite(stored), stored, bounds), bounds):
                text = (
                    f"its actions run from {list(own.low)} to {list(own.high)}, and the "
                    f"environment's from {bounds[0].tolist()} to {bounds[1].tolist()}."
                )
                findings.add("warning", "action-bounds", text, log.place())
    if data.normalized_actions and not np.isfinite(bounds).all():
        raise InputError("data.normalized_actions needs an environment or data.action_bounds.")
    return spec.between(*bounds)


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
