"""A trained policy as a plain function of observations."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.errors import InputError
from rlpipe.policy.agent import Acting, Agent, load_agent
from rlpipe.policy.bodies import Factory
from rlpipe.policy.scaler import Scaler
from rlpipe.spaces import Spaces


class RawUnits(nn.Module):
    """An actor with its scaling: flat raw observations in, actions as a table holds them out."""

    def __init__(self, actor: Acting, scaler: Scaler) -> None:
        super().__init__()
        self.actor = actor
        self.scaler = scaler

    def forward(self, observation: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.scaler.raw_action(self.actor.act(self.scaler.observation(observation, mask)))


class Policy:
    """Call it with one raw observation or a batch. It gives the environment's own action."""

    def __init__(self, spaces: Spaces, actor: Acting, scaler: Scaler) -> None:
        self.spaces = spaces
        self.module = RawUnits(actor, scaler)

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """`mask` marks the allowed choices, where the observation has no `action_mask` part."""
        flat = self.spaces.observation.flatten(observation)
        arrays = [flat] if mask is None else [flat, self.spaces.allowed(flat, mask)]
        device = self.module.scaler.mean.device
        rows = [torch.tensor(a.reshape(-1, a.shape[-1]).copy(), device=device) for a in arrays]
        with torch.inference_mode():
            actions = self._act(*rows).cpu().numpy()
        action = self.spaces.action
        return action.for_env(actions.reshape(*flat.shape[:-1], action.columns))

    def _act(self, observation: Tensor, mask: Tensor | None = None) -> Tensor:
        actions: Tensor = self.module(observation, mask)
        return actions


def frozen_agent(
    path: str | Path, device: str, factory: Factory | None, kind: type[Agent] = Agent
) -> Agent:
    if not (factory is None or callable(factory)):
        raise InputError(f"`factory` should be the function itself, not {factory!r}.")
    return load_agent(path, factory, kind).requires_grad_(False).eval().to(device)


def load_policy(path: str | Path, device: str = "cpu", factory: Factory | None = None) -> Policy:
    """The deterministic policy in a checkpoint, given as its file or the folder that holds it."""
    agent = frozen_agent(path, device, factory)
    return Policy(agent.header.spaces, agent.policy, agent.scaler)
