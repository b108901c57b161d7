"""The spaces that the logs are read into, and whether each log and the environment agree."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from rlpipe.config.env import EnvSettings
from rlpipe.data.arrays import Array
from rlpipe.envs.make import EnvFacts, describe_env, make_env
from rlpipe.errors import InputError
from rlpipe.ingest.checks.actions import agree_on_action
from rlpipe.ingest.checks.alignment import align_observations
from rlpipe.ingest.limits import Limits, narrowed_values
from rlpipe.ingest.log import Log
from rlpipe.spaces.action import Action
from rlpipe.spaces.nesting import taken_from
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
    logs: list[Log], env: EnvSettings | None, limits: Limits, image_size: int | None
) -> Task:
    facts = describe_env(env) if env else None
    label = env.label if env else ""
    observation = align_observations(logs, facts, label, image_size)
    action = agree_on_action(logs, limits, facts, label)
    for log in logs:
        if env and env.id and log.header.env and log.header.env != env.id:
            text = f"it was recorded on {log.header.env}, and the environment is {env.id}."
            log.note("warning", "other-env", text)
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
    # A real system is not connected to again for a mere hint.
    if env is None or env.real or not spec.parts:
        return unbounded
    with make_env(env) as made:
        spaces = [taken_from(made.observation_space, part.path) for part in spec.parts]
    ranges = [
        [space.low.ravel(), space.high.ravel()] if isinstance(space, Box) else unbounded[:, :size]
        for space, size in zip(spaces, (part.size for part in spec.parts), strict=True)
    ]
    return np.asarray(np.concatenate(ranges, axis=1), float)
