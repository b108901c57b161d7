"""Networks that predict a log's next step, and the action that its controller took."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlpipe.policy.layers import StackedMLP

MEMBERS = 4
ROOM = 0.1
"""The share of its logged range by which a reading may leave it and still count as known."""
_BATCH, _LEARNING_RATE = 256, 5e-3
_LOG_STD = (-5.0, 1.0)


class Steps(NamedTuple):
    """States are standardised, and actions are in [-1, 1] or one-hot."""

    state: Tensor
    action: Tensor
    outcome: Tensor
    """The state's change, and then the reward."""
    terminated: Tensor


class World(nn.Module):
    def __init__(self, log: Steps, hidden: tuple[int, ...], discrete: bool) -> None:
        super().__init__()
        states, actions = log.state.shape[1], log.action.shape[1]
        self._discrete, self._centre = discrete, log.outcome.mean(0)
        self._unit = log.outcome.std(0, correction=0)
        self.ends = bool(log.terminated.any())
        seen = torch.cat([log.state, log.state + log.outcome[:, :-1]])
        low, high = seen.aminmax(dim=0)
        room = ROOM * (high - low) + 1e-6
        self.known = low - room, high + room
        self.dynamics = StackedMLP(MEMBERS, states + actions, hidden, states + 2, False)
        self.clone = StackedMLP(1, states, hidden, 2 * actions, False)

    def fit(self, log: Steps, steps: int, on_step: Callable[[int], None]) -> "World":
        log = log._replace(outcome=(log.outcome - self._centre) / self._unit.clamp_min(1e-30))
        optimizer = torch.optim.Adam(self.parameters(), _LEARNING_RATE, fused=True)
        for step in range(steps):
            rate = _LEARNING_RATE * (1 + math.cos(math.pi * step / steps)) / 2
            optimizer.param_groups[0]["lr"] = rate
            rows = torch.randint(len(log.state), (_BATCH,))
            optimizer.zero_grad()
            torch.autograd.backward(self._loss(Steps._make(each[rows] for each in log)))
            optimizer.step()
            on_step(step + 1)
        return self.requires_grad_(False)

    def _loss(self, batch: Steps) -> Tensor:
        predicted = self.dynamics(torch.cat([batch.state, batch.action], 1))
        ends = predicted[..., -1]
        loss = _error(predicted[..., :-1], batch.outcome)
        loss += functional.binary_cross_entropy_with_logits(ends, batch.terminated.expand_as(ends))
        mean, log_std = self._cloned(batch.state)
        if self._discrete:
            return loss + functional.cross_entropy(mean, batch.action)
        # The spread is fitted to the mean's errors, and so cannot excuse them.
        spread = log_std + ((mean.detach() - batch.action) / log_std.exp()).square() / 2
        return loss + _error(mean, batch.action) + 0.01 * spread.mean()

    def _cloned(self, state: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.clone(state)[0].chunk(2, -1)
        return mean, log_std.clamp(*_LOG_STD)

    def step(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `(members, plays, ...)`: the next state, the reward, and the chance of an end."""
        predicted = self.dynamics(torch.cat([state, action], -1))
        outcome = self._centre + self._unit * predicted[..., :-1]
        return state + outcome[..., :-1], outcome[..., -1], predicted[..., -1].sigmoid() * self.ends

    def act(self, state: Tensor) -> Tensor:
        """As the logging controller might have, with as much noise."""
        mean, log_std = self._cloned(state)
        if self._discrete:
            return functional.gumbel_softmax(mean, hard=True)
        return (mean + log_std.exp() * torch.randn_like(mean)).clamp(-1, 1)


def _error(predicted: Tensor, target: Tensor) -> Tensor:
    """Nearly the absolute error, so that rare jolts do not outweigh the many quiet steps."""
    return functional.smooth_l1_loss(predicted, target.expand_as(predicted), beta=0.1)
