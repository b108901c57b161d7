"""A control panel with any kind of action space. Each control should follow one of two dials."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = 10
SPACES = {
    "box": spaces.Box(np.float32([0, -2]), np.float32([100, 2])),
    "integer_box": spaces.Box(np.array([10, -3]), np.array([30, 3]), dtype=np.int32),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([3, 4], start=[1, 0]),
    "multi_binary": spaces.MultiBinary(10),
    "dict": spaces.Dict(
        valve=spaces.Box(0, 100, (1,)),
        pumps=spaces.Dict(stages=spaces.Discrete(3, start=1), on=spaces.MultiBinary(1)),
    ),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2, 1))]),
}


def controls(space, action):
    """Each one's value, lowest and highest, with keys in alphabetical order."""
    if isinstance(space, spaces.Dict):
        return np.hstack([controls(space[key], action[key]) for key in sorted(space.spaces)])
    if isinstance(space, spaces.Tuple):
        return np.hstack([controls(*pair) for pair in zip(space, action, strict=True)])
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    else:
        low, high = space.start, space.start + getattr(space, "nvec", getattr(space, "n", 0)) - 1
    return np.array([np.ravel(each) for each in np.broadcast_arrays(action, low, high)], float)


class Panel(gym.Env):
    """Random actions score from -5 to -4, and the best policy from -1.3 to 0.

    With `min_hold` it checks that the first control stays for so many steps. With `operator`, every
    third step is overridden by that action.
    """

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, space="dict", min_hold=0, operator=None, mask=None):
        self.first_info = {"action_mask": mask} if mask else {}
        self.action_space, self.min_hold, self.operator = SPACES[space], min_hold, operator

    def observe(self):
        self.dials = self.np_random.choice([0.0, 0.1, 0.9, 1.0], 2).astype(np.float32)
        return self.dials

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.last, self.stood = 0, None, np.inf
        return self.observe(), self.first_info

    def step(self, action):
        assert self.action_space.contains(action), action
        self.age += 1
        info = {"intervene_action": self.operator} if self.operator and self.age % 3 == 0 else {}
        values, low, high = controls(self.action_space, info.get("intervene_action", action))
        assert values[0] == self.last or self.stood >= self.min_hold, "switched too early"
        self.last, self.stood = values[0], self.stood + 1 if values[0] == self.last else 1
        reward = -abs((values - low) / (high - low) - np.resize(self.dials, len(values))).mean()
        return self.observe(), reward, False, self.age == STEPS, info


def panel_pipeline(folder, space="dict", suffix=".parquet", **sections):
    """As `tiny_pipeline`, with a log of random actions that `rlpipe record` has written."""
    from support.toy import tiny_pipeline

    from rlpipe.cli import data

    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    (folder / "toy_panel.py").write_text(Path(__file__).read_text())
    env = {"factory": "toy_panel:Panel", "kwargs": {"space": space}} | sections.pop("env", {})
    log = folder / f"recorded{suffix}"
    file = tiny_pipeline(folder, **{"env": env, "data": {"path": log.name}} | sections)
    if not log.exists():
        data.record(str(file), out=log, episodes=60)
    return file
