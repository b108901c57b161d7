"""Record the logs that benchmarks/finetuning.py learns from, in Gymnasium's v5 tasks.

    python benchmarks/record.py POLICIES LOGS      # about 15 core-minutes

Under POLICIES, at any depth, lie two kinds of public files, which hold their policies as arrays:
- D4RL's `hopper_medium-v2.hdf5` and its like (Fu and others, 2020). They give `hopper.hdf5`
  with 100,000 rows, and `hopper-million.hdf5`.
- TRPO's snapshots from OpenAI's imitation repository, such as `log_Hopper-v1_4.h5`. Four of
  them, from untrained to fair, give a quarter each of the 100,000 rows of `hopper-mixed.hdf5`.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import gymnasium
import h5py
import numpy as np

TASKS = {"halfcheetah": "HalfCheetah", "hopper": "Hopper", "walker2d": "Walker2d"}
ROWS = {"": 100_000, "-mixed": 100_000, "-million": 1_000_000}
SNAPSHOTS = (0, 20, 40, 60)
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


def record(name: str, policies: list[Policy], rows: int, path: Path) -> None:
    env, random = gymnasium.make(f"{name}-v5"), np.random.default_rng(rows)
    episodes = []
    for policy in policies:
        left = rows // len(policies)
        while left > 0:
            observation, steps = env.reset(seed=int(random.integers(2**31)))[0], []
            for noise in random.standard_normal((1000, *env.action_space.shape)):
                action = policy(observation, noise)
                after, reward, terminated, truncated, _ = env.step(action)
                steps.append((observation, action, reward, after, terminated, truncated))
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
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    for kind, rows in ROWS.items():
        for task, name in TASKS.items():
            mixed = kind == "-mixed"
            pattern = f"log_{name}-v1_*.h5" if mixed else f"{task}_medium-v2.hdf5"
            file = next(args.policies.rglob(pattern), None) or parser.error(f"no {pattern}")
            found = (
                [snapshot_policy(file, n) for n in SNAPSHOTS] if mixed else [medium_policy(file)]
            )
            if not (path := args.logs / f"{task}{kind}.hdf5").exists():
                record(name, found, rows, path)


if __name__ == "__main__":
    main()
