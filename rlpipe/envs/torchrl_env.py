"""A TorchRL environment, with its transforms, as a Gymnasium one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded, Categorical, MultiCategorical, MultiOneHot, NonTensor, OneHot
from torchrl.envs import EnvBase

from rlpipe.envs.spaces import joined
from rlpipe.errors import InputError
from rlpipe.spaces.nesting import nested

Key = tuple[str, ...]
_BOOKKEEPING = {"action_mask", "episode_reward", "is_init", "step_count", "traj_count"}


def observation_keys(env: EnvBase) -> list[Key]:
    """`observation` and any goals beside it. With no such key, all but the transforms' counters."""
    keys = sorted(
        key if isinstance(key, tuple) else (key,)
        for key, spec in env.full_observation_spec.items(True, True)
        if key not in _BOOKKEEPING and not isinstance(spec, NonTensor)
    )
    if any(key[0] == "observation" for key in keys):
        return [key for key in keys if key[0] == "observation" or "goal" in key[0]]
    return keys


class TorchRLEnv(gym.Env[Any, Any]):
    """Other entries of one number, such as `step_count`, are its `info`."""

    def __init__(self, env: EnvBase, label: str) -> None:
        if env.batch_size or len(env.action_keys) != 1 or len(env.reward_keys) != 1:
            raise InputError(
                f"env.factory: {label} should return one environment with one action and one "
                f"reward, not batch size {list(env.batch_size)} with actions {env.action_keys}. "
                "rlpipe makes the copies: see `finetune.envs`."
            )
        self._env, self._keys = env, observation_keys(env)
        self._random = torch.get_rng_state()
        self.action_space = _action_space(env.action_spec, label)
        self._paths = [()] if self._keys == [("observation",)] else self._keys
        boxes = [_box(env.full_observation_spec[key]) for key in self._keys]
        self.observation_space = joined(nested(self._paths, boxes))

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """`set_seed` often seeds torch itself, whose stream the other copies and training share."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random)
            yield
            self._random = torch.get_rng_state()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        with self._own_randomness():
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                self._env.set_seed(seed)
            self._now = self._env.reset()
        return self._seen(self._now)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        env, spec, chosen = self._env, self._env.action_spec, torch.tensor(action)
        if isinstance(spec, OneHot):
            chosen = torch.nn.functional.one_hot(chosen, spec.shape[-1])
        self._now.set(env.action_key, chosen.reshape(spec.shape).to(spec.device, spec.dtype))
        with self._own_randomness():
            stepped = env.step(self._now)
        after, self._now = stepped["next"], env.step_mdp(stepped)
        terminated = bool(after["terminated"].any())
        truncated = bool(after["done"].any()) and not terminated
        observation, info = self._seen(after)
        return observation, after[env.reward_key].squeeze().tolist(), terminated, truncated, info

    def _seen(self, data: TensorDictBase) -> tuple[Any, dict[str, Any]]:
        info = {
            key: value.item() if value.numel() == 1 else value.cpu().numpy()
            for key, value in data.items()
            if isinstance(value, torch.Tensor)
        }
        return nested(self._paths, [data[key].cpu().numpy() for key in self._keys]), info

    def close(self) -> None:
        self._env.close(raise_if_closed=False)


def _box(spec: Any) -> gym.spaces.Box:
    if spec.dtype == torch.uint8:
        return gym.spaces.Box(0, 255, tuple(spec.shape), np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, tuple(spec.shape))


def _action_space(spec: Any, label: str) -> gym.Space[Any]:
    several = isinstance(spec, MultiOneHot | MultiCategorical)
    if isinstance(spec, OneHot) and len(spec.shape) == 1 and not several:
        return gym.spaces.Discrete(spec.shape[0])
    if isinstance(spec, Categorical) and spec.shape.numel() == 1 and not several:
        return gym.spaces.Discrete(spec.space.n)
    if isinstance(spec, OneHot | Categorical) or not spec.dtype.is_floating_point:
        raise InputError(
            f"env.factory: the actions of {label} are a {type(spec).__name__} of shape "
            f"{list(spec.shape)}. They should be floats, or one choice."
        )
    if not isinstance(spec, Bounded):
        return gym.spaces.Box(-np.inf, np.inf, tuple(spec.shape))
    low, high = (each.expand(spec.shape).cpu().numpy().copy() for each in (spec.low, spec.high))
    return gym.spaces.Box(low, high, dtype=low.dtype)
