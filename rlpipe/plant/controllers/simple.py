"""Controllers for a learned model, whose actions are as a frame holds them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlpipe.control import Decision, Readings, Status
from rlpipe.plant.model.ensemble import without_present
from rlpipe.policy.agent import Agent

_OUTLYING = 5.0


def memory_of(agent: Agent) -> int:
    return agent.header.history.steps if agent.header.history else 1


def seen_by(agent: Agent, window: Tensor) -> Tensor:
    """A policy with no history takes the readings alone."""
    return window if agent.header.history else window[:, -1, : agent.scaler.readings]


def _without_outliers(slopes: Tensor) -> Tensor:
    """Through a rollout that oscillates they grow without bound, and would drown all the others."""
    most = _OUTLYING * slopes.abs().kthvalue(-(-3 * len(slopes) // 4), 0).values
    return slopes.clamp(-most, most).where(most > 0, slopes)


class AgentController:
    """An agent's networks with no fallbacks, so that gradients pass through every step."""

    def __init__(self, agent: Agent, act: Callable[[Tensor], Tensor]) -> None:
        """`act` maps features to scaled actions."""
        self.agent, self._act, self.memory = agent, act, memory_of(agent)

    def start(self, history: Tensor) -> Tensor:
        return without_present(history, self.agent.scaler.readings)

    def step(self, state: Tensor, readings: Readings) -> Decision:
        agent, scaler = self.agent, self.agent.scaler
        past, position = state.tensor_split([-agent.header.spaces.action.size], 1)
        window = torch.cat([past, readings.observation, position], 1)
        seen = seen_by(agent, window.view(len(state), self.memory, -1)).to(scaler.mean.device)
        scaled = self._act(scaler.observation(seen))
        action = scaler.applied(scaled, seen).cpu()
        if action.requires_grad:
            action.register_hook(_without_outliers)  # type: ignore[no-untyped-call]
        state = torch.cat([window, action], 1)[:, -state.shape[1] :]
        return Decision(action, state, torch.full((len(state),), Status.OK))


@dataclass(frozen=True)
class Schedule:
    """Actions `(rollouts, steps, actions)`, whatever the readings. Its state counts the steps."""

    actions: Tensor
    memory: int = 0

    def start(self, history: Tensor) -> Tensor:
        return torch.zeros(len(history), dtype=torch.int64)

    def step(self, state: Tensor, readings: Readings) -> Decision:
        action = self.actions[torch.arange(len(state)) % len(self.actions), state]
        return Decision(action, state + 1, torch.full_like(state, Status.OK))
