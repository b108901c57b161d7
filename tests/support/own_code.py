"""A user's networks and hooks. Tests copy this file beside a pipeline."""

from pathlib import Path

import numpy as np
from torch import nn
from torchrl.trainers import TrainerHookBase


def install(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "own_code.py").write_text(Path(__file__).read_text())
    return folder


def network(role, inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 24), nn.Tanh(), nn.Dropout(), nn.Linear(24, outputs))


def wider(role, inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 25), nn.Tanh(), nn.Dropout(), nn.Linear(25, outputs))


def misshapen(role, inputs, outputs):
    return nn.Linear(inputs, 7)


class Tally(TrainerHookBase):
    """Logs the rewards collected so far. It does not register itself as a module."""

    def __init__(self, start=0.0):
        self.total = start

    def __call__(self, frames):
        self.total += frames["next", "reward"].sum().item()
        return {"tally": self.total}

    def register(self, trainer, name):
        trainer.register_op("post_steps_log", self)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state_dict):
        self.total = state_dict["total"]


class Unsaveable(Tally):
    def state_dict(self):
        return {"total": np.zeros(2)}


class Unfinished(TrainerHookBase):
    def register(self, trainer, name):
        raise AssertionError("it was called")


class NoHook:
    def __init__(self):
        raise AssertionError("it was called")
