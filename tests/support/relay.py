"""A small game for two unlike agents, whose best joint action is known.

Each sees a sign of its own. Both earn 10 if both follow theirs, and 2 if one does. `rover` has a
fourth choice that is never allowed, and leaves after three of the four steps.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from gymnasium import spaces
from pettingzoo import ParallelEnv

BEST = 3 * 10 + 2 / 2
ROVERS_MASK = np.int8([1, 1, 1, 0])


class Relay(ParallelEnv):
    possible_agents = ["rover", "base"]

    def observation_space(self, agent):
        if agent == "base":
            return spaces.Box(-np.inf, np.inf, (2,))
        sign = spaces.Box(-np.inf, np.inf, (3,))
        return spaces.Dict({"action_mask": spaces.MultiBinary(4), "observation": sign})

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "base" else 4)

    def observe(self):
        self.signs = dict(zip(self.possible_agents, self.random.integers(3, size=2), strict=True))
        return {
            "base": np.float32([100 + self.signs["base"], self.age]),
            "rover": {"action_mask": ROVERS_MASK, "observation": np.eye(3)[self.signs["rover"]]},
        }

    def reset(self, seed=None, options=None):
        self.random, self.age = np.random.default_rng(seed), 0
        self.agents = list(self.possible_agents)
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(choice in range(3) for choice in actions.values()), "a forbidden choice"
        right = sum(choice == self.signs[agent] for agent, choice in actions.items())
        self.age += 1
        ended = {agent: agent == "rover" and self.age == 3 for agent in actions}
        cut = dict.fromkeys(actions, self.age == 4)
        self.agents = [agent for agent in actions if not (ended[agent] or cut[agent])]
        seen = {agent: view for agent, view in self.observe().items() if agent in actions}
        infos = {agent: {"right": right} for agent in actions}
        return seen, dict.fromkeys(actions, [0, 2, 10][right]), ended, cut, infos


class TwoStep(ParallelEnv):
    """From the QMIX paper. The first agent picks a game that pays 7, or one with up to 8."""

    possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.game, self.agents = 0, list(self.possible_agents)
        return self.each(np.eye(3)[0]), self.each({})

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def step(self, actions):
        reward = [0, 7, [0, 1, 8][sum(actions.values())]][self.game]
        ended, self.game = self.game > 0, 1 + actions["first"]
        self.agents = [] if ended else self.agents
        return tuple(map(self.each, (np.eye(3)[self.game], reward, ended, False, {})))


def random_rows(episodes=60):
    """As a user would log it: no next observation, and the narrower agent padded with zeros."""
    env, random, rows = Relay(), np.random.default_rng(0), []
    for episode in range(episodes):
        seen, step = env.reset(seed=episode)[0], 0
        while env.agents:
            actions = {agent: int(random.integers(3)) for agent in env.agents}
            after, rewards, ended, cut, _ = env.step(actions)
            for agent, action in actions.items():
                view = [*seen["base"], 0] if agent == "base" else seen["rover"]["observation"]
                place = {"episode": f"run {episode}", "step": step, "agent": agent}
                outcome = {"action": action, "reward": rewards[agent]}
                flags = {"terminated": ended[agent], "truncated": cut[agent]}
                vectors = {f"obs_{n}": float(value) for n, value in enumerate(view)}
                vectors |= {f"action_mask_{n}": int(n < 3) for n in range(4)}
                rows.append(place | outcome | flags | vectors)
            seen, step = after, step + 1
    return pd.DataFrame(rows)


def relay_pipeline(folder, rows=None, **sections):
    """Sections are merged key by key."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (random_rows() if rows is None else rows).to_csv(folder / "log.csv", index=False)
    (folder / "relay_game.py").write_text(Path(__file__).read_text())
    quick = {"batch_size": 32, "learning_rate": 1e-2, "eval_interval": 0, "target_rate": 0.05}
    document = {
        "name": "relay",
        "kind": "team",
        "gamma": 0.5,
        "env": "relay_game:Relay",
        "data": {"path": "log.csv"},
        "network": {"hidden": [32]},
        "pretrain": {**quick, "steps": 5},
        "finetune": {**quick, "frames": 300, "epsilon": 0.5, "epsilon_frames": 300},
        "validation": {"episodes": 10},
    }
    for name, section in sections.items():
        merge = isinstance(section, dict) and isinstance(document.get(name), dict)
        document[name] = document[name] | section if merge else section
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document))
    return folder / "pipeline.yaml"
