"""Record the logs that benchmarks/finetuning.py learns from.

    python benchmarks/record.py POLICIES LOGS [NAME ...]      # about five core-minutes

Under POLICIES, at any depth, lie two kinds of public files, which hold their policies as arrays:
- D4RL's `hopper_medium-v2.hdf5` and its like (Fu and others, 2020).
- TRPO's snapshots from OpenAI's imitation repository, such as `log_Hopper-v1_4.h5`.
The Fetch tasks need gymnasium-robotics.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OMP_NUM_THREADS", "1")

import h5py
import numpy as np
from scipy.special import ndtr

from rlpipe.config.env import EnvSettings
from rlpipe.envs.make import make_env
from rlpipe.envs.spaces import spaces_of


class Log(NamedTuple):
    env: str
    controllers: tuple[int | str, ...]
    """`medium`, `random`, or a TRPO snapshot's iteration. Each gives an equal share of the rows."""
    rows: int = 100_000
    noise: float = 1.0
    """Times the controller's own."""


CHEETAH, HOPPER, WALKER = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"
MEDIUM = {
    "halfcheetah": Log(CHEETAH, ("medium",)),
    "hopper": Log(HOPPER, ("medium",)),
    "walker2d": Log(WALKER, ("medium",)),
}
TUNING = {
    "hopper-pair": Log(HOPPER, (20, 40)),
    "hopper-mixed": Log(HOPPER, (0, 20, 40, 60)),
    "walker2d-pair": Log(WALKER, (20, 40)),
    "walker2d-expert": Log(WALKER, (400,), 20_000),
    "halfcheetah-late": Log(CHEETAH, (100, 300)),
    "halfcheetah-noisy": Log(CHEETAH, ("medium",), 50_000, noise=2),
}
HELD_OUT = {
    "hopper-three": Log(HOPPER, (20, 60, 100), 50_000),
    "hopper-noisy": Log(HOPPER, ("medium",), 200_000, noise=1.5),
    "walker2d-spread": Log(WALKER, (0, 60, 100)),
    "walker2d-diluted": Log(WALKER, ("random", "medium")),
    "halfcheetah-early": Log(CHEETAH, (20, 60), 30_000),
    "halfcheetah-calm": Log(CHEETAH, (500,), 20_000, noise=0.3),
}
OTHER_TASKS = {
    "fetch-reach": Log("FetchReach-v4", ("random",), 20_000),
    # These two had no part in any tuning.
    "reacher": Log("Reacher-v5", ("random",), 50_000),
    "double-pendulum": Log("InvertedDoublePendulum-v5", ("random",), 50_000),
}
LOGS = MEDIUM | TUNING | HELD_OUT | OTHER_TASKS
FLAGS = ("terminals", "timeouts")
COLUMNS = ("observations", "actions", "rewards", "next_observations", *FLAGS)

Policy = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From an observation and standard normal noise to an action."""


def medium_policy(path: Path) -> Policy:
    with h5py.File(path) as file:
        first, second, mean, log_std = (
            (layer["weight"][:], layer["bias"][:])
            for layer in map(
                file["metadata/policy"].get, ("fc0", "fc1", "last_fc", "last_fc_log_std")
            )
        )

    def act(x: np.ndarray, noise: np.ndarray) -> np.ndarray:
        for weight, bias in (first, second):
            x = np.maximum(weight @ x.astype(np.float32) + bias, 0)
        spread = np.exp((log_std[0] @ x + log_std[1]).clip(-20, 2))
        return np.tanh(mean[0] @ x + mean[1] + spread * noise)

    return act


def snapshot_policy(path: Path, iteration: int) -> Policy:
    with h5py.File(path) as file:
        policy = file[f"snapshots/iter{iteration:07}/GaussianPolicy"]
        mean, square = (policy[f"obsnorm/Standardizer/{n}_1_D"][0] for n in ("mean", "meansq"))
        names = ("hidden/FeedforwardNet/layer_0", "hidden/FeedforwardNet/layer_2", "out")
        *hidden, last = ([policy[f"{n}/AffineLayer/{p}"][:].squeeze() for p in "Wb"] for n in names)
        spread = np.exp(policy["logstdevs_1_Da"][0])
    scale = np.sqrt(np.maximum(square - mean**2, 0)) + 1e-6

    def act(x: np.ndarray, noise: np.ndarray) -> np.ndarray:
        x = (x - mean) / scale
        for weight, bias in hidden:
            x = np.tanh(x @ weight + bias)
        return (x @ last[0] + last[1] + spread * noise).clip(-1, 1)

    return act


def policy_of(env: str, controller: int | str, policies: Path) -> Policy:
    if controller == "random":
        return lambda _, noise: 2 * ndtr(noise) - 1
    task = env.split("-")[0]
    pattern = f"{task.lower()}_medium-v2.hdf5" if controller == "medium" else f"log_{task}-v1_*.h5"
    if (file := next(policies.rglob(pattern), None)) is None:
        raise SystemExit(f"There is no {pattern} under {policies}.")
    return medium_policy(file) if controller == "medium" else snapshot_policy(file, int(controller))


def record(log: Log, policies: list[Policy], path: Path) -> None:
    env, random = make_env(EnvSettings(id=log.env)), np.random.default_rng(log.rows)
    flat = spaces_of(env.observation_space, env.action_space).observation.flatten
    episodes = []
    for policy in policies:
        left = log.rows // len(policies)
        while left > 0:
            observation, steps = env.reset(seed=int(random.integers(2**31)))[0], []
            for noise in random.standard_normal((1000, *env.action_space.shape)):
                action = policy(observation, log.noise * noise)
                after, reward, terminated, truncated, _ = env.step(action)
                steps.append(
                    (flat(observation), action, reward, flat(after), terminated, truncated)
                )
                observation = after
                if terminated or truncated:
                    break
            episodes.append([np.float32(column) for column in zip(*steps, strict=True)])
            left -= len(steps)
    # The last episodes of a log are held out, so no controller may come last.
    episodes = [episodes[place] for place in random.permutation(len(episodes))]
    with h5py.File(path, "w") as file:
        for column, parts in zip(COLUMNS, zip(*episodes, strict=True), strict=True):
            file[column] = np.concatenate(parts).astype(bool if column in FLAGS else np.float32)
    mean = np.mean([episode[2].sum() for episode in episodes])
    print(f"{path.name}: {len(episodes):,} episodes, mean return {mean:,.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policies", type=Path)
    parser.add_argument("logs", type=Path)
    parser.add_argument("names", nargs="*", default=list(LOGS))
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        log, path = LOGS[name], args.logs / f"{name}.hdf5"
        if not path.exists():
            record(log, [policy_of(log.env, each, args.policies) for each in log.controllers], path)


if __name__ == "__main__":
    main()
