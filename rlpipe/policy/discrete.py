"""The networks for discrete actions. A state ends with its mask, and an action is one-hot."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from rlpipe.config.network import NetworkSettings
from rlpipe.policy.bodies import Factory, make_body
from rlpipe.policy.networks import Value

FORBIDDEN = -1e30
"""A forbidden choice's score. It is finite, so that a probability of 0 times it is 0."""


def allowed_only(scores: Tensor, state: Tensor) -> Tensor:
    return scores.masked_fill(state[:, -scores.shape[-1] :] == 0, FORBIDDEN)


def best_of(scores: Tensor) -> Tensor:
    """As `one_hot`, whose check of the values would rule out a tape."""
    choices = torch.arange(scores.shape[-1], device=scores.device)
    return (scores.argmax(-1, keepdim=True) == choices).float()


def _draw(logits: Tensor, random: np.random.Generator) -> Tensor:
    return best_of(logits + torch.from_numpy(random.gumbel(size=logits.shape)).to(logits))


class DiscreteActor(nn.Module):
    """A categorical distribution over the allowed choices."""

    def __init__(
        self, observations: int, choices: int, network: NetworkSettings, factory: Factory | None
    ) -> None:
        super().__init__()
        self.choices = choices
        self.body = make_body("actor", observations, choices, network, factory)

    def scores(self, state: Tensor) -> Tensor:
        return allowed_only(self.body(state[:, : -self.choices]).squeeze(0), state)

    def forward(self, state: Tensor) -> Tensor:
        """log π(·|s)"""
        return self.scores(state).log_softmax(-1)

    def act(self, state: Tensor) -> Tensor:
        return best_of(self.scores(state))

    def explore(self, state: Tensor, random: np.random.Generator) -> Tensor:
        return _draw(self.scores(state), random)

    def at_random(self, state: Tensor, random: np.random.Generator) -> Tensor:
        return _draw(allowed_only(state.new_zeros(len(state), self.choices), state), random)

    def distribution(self, state: Tensor) -> Distribution:
        """Of what `drawn` gives: the choice's number."""
        return Categorical(logits=self.scores(state), validate_args=False)

    def drawn(self, action: Tensor) -> Tensor:
        return action.argmax(-1)

    def imitation_log_prob(self, state: Tensor, action: Tensor) -> Tensor:
        log_probs: Tensor = self(state)
        return (log_probs * action).sum(-1)


class DiscreteCritics(nn.Module):
    """Every critic's value for every choice, from one pass."""

    def __init__(
        self, observations: int, choices: int, network: NetworkSettings, factory: Factory | None
    ) -> None:
        super().__init__()
        self.choices = choices
        self.body = make_body("critic", observations, choices, network, factory)

    def every(self, state: Tensor, only: Tensor | None = None) -> Tensor:
        """Q(s,·) as `(critics, rows, choices)`, the forbidden ones included."""
        values: Tensor = self.body(state[:, : -self.choices], False, only)
        return values

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return (self.every(state) * action).sum(-1)

    def scores(self, state: Tensor) -> Tensor:
        return allowed_only(self.every(state).mean(0), state)

    def act(self, state: Tensor) -> Tensor:
        """The greedy policy."""
        return best_of(self.scores(state))


class DiscreteValue(Value):
    def __init__(
        self, observations: int, choices: int, network: NetworkSettings, factory: Factory | None
    ) -> None:
        super().__init__(observations, network, factory)
        self.choices = choices

    def forward(self, observation: Tensor) -> Tensor:
        return super().forward(observation[:, : -self.choices])
