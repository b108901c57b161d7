"""A small PI loop whose truth is known, and pipelines that learn from its log in seconds."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd

from rlpipe.data.dataset import Dataset, write_dataset
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces

DELAY, GAIN, RATE = 3, 0.8, 0.15
REWARD = "-abs(next(level) - level_sp) - 0.05 * abs(valve - prev(valve))"
SMALL = {
    "history": 8,
    "gate": {"margins": {"gain": 1, "delay": 1}},  # Its few updates cannot reach them.
    "simulator": {"lags": 8, "members": 2, "judges": 3, "steps": 20},
    "finetune": {"steps": 20, "horizon": 30, "batch_size": 32, "learning_rate": 0.03},
}


def pi_controller(proportional=0.3, integral=0.03):
    errors = []

    def act(tags):
        errors[:] = [*errors[-1:], tags["level_sp"] - tags["level"]]
        return tags["valve"] + proportional * (errors[-1] - errors[0]) + integral * errors[-1]

    return act


def operate(controller, rows, seed=0, quiet=False, slew=100, manual=0, hidden=0, band=0):
    """The level follows the valve `DELAY` steps late. An operator moves it on a share of rows.

    With `hidden`, that is to meet an upset which is not logged, and which lasts for 20 steps.
    In a `quiet` log the valve is held by hand for that long. It sticks within `band`.
    """
    random, table, upsets = np.random.default_rng(seed), [], []
    level, setpoint, load, command, pipe = 40.0, 40.0, 0.0, 50.0, [50.0] * (DELAY + 1)
    for row in range(rows):
        setpoint = random.uniform(30, 50) if row % 60 == 30 and not quiet else setpoint
        load = 0.95 * load + 0.3 * random.normal()
        tags = {"level": level + 0.05 * random.normal(), "level_sp": setpoint, "load": load}
        wanted = controller(tags | {"valve": command})
        command = command if quiet and any(upsets) else wanted
        by_hand = (random.random() < manual) * random.normal(0, 5)
        command, upsets = float(np.clip(command + by_hand, 0, 100)), [*upsets[-19:], -by_hand]
        table.append(tags | {"valve": command})
        pull = command - pipe[-1]
        pull = (pull - np.sign(pull) * band / 4) * (abs(pull) > band)
        pipe = [*pipe[1:], pipe[-1] + np.clip(pull, -slew, slew)]
        level += RATE * (GAIN * pipe[0] + load + hidden * sum(upsets) - level)
    return pd.DataFrame(table)


class Level(gym.Env):
    """The same plant, for 120 steps from rest."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Box(0, 100, (1,))

    def observe(self):
        return np.array([self.level + 0.05 * self.np_random.normal(), self.setpoint, self.load])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.setpoint = self.np_random.uniform(30, 50)
        self.load, self.age, self.pipe = 0.0, 0, [self.level / GAIN] * (DELAY + 1)
        return self.observe(), {"actuator_position": self.pipe[-1:]}

    def step(self, action):
        self.pipe, self.age = [*self.pipe[1:], float(action[0])], self.age + 1
        self.level += RATE * (GAIN * self.pipe[0] + self.load - self.level)
        cost = abs(self.level - self.setpoint) + 0.05 * abs(self.pipe[-1] - self.pipe[-2])
        self.setpoint = self.np_random.uniform(30, 50) if self.age % 60 == 10 else self.setpoint
        self.load = 0.95 * self.load + 0.3 * self.np_random.normal()
        return self.observe(), -cost, False, self.age == 120, {}


def costs(table):
    return (table.level.shift(-1) - table.level_sp).abs() + 0.05 * table.valve.diff().abs()


def true_cost(controller, **plant):
    return costs(operate(controller, 900, seed=99, **plant)).mean()


def loop_dataset(folder, table, cuts=()):
    """`cuts` are rows that end an episode."""
    names = ("level", "level_sp", "load")
    action = Action.box((0,), (100,), names=("valve",))
    seen, last = table[list(names)].to_numpy(), np.isin(np.arange(len(table)), cuts)
    rows = np.c_[seen, np.roll(seen, -1, 0), table.valve, -costs(table), 0 * last, last][1:-1]
    rows[-1, -1] = 1
    write_dataset(folder, Spaces(observation=ObservationSpec.vector(3, names), action=action), rows)
    return Dataset(folder)


def loop_pipeline(folder, table, data=(), **sections):
    folder.mkdir(parents=True, exist_ok=True)
    times = pd.date_range("2025-01-01", periods=table.index[-1] + 1, freq="min")
    table.assign(time=times[table.index]).to_csv(folder / "log.csv", index=False)
    given = ["level_sp", "load"]
    columns = {"observation": ["level", *given], "action": "valve", "exogenous": given}
    log = {"path": "log.csv", "columns": columns, "reward": REWARD, "action_bounds": [0, 100]}
    settings = {"name": "loop", "data": log | dict(data)} | SMALL | sections
    (folder / "pipeline.yaml").write_text(json.dumps(settings))
    return folder / "pipeline.yaml"
