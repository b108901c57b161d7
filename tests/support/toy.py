"""A task that is learned in seconds: push a point on a line towards zero.

Its units are awkward on purpose: observations near 1,000, and actions with unequal bounds.
"""

import functools
import os
import time
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import yaml

STEPS = 10
CHECK_SEEDS = (70_001, 70_003)  # Faults are kept for after the check of the simulator.
LOW, HIGH = np.float32([0, -2]), np.float32([100, 2])
# Random actions score about -5.9, and the best policy about -0.3.


class Line(gym.Env):
    """`fault` is what goes wrong at step `fault_at`. With `once`, a file, only the first time."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(LOW, HIGH)

    def __init__(self, fault=None, fault_at=0, once=None, unseeded=False, bonus=0.0):
        self.fault, self.fault_at, self.once = fault, fault_at, once
        self.unseeded, self.bonus = unseeded, bonus
        self.steps = 0

    def observe(self):
        return np.array([1000 + 10 * self.position, self.age / STEPS])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=int.from_bytes(os.urandom(4)) if self.unseeded else seed)
        self.position, self.age = self.np_random.uniform(-1, 1), 0
        self.counted = seed not in CHECK_SEEDS
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += self.counted
        self.age += 1
        push = 0.3 * (action[0] / 50 - 1) + 0.05 * action[1]
        self.position = float(np.clip(self.position + push, -1.5, 1.5))
        observation, reward = self.observe(), self.bonus - abs(self.position)
        if self.fault and self.counted and self.steps == self.fault_at and self.first_time():
            match self.fault:
                case "raise":
                    raise RuntimeError("the valve is stuck")
                case "hang":
                    time.sleep(600)
                case "die":
                    os._exit(7)
                case "nan_reward":
                    reward = np.nan
                case "nan_observation":
                    observation[1] = np.nan
                case signal_number:
                    os.kill(os.getpid(), signal_number)
        info = {"cost": abs(push), "is_success": abs(self.position) < 0.1}
        return observation, reward, False, self.age == STEPS, info

    def first_time(self):
        if self.once is None:
            return True
        try:
            Path(self.once).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


@functools.cache
def random_steps(episodes, seed):
    env, random, rows = Line(), np.random.default_rng(seed), []
    for _ in range(episodes):
        observation, _ = env.reset(seed=int(random.integers(2**31)))
        for _ in range(STEPS):
            action = random.uniform(LOW, HIGH).astype(np.float32)
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, following, terminated, truncated))
            observation = following
    names = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def write_log(path, episodes=100, seed=0):
    """Random actions, in D4RL's layout."""
    with h5py.File(path, "w") as file:
        file.update(random_steps(episodes, seed))
    return path


def tiny_pipeline(folder, **sections):
    """A pipeline file that trains on `Line` for a second or two. Sections are merged key by key."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "log.hdf5").exists():
        write_log(folder / "log.hdf5")
    # Beside the file, so that any process finds it, as with a user's own simulator.
    (folder / "toy_line.py").write_text(Path(__file__).read_text())
    quick = {"batch_size": 32, "learning_rate": 3e-3, "eval_episodes": 4}
    document = {
        "name": "toy",
        "recipe": "guarded",
        "gamma": 0.9,
        "env": {"factory": "toy_line:Line"},
        "data": {"path": "log.hdf5"},
        "network": {"hidden": [16, 16]},
        "pretrain": {**quick, "steps": 200, "eval_interval": 100},
        "finetune": {**quick, "frames": 100, "eval_interval": 50},
        "validation": {"episodes": 20},
        "gate": {"must_beat_baseline": False},  # So brief a training seldom shows that it does.
    }
    for name, section in sections.items():
        merge = isinstance(section, dict) and isinstance(document.get(name), dict)
        document[name] = document[name] | section if merge else section
    finetune = document["finetune"]
    if finetune and finetune.get("algorithm", "sac") == "sac" and "recipe" not in sections:
        finetune.setdefault("critic_warmup", 10)
        finetune.setdefault("average_rate", 0.05)
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document))
    return folder / "pipeline.yaml"


class Doors(gym.Env):
    """Open door 1, 2 or 3, whichever the sign points to. Door 4 pays most, when it is allowed.

    Random choices score about 4.6, and the best policy 12.5. `masks` says where the mask is.
    """

    action_space = gym.spaces.Discrete(4, start=1)

    def __init__(self, masks="info"):
        self.masks = masks
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        if masks == "observation":
            parts = {"action_mask": gym.spaces.MultiBinary(4), "sign": self.observation_space}
            self.observation_space = gym.spaces.Dict(parts)

    def observe(self):
        self.sign, self.open = int(self.np_random.integers(3)), self.np_random.random() < 0.25
        sign = np.array([990.0 + 10 * self.sign, self.age / STEPS])
        mask = np.int8([1, 1, 1, self.open])
        if self.masks == "observation":
            return {"action_mask": mask, "sign": sign}, {}
        return sign, {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action != 4 or self.open, "a forbidden door was opened"
        self.age += 1
        reward = 2.0 if action == 4 else float(action == self.sign + 1)
        observation, info = self.observe()
        return observation, reward, False, self.age == STEPS, info


def doors_pipeline(folder, masks="info", **sections):
    """As `tiny_pipeline`, for `Doors`. Its log is a table, from a mediocre player."""
    env, random, rows = Doors(masks), np.random.default_rng(0), []
    for episode in range(100):
        env.reset(seed=episode)
        for step in range(STEPS):
            mask, sign = [1, 1, 1, int(env.open)], [990 + 10 * env.sign, step / STEPS]
            best = 4 if env.open else env.sign + 1
            action = best if random.random() < 0.4 else int(random.integers(1, 4 + env.open))
            reward = env.step(action)[1]
            observation = mask + sign if masks == "observation" else sign + mask
            action -= sections.get("env", {}) is None  # only the environment counts from 1
            rows.append([episode, *observation, action, reward, 0, int(step == STEPS - 1)])
    seen = [f"obs_{index}" for index in range(6)]
    if masks == "info":
        seen[2:] = [f"action_mask_{index}" for index in range(4)]
    names = ["episode", *seen, "action", "reward", "terminated", "truncated"]
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "log.csv").write_text("\n".join(",".join(map(str, r)) for r in [names, *rows]))
    if (env := sections.pop("env", {})) is not None:
        env = {"factory": "toy_line:Doors", "kwargs": {"masks": masks}} | env
    return tiny_pipeline(folder, **{"env": env, "data": {"path": "log.csv"}} | sections)
