"""A task with goals: move a point in a plane to another."""

from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import yaml

STEPS, NEAR = 12, 0.05
POINT = gym.spaces.Box(-2, 2, (2,), np.float32)


class Reach(gym.Env):
    """Only a point within NEAR of the goal earns anything, which random moves seldom manage."""

    observation_space = gym.spaces.Dict({"achieved_goal": POINT, "desired_goal": POINT})
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, batched=True, bonus=0):
        self.batched, self.bonus = batched, bonus

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (np.linalg.norm(achieved - desired, axis=-1 if self.batched else None) < NEAR)

    def observe(self):
        return {"achieved_goal": self.point.copy(), "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-0.5, 0.5, (2, 2)).astype(np.float32)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.point, self.age = self.point + 0.15 * action, self.age + 1
        reward = float(self.compute_reward(self.point, self.goal, {})) + self.bonus
        return self.observe(), reward, False, self.age == STEPS, {}


def random_steps(**kwargs):
    env, random, rows = Reach(**kwargs), np.random.default_rng(0), []
    for episode in range(200):
        seen, _ = env.reset(seed=episode)
        for action in random.uniform(-1, 1, (STEPS, 2)).astype(np.float32):
            after, reward, _, last, _ = env.step(action)
            flat = [np.concatenate(list(each.values())) for each in (seen, after)]
            rows.append((*flat, action, reward, False, last))
            seen = after
    names = ["observations", "next_observations", "actions", "rewards", "terminals", "timeouts"]
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def reach_pipeline(folder, kwargs=None, **sections):
    folder.mkdir(exist_ok=True)
    (folder / "reach.py").write_text(Path(__file__).read_text())
    with h5py.File(folder / "log.hdf5", "w") as file:
        file.update(random_steps(**kwargs or {}))
    pretrain = {"steps": 1500, "batch_size": 128, "eval_interval": 0}
    document = {"name": "reach", "gamma": 0.8, "data": {"path": "log.hdf5"}, "finetune": None}
    document |= {"env": {"factory": "reach:Reach", "kwargs": kwargs or {}}}
    document |= {"network": {"hidden": [64, 64]}} | sections
    document["pretrain"] = pretrain | sections.get("pretrain", {})
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document))
    return folder / "pipeline.yaml"
