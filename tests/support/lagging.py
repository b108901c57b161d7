"""A small plant that needs a history: a level that follows its valve three steps late."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd

STEPS, DELAY = 40, 3


class Lagging(gym.Env):
    """It fails on any move beyond `max_move`, or any action beyond `most`."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(0, 100, (1,))

    def __init__(self, max_move=100, most=100):
        self.max_move, self.most = max_move, most

    def observe(self):
        return np.array([self.level, self.setpoint])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.setpoint = self.np_random.uniform(35, 65, 2)
        self.pipe, self.age = [self.level] * DELAY, 0
        return self.observe(), {"actuator_position": [self.level]}

    def step(self, action):
        assert abs(action[0] - self.pipe[-1]) <= self.max_move + 1e-4, "the move is too large"
        assert action[0] <= self.most, "the valve is too far open"
        self.pipe, self.age = [*self.pipe, float(action[0])], self.age + 1
        self.level += 0.3 * (self.pipe.pop(0) - self.level)
        return self.observe(), -abs(self.level - self.setpoint), False, self.age == STEPS, {}


def lagging_pipeline(folder, **sections):
    """As `tiny_pipeline`, with the log of a slow integral controller."""
    from support.toy import tiny_pipeline

    env, random, rows = Lagging(), np.random.default_rng(0), []
    for episode in range(30):
        (level, setpoint), _ = env.reset(seed=episode)
        for _ in range(STEPS):
            valve = env.pipe[-1] + 0.04 * (setpoint - level) + random.normal(0, 0.2)
            rows.append([episode, level, setpoint, valve])
            level = env.step([valve])[0][0]
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(rows, columns=["episode", "level", "wanted", "valve"])
    table.to_csv(folder / "log.csv", index=False)
    (folder / "toy_lagging.py").write_text(Path(__file__).read_text())
    data = {
        "path": "log.csv",
        "columns": {"observation": ["level", "wanted"], "action": ["valve"]},
        "reward": "-abs(next(level) - wanted)",
    }
    data |= sections.pop("data", {})
    if (env := sections.pop("env", {})) is not None:
        env = {"factory": "toy_lagging:Lagging"} | env
    return tiny_pipeline(folder, **{"env": env, "data": data, "history": 5} | sections)
