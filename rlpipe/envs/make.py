"""Making the environment that a pipeline file names, and telling it from another."""

import importlib
import importlib.metadata
import importlib.util
import sys
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import RepeatAction

from rlpipe.config.env import EnvSettings
from rlpipe.envs.spaces import spaces_of
from rlpipe.errors import InputError, install_hint
from rlpipe.plugins import import_named, source_digest
from rlpipe.spaces.specs import Spaces

Env = gym.Env[Any, Any]
_HOW_IT_IS_RUN = ("real", "eval_copies", "subprocesses", "step_timeout", "restarts")


@dataclass(frozen=True)
class EnvFacts:
    spaces: Spaces
    """Its action bounds may be infinite."""
    max_episode_steps: int | None


def registered(settings: EnvSettings) -> EnvSpec:
    """Gymnasium's entry for `env.id`."""
    module, _, name = str(settings.id).rpartition(":")
    if module:
        import_named(module, "env.id", settings)
    elif name not in gym.registry and importlib.util.find_spec("gymnasium_robotics"):
        importlib.import_module("gymnasium_robotics")
    try:
        return gym.spec(name)
    except gym.error.Error as error:
        raise InputError(
            f"env: unknown environment {name!r}. {error}\nName one of your own as "
            "`module:Id` or through `env.factory`. Is it an Adroit, Fetch, hand, kitchen or maze "
            f"task? {install_hint('robotics')}"
        ) from None


def make_env(settings: EnvSettings) -> Env:
    try:
        env = _construct(settings)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        hint = f" {install_hint('mujoco')}" if "mujoco" in str(error).lower() else ""
        raise InputError(
            f"env: cannot make {settings.label}: {type(error).__name__}: {error}{hint}"
        ) from error
    if settings.reward_weights:
        env = _WeightedReward(env, settings.reward_weights)
    return RepeatAction(env, settings.frame_skip) if settings.frame_skip > 1 else env


class _WeightedReward(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, weights: tuple[float, ...] | dict[str, float]) -> None:
        super().__init__(env)
        self._keys = list(weights) if isinstance(weights, dict) else None
        self._weights = list(weights.values() if isinstance(weights, dict) else weights)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        parts: Any
        observation, parts, terminated, truncated, info = self.env.step(action)
        if self._keys:
            given = {**info, "reward": parts}
            if lacking := [key for key in self._keys if key not in given]:
                raise InputError(
                    f"env.reward_weights: a step has no `{lacking[0]}`, only {', '.join(given)}."
                )
            parts = np.hstack([given[key] for key in self._keys])
        if np.size(parts) != len(self._weights):
            raise InputError(
                f"env.reward_weights has {len(self._weights)} weights for {np.size(parts)} parts."
            )
        return observation, float(np.ravel(parts) @ self._weights), terminated, truncated, info


def _construct(settings: EnvSettings) -> Env:
    arguments: dict[str, Any] = dict(settings.kwargs)
    limit = settings.max_episode_steps
    if settings.factory is None:
        if limit:
            arguments["max_episode_steps"] = limit
        return gym.make(registered(settings).id, **{"disable_env_checker": True, **arguments})
    env = import_named(settings.factory, "env.factory", settings)(**arguments)
    if settings.adapter:
        env = import_named(settings.adapter, "env", settings)(env, settings.label)
    if "torchrl.envs" in sys.modules and isinstance(env, sys.modules["torchrl.envs"].EnvBase):
        from rlpipe.envs.torchrl_env import TorchRLEnv

        env = TorchRLEnv(env, settings.label)
    if not isinstance(env, gym.Env):
        raise InputError(
            f"env.factory: {settings.factory} returned a {type(env).__name__}, "
            "where a gymnasium.Env or a TorchRL EnvBase is needed. A PettingZoo environment "
            "needs `kind: team`."
        )
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def describe_env(settings: EnvSettings) -> EnvFacts:
    with closing(make_env(settings)) as env:
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(env, space, None), gym.Space):
                raise InputError(f"env: {settings.label} needs an `{space}` from gymnasium.spaces.")
        limit = _step_limit(env)
        return EnvFacts(
            spaces_of(env.observation_space, env.action_space),
            limit and -(-limit // settings.frame_skip),
        )


def _step_limit(env: Env) -> int | None:
    # A factory's environment has no spec, so the wrappers themselves are asked.
    limits = []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)


def env_identity(settings: EnvSettings) -> dict[str, Any]:
    """Its settings, the source of the module that makes it, and its packages' versions."""
    entry = settings.factory or registered(settings).entry_point
    module = entry.partition(":")[0] if isinstance(entry, str) else str(entry.__module__)
    identity = settings.as_json(*_HOW_IT_IS_RUN)
    if settings.id:
        spec = registered(settings)
        # Other objects have no spelling that is the same in every process.
        plain = {key: x for key, x in spec.kwargs.items() if isinstance(x, str | int | float)}
        identity["registered"] = [spec.max_episode_steps, plain]
    packages = [module.partition(".")[0]]
    if "mujoco" in module or "robotics" in module:
        packages.append("mujoco")
    identity["packages"] = {name: _version(name) for name in packages}
    identity["source"] = source_digest(module, "env", settings)
    return identity


_distributions = cache(importlib.metadata.packages_distributions)  # It reads every package's files.


@cache
def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        owners = _distributions().get(package)
        return importlib.metadata.version(owners[0]) if owners else None
