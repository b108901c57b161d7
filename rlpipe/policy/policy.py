"""A trained policy as a plain function of observations."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.policy.agent import load_agent
from rlpipe.policy.networks import Actor
from rlpipe.policy.scaler import Scaler
from rlpipe.spaces import Spaces


class RawUnits(nn.Module):
    """An actor with its scaling: flat raw observations in, the environment's actions out."""

    def __init__(self, actor: Actor, scaler: Scaler) -> None:
        super().__init__()
        self.actor = actor
        self.scaler = scaler

    def forward(self, observation: Tensor) -> Tensor:
        return self.scaler.raw_action(self.actor.act(self.scaler.observation(observation)))


class Policy:
    """Call it with one raw observation or a batch. It gives the environment's own action."""

    def __init__(self, spaces: Spaces, actor: Actor, scaler: Scaler) -> None:
        self.spaces = spaces
        self.module = RawUnits(actor, scaler)

    def __call__(self, observation: Any) -> Any:
        flat = self.spaces.observation.flatten(observation)
        rows = torch.tensor(
            flat.reshape(-1, flat.shape[-1]).copy(), device=self.module.scaler.mean.device
        )
        with torch.inference_mode():
            actions = self.module(rows).cpu().numpy()
        action = self.spaces.action
        return action.for_env(actions.reshape(*flat.shape[:-1], action.columns))


def load_policy(path: str | Path, device: str = "cpu") -> Policy:
    """The deterministic policy in a checkpoint, given as its file or the folder that holds it."""
    agent = load_agent(path).requires_grad_(False).eval().to(device)
    return Policy(agent.header.spaces, agent.actor, agent.scaler)
