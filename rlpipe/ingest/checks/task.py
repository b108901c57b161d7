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
from rlpipe.ingest.checks.actions import agree_on_action
from rlpipe.ingest.checks.alignment import align_observations
from rlpipe.ingest.findings import Findings
from rlpipe.ingest.limits import Limits, narrowed_values
from rlpipe.ingest.log import Log
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, mask_entries

# Gymnasium's tasks whose `step` never reports a termination.
NEVER_TERMINATE = {"Pendulum", "HalfCheetah", "Swimmer", "Reacher", "Pusher", "HumanoidStandup"}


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
    permitted: Action | None = None
    """The action with no more than the `values` that `limits` gives."""


def agree_on_task(
    logs: list[Log],
    data: DataSettings,
    env: EnvSettings | None,
    findings: Findings,
    limits: Limits,
    image_size: int | None = None,
) -> Task:
    facts = describe_env(env) if env else None
    label = env.label if env else ""
    observation = align_observations(logs, facts, label, findings, image_size)
    action = agree_on_action(logs, data, limits, facts, label, findings)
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
        permitted=narrowed_values(action, limits),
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
