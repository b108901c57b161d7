"""A task that can be solved only from pixels: say which side of the picture the spot is on."""

from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
from support.toy import tiny_pipeline

STEPS, SIDE = 10, 24
# Random actions score 5, and the best policy 10.


class Spot(gym.Env):
    """With `fades`, the spot shows on every second step only, and counts for the next one too."""

    def __init__(self, discrete=True, layout="last", fades=False):
        self.discrete, self.layout, self.fades = discrete, layout, fades
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))
        shape = {"first": (3, SIDE, SIDE), "grey": (SIDE, SIDE)}.get(layout, (SIDE, SIDE, 3))
        self.observation_space = image = gym.spaces.Box(0, 255, shape, np.uint8)
        if layout == "dict":
            parts = {"age": gym.spaces.Box(0, STEPS, (1,)), "mission": gym.spaces.Text(20)}
            self.observation_space = gym.spaces.Dict(parts | {"camera": image})

    def observe(self):
        image = self.np_random.integers(40, size=(SIDE, SIDE, 3), dtype=np.uint8)
        if not (self.fades and self.age % 2):
            self.right, row = self.np_random.integers([2, SIDE - 6])
            column = 2 + 14 * self.right
            image[row : row + 6, column : column + 6, :2] = 255
        if self.layout == "dict":
            return {"age": np.float32([self.age]), "camera": image, "mission": "find"}
        return {"first": image.transpose(2, 0, 1), "grey": image[..., 0]}.get(self.layout, image)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        side = action if self.discrete else (action[0] + 1) / 2
        reward = 1 - abs(float(side) - self.right)
        self.age += 1
        return self.observe(), reward, False, self.age == STEPS, {}


def play(episodes=40, skill=0.0, **kwargs):
    """Each episode's observations, with the last one, and its actions and rewards."""
    env, random = Spot(**kwargs), np.random.default_rng(0)
    for seed in range(episodes):
        seen, actions, rewards = [env.reset(seed=seed)[0]], [], []
        for _ in range(STEPS):
            side = env.right if random.random() < skill else random.integers(2)
            amount = np.float32([(2 * side - 1) * random.random()])
            actions.append(side if env.discrete else amount)
            observation, reward, *_ = env.step(actions[-1])
            seen.append(observation)
            rewards.append(reward)
        yield seen, np.array(actions), np.array(rewards)


def stacked(seen, name):
    if isinstance(seen[0], dict):
        columns = {key: np.array([each[key] for each in seen]) for key in seen[0]}
        columns["mission"] = columns["mission"].astype("S")
        return {f"{name}/{key}": values for key, values in columns.items()}
    return {name: np.array(seen)}


def flat_arrays(**kwargs):
    episodes = list(play(**kwargs))
    actions, rewards = (np.concatenate([each[n] for each in episodes]) for n in (1, 2))
    return {
        **stacked([each for seen, *_ in episodes for each in seen[:-1]], "observations"),
        **stacked([each for seen, *_ in episodes for each in seen[1:]], "next_observations"),
        "actions": actions,
        "rewards": rewards,
        "terminals": np.zeros(len(rewards), bool),
        "timeouts": np.arange(len(rewards)) % STEPS == STEPS - 1,
    }


def write_log(path, **kwargs):
    with h5py.File(path, "w") as file:
        file.update(flat_arrays(**kwargs))
    return path


def spot_pipeline(folder, task=None, skill=0.0, **sections):
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_log(Path(folder) / "log.hdf5", skill=skill, **task or {})
    (Path(folder) / "spot.py").write_text(
        Path(__file__)
        .read_text()
        .partition("def play")[0]
        .replace("from support.toy import tiny_pipeline", "")
    )
    quiet = {"eval_interval": 0, "n_step": 1, "batch_size": 16, "learning_rate": 1e-3}
    own = {
        "env": {"factory": "spot:Spot", "kwargs": task or {}},
        "gamma": 0.1,
        "images": {"size": 8, "shift": 0.125},
        "pretrain": quiet | {"steps": 120},
        "finetune": quiet | {"frames": 80},
    }
    for name, section in sections.items():
        own[name] = own[name] | section if name in own and isinstance(section, dict) else section
    return tiny_pipeline(folder, **own)
