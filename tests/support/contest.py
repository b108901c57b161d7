"""A task whose policies are written by hand, so that their order is known without training.

The reward is `sign * action * observation` plus luck, and a policy is `tanh(gain * observation)`:
a higher gain is better.
"""

from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import torch
import yaml

from rlpipe.config.control import NetworkSettings
from rlpipe.config.load import load_pipeline
from rlpipe.data.dataset import Layout, write_dataset
from rlpipe.policy.agent import Agent, save_agent
from rlpipe.policy.header import Header, Scaling
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces
from rlpipe.stages.base import PolicyRef, Run
from rlpipe.stages.promote import promote
from rlpipe.stages.validate import validate
from rlpipe.store.artifact import Recipe
from rlpipe.store.documents import checksum
from rlpipe.store.store import open_store

STEPS = 3
SPACES = Spaces(
    observation=ObservationSpec.vector(1),
    action=Action.box((-1,), (1,)),
)


class Follow(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, sign=1.0):
        self.sign = sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action):
        reward = self.sign * float(action[0] * self.state[0]) + self.np_random.normal(0, 0.1)
        self.steps += 1
        done = self.steps == STEPS
        info = {"cost": abs(float(action[0])), "finished": done}
        return self._draw(), reward, done, False, info

    def _draw(self):
        self.state = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.state


def write_policy(file, gain, spaces=SPACES):
    """Its first output is `gain` times the first observation, and any other is zero."""
    header = Header(
        algorithm="iql",
        spaces=spaces,
        network=NetworkSettings(hidden=(2,)),
        scaling=Scaling.fit([0] * spaces.observation.size, [1] * spaces.observation.size, 0, 1),
        gamma=0.9,
    )
    agent = Agent(header).requires_grad_(False)
    for parameter in agent.parameters():
        parameter.zero_()
    agent.actor.body.layer(0)[0][0, 0] = torch.tensor([1.0, -1.0])
    agent.actor.body.layer(1)[0][0, :, 0] = torch.tensor([gain, -gain])
    save_agent(file, header, agent.state_dict())
    return file


def random_log(episodes=200, reach=1.0):
    """Rows of a controller whose actions are uniform within `reach`."""
    random, layout = np.random.default_rng(0), Layout.of(SPACES)
    states = random.uniform(-1, 1, (episodes, STEPS + 1))
    table = np.zeros((episodes * STEPS, layout.width), np.float32)
    table[:, 0], table[:, 1] = states[:, :-1].ravel(), states[:, 1:].ravel()
    table[:, 2] = random.uniform(-reach, reach, len(table))
    table[:, layout.reward] = table[:, 0] * table[:, 2]
    table[STEPS - 1 :: STEPS, [layout.terminated, layout.last]] = 1
    return table


@dataclass
class Contest:
    """A pipeline file for the task. `overrides` are as for `--set`."""

    folder: Path
    store: str = "runs"

    def __post_init__(self):
        self.folder.mkdir(exist_ok=True)
        self.file = self.folder / "pipeline.yaml"
        document = {
            "name": "follow",
            "store": self.store,
            "gamma": 0.9,
            "env": {"factory": "support.contest:Follow"},
            "data": {"path": "log.csv"},
            "validation": {"episodes": 12},
        }
        self.file.write_text(yaml.safe_dump(document))

    def run(self, *overrides):
        settings = load_pipeline(self.file, overrides)
        return Run(settings, open_store(settings.resolve(settings.store)))

    @property
    def registry(self):
        return self.run().registry

    def dataset(self, spaces=SPACES, table=None):
        table = random_log() if table is None else table
        recipe = Recipe("ingest", {"rows": len(table), "sum": float(table.sum())})
        return self._built(recipe, lambda out: write_dataset(out, spaces, table))

    def policy(self, gain, spaces=SPACES):
        recipe = Recipe("pretrain", {"gain": gain, "spaces": str(spaces)})
        name = "policy.safetensors"
        artifact = self._built(recipe, lambda out: write_policy(out / name, gain, spaces))
        return PolicyRef(artifact.path / name, checksum(artifact.path / name), artifact.reference)

    def candidates(self, gains):
        gains = gains if isinstance(gains, tuple) else (gains,)
        return dict(zip(("pretrained", "finetuned"), map(self.policy, gains), strict=False))

    def validate(self, gains, *overrides, **options):
        return validate(self.run(*overrides), self.dataset(), self.candidates(gains), **options)

    def judge(self, gains, *overrides, approve=False):
        """Validate and promote one gain, or a pretrained and a fine-tuned one."""
        return promote(self.run(*overrides), self.validate(gains, *overrides), approve)

    def _built(self, recipe, write):
        def make(workspace):
            write(workspace.out)
            return {}

        return self.run().store.build(recipe, make)[0]
