"""Recording a dataset in an environment, from a policy or from random actions."""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from rlpipe.config.env import EnvSettings
from rlpipe.control import Controller
from rlpipe.data.arrays import Array
from rlpipe.data.dataset import DatasetWriter, Layout
from rlpipe.data.image_store import ImageStore
from rlpipe.envs.make import describe_env
from rlpipe.envs.pool import EnvPool
from rlpipe.envs.rollout import LONGEST_EPISODE, checked, endless_episode, readings_of
from rlpipe.envs.worker import Step
from rlpipe.errors import InputError
from rlpipe.policy.network_controller import NetworkController
from rlpipe.progress import Progress, silent
from rlpipe.seeds import derive_seed, training_reset_seed
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import Spaces

if TYPE_CHECKING:
    from rlpipe.policy.policy import Policy


@runtime_checkable
class SpacedController(Controller, Protocol):
    """A controller that is no checkpoint's, and says what it observes and does."""

    @property
    def spaces(self) -> Spaces: ...


Chooser = Callable[[Spaces, Any, float, np.random.Generator], Callable[[Step], Array]]


def record(
    folder: Path,
    env: EnvSettings,
    policy: "Policy | SpacedController | None",
    *,
    episodes: int,
    noise: float = 0.0,
    seed: int = 0,
    progress: Progress = silent,
    chooser: Chooser | None = None,
) -> None:
    """`noise` is a standard deviation as a share of half the range, or a random choice's odds."""
    spaces = describe_env(env).spaces
    if policy:
        own = policy.spaces.action
        if own.leaves == spaces.action.leaves:  # `limits` may have made a choice of an amount.
            pairs = zip(spaces.action.parts, own.parts, strict=True)
            action = own.changed(parts=[part if part.values else ours for part, ours in pairs])
            spaces = Spaces(observation=spaces.observation, action=action)
        if why := policy.spaces.mismatch(spaces, "the policy", env.label):
            raise InputError(f"The policy does not fit the environment: {why}.")
        spaces = policy.spaces
    elif not np.isfinite(spaces.action.low + spaces.action.high).all():
        raise InputError(f"{env.label} has unbounded actions, so random ones cannot be drawn.")
    random = np.random.default_rng(derive_seed("record", seed))
    choose = (chooser or choose_alone)(spaces, policy, noise, random)
    writer: DatasetWriter | None = None
    folder.mkdir(parents=True, exist_ok=True)
    images = ImageStore.of(spaces.observation, folder)
    with closing(EnvPool(env, spaces.observation, ())) as pool:
        for number in range(episodes):
            reset_seed = training_reset_seed("record", seed, number)
            while not (rows := _episode(pool, reset_seed, choose, spaces, images)):
                pass  # The environment was restarted, which `env.restarts` allows only so often.
            masked = len(rows[0]) > Layout.of(spaces).width
            writer = writer or DatasetWriter(folder, Layout.of(spaces, masked))
            writer.append(np.array(rows, np.float32))
            progress("record", number + 1, episodes)
    assert writer is not None
    writer.finish(spaces)


def choose_alone(
    spaces: Spaces,
    policy: "Policy | SpacedController | None",
    noise: float,
    random: np.random.Generator,
    limit: Callable[[Action], Action] = lambda action: action,
) -> Callable[[Step], Array]:
    """It gives actions as a table holds them, inside a policy's limits and those of `limit`."""
    controller: Controller | None
    if policy is None or isinstance(policy, SpacedController):
        controller, action = policy, limit(spaces.action)
    else:
        controller, action = NetworkController(policy), limit(policy.signature.action)
    start = spaces.action.start
    low, high, edge = np.array([action.low, action.high, [p.step or 0 for p in action.parts]])
    chooses = np.array([bool(part.values) for part in action.parts])
    past: deque[Array] = deque(maxlen=max(action.min_hold, 1))
    state: Array | None = None

    def anything(step: Step) -> Array:
        values: Array = random.uniform(low - edge / 2, high + edge / 2)
        for column in np.flatnonzero(chooses):
            among = np.array(action.parts[column].values)
            if spaces.action.kind == "discrete":
                allowed = spaces.allowed(step.observation, step.mask)[among.astype(int) - start] > 0
                among = among[allowed] if allowed.any() else among
            values[column] = random.choice(among)
        return values

    def proposed(controller: Controller, step: Step) -> Array:
        nonlocal state
        state = controller.start(np.zeros((1, 0, 0))) if step.first else state
        readings = readings_of([step], spaces)._replace(position=past[-1][None] - start)
        decision = controller.step(state, readings)
        wanted, state = checked(decision)[0] + start, decision.state
        noisy = wanted + noise * (high - low) / 2 * random.standard_normal(len(low))
        if chooses.any():
            swapped = np.where(random.random(len(low)) < noise, anything(step), wanted)
            noisy = np.where(chooses, swapped, noisy)
        # Before the first step, perhaps only the policy knows where the actuator stands.
        slowed = np.array([bool(part.max_move) for part in action.parts])
        return np.asarray(np.where(slowed & np.isnan(past[-1]), wanted, noisy))

    def choose(step: Step) -> Array:
        told = (
            np.full(len(low), np.nan)
            if step.position is None
            else spaces.action.from_env(step.position) + start
        )
        if step.first:
            past.extend([told] * max(action.min_hold, 1))
        elif step.position is not None:
            past[-1] = told
        wanted = proposed(controller, step) if controller else anything(step)
        past.append(action.apply(wanted, past[-1], action.stood(np.array(past))))
        return np.asarray(past[-1] - start)

    return choose


def _episode(
    pool: EnvPool,
    seed: int,
    choose: Callable[[Step], Array],
    spaces: Spaces,
    images: ImageStore | None,
) -> list[Array]:
    """Its packed rows, or none if the environment failed on the way."""
    rows: list[Array] = []
    step = pool.reset({0: seed}).get(0)
    masked = spaces.action.kind == "discrete" and step is not None and step.mask is not None
    while step and not step.done:
        if len(rows) >= LONGEST_EPISODE and pool.settings.max_episode_steps is None:
            raise endless_episode(pool.settings)
        before, action = step, choose(step).astype(np.float32)
        if step := pool.step({0: spaces.action.for_env(action)}).get(0):
            action = step.applied(spaces.action, action)
            outcome = [step.reward, step.terminated, step.done]
            masks = [spaces.allowed(s.observation, s.mask) for s in (before, step) if masked]
            masks = [mask if mask.any() else 1 + mask for mask in masks]  # as a dataset has them
            seen = np.stack([before.observation, step.observation])
            seen = images.stored(seen) if images else seen
            rows.append(np.concatenate([*seen, action, outcome, *masks]))
    return rows if step else []
