"""The actor, critics and value function that every stage shares. All work in scaled units."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal
from torch.nn import functional

from rlpipe.config.control import NetworkSettings
from rlpipe.policy.bodies import Factory, ImageBody, make_body

LOG_STD_RANGE = (-5.0, 2.0)
Gaussian = tuple[Tensor, Tensor]
"""Its mean and its log standard deviation."""
_BELOW_ONE = 1 - 1e-7
_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


def _in_range(log_std: Tensor) -> Tensor:
    return functional.hardtanh(log_std, *LOG_STD_RANGE)  # `clamp`, with a cheaper backward pass


class Actor(nn.Module):
    """A Gaussian squashed by tanh. Its best guess is `tanh(mean)`."""

    def __init__(
        self,
        observations: int,
        actions: int,
        network: NetworkSettings,
        factory: Factory | None = None,
    ) -> None:
        super().__init__()
        self.actions = actions
        self.body = make_body("actor", observations, 2 * actions, network, factory)
        self.log_std = nn.Parameter(torch.zeros(actions))
        """The spread that all states share. The body's share of it starts at zero."""
        with torch.no_grad():
            for tensor in self.body.layer(-1):
                tensor[..., actions:] = 0

    def forward(self, observation: Tensor) -> Gaussian:
        mean, log_std = self.body(observation).squeeze(0).chunk(2, dim=-1)
        return mean, _in_range(log_std + self.log_std)

    def act(self, observation: Tensor) -> Tensor:
        return torch.tanh(self.body(observation).squeeze(0)[:, : self.actions])

    @staticmethod
    def sample(outputs: Gaussian) -> Tensor:
        """Reparameterised actions."""
        return squash(*outputs, noise_for(outputs[0]))

    @staticmethod
    def draw(outputs: Gaussian) -> tuple[Tensor, Tensor]:
        """The same, with their log-density."""
        mean, log_std = outputs
        noise = noise_for(mean)
        raw = mean + noise * log_std.exp()
        # log π = log N(noise) − log σ − 2 (log 2 + x − log(1 + e^2x)). The last is log(1 − tanh²x),
        # but finite for any x.
        gaussian = -0.5 * noise * noise - log_std - (_HALF_LOG_TAU + 2 * math.log(2))
        log_prob = gaussian.sub(raw, alpha=2).add(functional.softplus(raw, beta=2), alpha=4)
        return torch.tanh(raw), log_prob.sum(-1)

    def draw_uniform(self, observation: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """`(count, rows, actions)`, with their log-density."""
        uniform = observation.new_empty(count, len(observation), self.actions).uniform_(-1, 1)
        return uniform, uniform.new_full(uniform.shape[:2], -math.log(2) * self.actions)

    @staticmethod
    def squared_distance(one: Gaussian, other: Gaussian) -> Tensor:
        """Between actions that are drawn with the same noise, so the spread counts too."""
        noise = noise_for(one[0])
        return functional.mse_loss(squash(*one, noise), squash(*other, noise))

    def explore(self, observation: Tensor, random: np.random.Generator) -> Tensor:
        mean, log_std = self(observation)
        noise = torch.from_numpy(random.standard_normal(mean.shape, np.float32)).to(mean.device)
        return squash(mean, log_std, noise)

    def at_random(self, observation: Tensor, random: np.random.Generator) -> Tensor:
        uniform = 2 * random.random((len(observation), self.actions), np.float32) - 1
        return torch.from_numpy(uniform).to(observation.device)

    def distribution(self, observation: Tensor) -> Distribution:
        """Of what `drawn` gives: the action before its tanh, which cancels in every ratio."""
        mean, log_std = self(observation)
        return Independent(Normal(mean, log_std.exp(), validate_args=False), 1, validate_args=False)

    def drawn(self, action: Tensor) -> Tensor:
        return torch.atanh(action.clamp(-_BELOW_ONE, _BELOW_ONE))

    def imitation_log_prob(self, observation: Tensor, action: Tensor) -> Tensor:
        """The log-density of logged actions under a plain Gaussian around the best guess.

        The squashed density would be ruled by the actions that lie on the bounds.
        """
        log_std = _in_range(self.log_std)
        error = (action - self.act(observation)) * torch.exp(-log_std)
        return -0.5 * error.square().sum(-1) - (log_std.sum() + self.actions * _HALF_LOG_TAU)


def noise_for(mean: Tensor) -> Tensor:
    return torch.randn_like(mean, memory_format=torch.contiguous_format)


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> Tensor:
    return torch.tanh(mean + noise * log_std.exp())


class Critics(nn.Module):
    """Q(s, a) of every critic, as `(critics, rows)`."""

    def __init__(
        self,
        observations: int,
        actions: int,
        network: NetworkSettings,
        factory: Factory | None = None,
    ) -> None:
        super().__init__()
        self.body = make_body("critic", observations + actions, 1, network, factory)

    def forward(
        self, observation: Tensor, action: Tensor, frozen: bool = False, only: Tensor | None = None
    ) -> Tensor:
        values: Tensor = self.body(torch.cat([observation, action], dim=-1), frozen, only)
        return values.squeeze(-1)

    def of_many(self, observation: Tensor, actions: Tensor, only: Tensor | None = None) -> Tensor:
        """For `(draws, rows, size)` actions, as `(critics, draws, rows)`."""
        body: Any = self.body
        if isinstance(body, ImageBody):
            observation, body = body.encode(observation), body.inner
        rows = torch.cat([observation.repeat(len(actions), 1), actions.flatten(0, 1)], dim=-1)
        values: Tensor = body(rows, False, only).squeeze(-1)
        return torch.unflatten(values, 1, actions.shape[:2])


class Value(nn.Module):
    """V(s), as `(rows,)`. It leaves out the last `skipped` entries of a state, which are a mask."""

    def __init__(
        self, observations: int, network: NetworkSettings, factory: Factory | None, skipped: int = 0
    ) -> None:
        super().__init__()
        self.body = make_body("value", observations, 1, network, factory)
        self._skipped = skipped

    def forward(self, state: Tensor) -> Tensor:
        values: Tensor = self.body(state[:, : -self._skipped] if self._skipped else state)
        return values.view(-1)
