"""Recording a dataset in an environment, from a policy or from random actions."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlpipe.config.env import EnvSettings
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
from rlpipe.spaces.specs import Spaces

if TYPE_CHECKING:
    from rlpipe.policy.policy import Policy

Chooser = Callable[[Spaces, "Policy | None", float, np.random.Generator], Callable[[Step], Array]]


def record(
    folder: Path,
    env: EnvSettings,
    policy: "Policy | None",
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
    spaces: Spaces, policy: "Policy | None", noise: float, random: np.random.Generator
) -> Callable[[Step], Array]:
    """It gives actions as a table holds them. A policy's noisy actions keep its limits."""
    action, limits = spaces.action, getattr(policy, "limits", None)
    low, high = np.array([action.low, action.high])
    applied: Array | None = None
    state: Array | None = None

    def proposed(step: Step) -> Array:
        nonlocal state
        assert policy is not None
        controller, readings = NetworkController(policy), readings_of([step], spaces)
        if step.first:
            state = controller.start(np.zeros((1, 0, 0)))
        elif applied is not None:
            readings = readings._replace(position=applied[None])
        decision = controller.step(state, readings)
        state = decision.state
        return np.asarray(checked(decision)[0])

    def continuous(step: Step) -> Array:
        if policy is None:
            return np.asarray(random.uniform(low, high))
        wanted = proposed(step)
        noisy = wanted + noise * (high - low) / 2 * random.standard_normal(action.size)
        if not limits:
            return np.asarray(noisy.clip(low, high))
        # Before the first step only the policy knows where the actuator stands.
        most = np.array([each or np.inf for each in limits.max_move])
        stands, most = (wanted, np.where(most < np.inf, 0, most)) if step.first else (applied, most)
        return np.asarray(noisy.clip(stands - most, stands + most).clip(limits.low, limits.high))

    def discrete(step: Step) -> Array:
        wanted = proposed(step) if policy else None  # always, so that its history has every step
        if wanted is None or random.random() < noise:
            return random.choice(np.flatnonzero(spaces.allowed(step.observation, step.mask)), 1)
        return wanted

    def choose(step: Step) -> Array:
        nonlocal applied
        applied = (continuous if action.kind == "continuous" else discrete)(step)
        return applied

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
        if step := pool.step({0: spaces.action.for_env(action[None])[0]}).get(0):
            outcome = [step.reward, step.terminated, step.done]
            masks = [spaces.allowed(s.observation, s.mask) for s in (before, step) if masked]
            masks = [mask if mask.any() else 1 + mask for mask in masks]  # as a dataset has them
            seen = np.stack([before.observation, step.observation])
            seen = images.stored(seen) if images else seen
            rows.append(np.concatenate([*seen, action, outcome, *masks]))
    return rows if step else []
