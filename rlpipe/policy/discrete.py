"""The networks for actions with choices. A state ends with a mask over all their values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.config.control import NetworkSettings
from rlpipe.policy.bodies import Factory, make_body
from rlpipe.policy.networks import Actor, Critics
from rlpipe.spaces.action import Action

FORBIDDEN = -1e30
"""A forbidden value's score. It is finite, so that a probability of 0 times it is 0."""
Outputs = tuple[Tensor, ...]
"""The log-probability of each value, after the Gaussian of any amounts."""


def allowed_only(scores: Tensor, state: Tensor) -> Tensor:
    return scores.masked_fill(state[:, -scores.shape[-1] :] == 0, FORBIDDEN)


def best_of(scores: Tensor) -> Tensor:
    """As `one_hot`, whose check of the values would rule out a tape."""
    choices = torch.arange(scores.shape[-1], device=scores.device)
    return (scores.argmax(-1, keepdim=True) == choices).float()


def _log_softmax(scores: Tensor) -> Tensor:
    return scores.log_softmax(-1)


class ChoiceActor(nn.Module):
    """A categorical distribution for each choice, beside the actor of any amounts.

    They are independent, so it has as many outputs as the choices have values in all.
    """

    def __init__(
        self,
        observations: int,
        counts: Sequence[int],
        network: NetworkSettings,
        factory: Factory | None,
        amounts: Actor | None = None,
    ) -> None:
        super().__init__()
        self.counts, self.choices, self.amounts = list(counts), sum(counts), amounts
        self.body = make_body("actor", observations, self.choices, network, factory)

    def _each(self, function: Callable[[Tensor], Tensor], scores: Tensor) -> Tensor:
        """Over the values of each choice in turn, or all at once where they are as many."""
        if len(set(self.counts)) > 1:
            return torch.cat([function(own) for own in torch.split(scores, self.counts, -1)], -1)
        return function(scores.reshape(-1, self.counts[0])).reshape(scores.shape)

    def _beside(self, chosen: Tensor, method: str, state: Tensor, *more: Any) -> Tensor:
        """The whole action, with what that method of the amounts' actor gives."""
        if self.amounts is None:
            return chosen
        amounts = getattr(self.amounts, method)(state[:, : -self.choices], *more)
        return torch.cat([amounts, chosen], -1)

    def _drawn_from(self, logits: Tensor, random: np.random.Generator | None = None) -> Tensor:
        if random is None:
            noise = -torch.rand_like(logits).clamp_min(1e-20).log().neg().log()
        else:
            noise = torch.from_numpy(random.gumbel(size=logits.shape)).to(logits)
        return self._each(best_of, logits + noise)

    def _uniform(self, state: Tensor) -> Tensor:
        """The log-probabilities of choosing at random among the allowed values."""
        return self._each(_log_softmax, allowed_only(0 * state[:, -self.choices :], state))

    def scores(self, state: Tensor) -> Tensor:
        return allowed_only(self.body(state[:, : -self.choices]).squeeze(0), state)

    def log_probs(self, state: Tensor) -> Tensor:
        return self._each(_log_softmax, self.scores(state))

    def forward(self, state: Tensor) -> Outputs:
        gaussian = self.amounts(state[:, : -self.choices]) if self.amounts else ()
        return *gaussian, self.log_probs(state)

    def act(self, state: Tensor) -> Tensor:
        return self._beside(self._each(best_of, self.scores(state)), "act", state)

    def clone(self, state: Tensor) -> Tensor:
        """Only amounts have a linear clone."""
        return self._beside(self._each(best_of, self.scores(state)), "clone", state)

    def relaxed(self, state: Tensor) -> Tensor:
        """The best amounts, and drawn choices that carry the gradient of their probabilities."""
        chosen = self._each(
            lambda scores: nn.functional.gumbel_softmax(scores, hard=True), self.scores(state)
        )
        return self._beside(chosen, "act", state)

    def tried(self, state: Tensor) -> Tensor:
        """The best amounts, and drawn choices that carry no gradient."""
        with torch.no_grad():
            chosen = self._drawn_from(self.scores(state))
        return self._beside(chosen, "act", state)

    def explore(self, state: Tensor, random: np.random.Generator) -> Tensor:
        return self._beside(self._drawn_from(self.scores(state), random), "explore", state, random)

    def at_random(self, state: Tensor, random: np.random.Generator) -> Tensor:
        chosen = self._drawn_from(self._uniform(state), random)
        return self._beside(chosen, "at_random", state, random)

    def sample(self, outputs: Outputs) -> Tensor:
        return self.draw(outputs)[0]

    def draw(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Actions and their log-density. Only the amounts are reparameterised."""
        amounts = self.amounts and self.amounts.draw((outputs[0], outputs[1]))
        return self._with_choices(amounts, outputs[-1].detach())

    def draw_uniform(self, state: Tensor, count: int) -> tuple[Tensor, Tensor]:
        amounts = self.amounts and self.amounts.draw_uniform(state, count)
        return self._with_choices(amounts, self._uniform(state).expand(count, -1, -1))

    def _with_choices(self, amounts: Any, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        chosen = self._drawn_from(log_probs)
        log_prob = (log_probs * chosen).sum(-1)
        if amounts is None:
            return chosen, log_prob
        return torch.cat([amounts[0], chosen], -1), amounts[1] + log_prob

    def most_entropy(self, state: Tensor) -> Tensor:
        """That of choosing uniformly among the allowed values, as a mean over the rows."""
        log_probs = self._uniform(state)
        return -(log_probs.exp() * log_probs).sum(-1).mean()

    def squared_distance(self, one: Outputs, other: Outputs) -> Tensor:
        """As a mean over the parts. Two sure choices that differ are 1 apart."""
        apart = (one[-1].exp() - other[-1].exp()).square().sum(-1).mean() / 2
        amounts = self.amounts.actions if self.amounts else 0
        if amounts:
            apart = apart + amounts * Actor.squared_distance((one[0], one[1]), (other[0], other[1]))
        return apart / (len(self.counts) + amounts)

    def distribution(self, state: Tensor) -> "Factored":
        """Of what `drawn` gives."""
        amounts = self.amounts and self.amounts.distribution(state[:, : -self.choices])
        return Factored(self.log_probs(state), amounts)

    def drawn(self, action: Tensor) -> Tensor:
        amounts, chosen = action.tensor_split([-self.choices], 1)
        return torch.cat([self.amounts.drawn(amounts), chosen], 1) if self.amounts else chosen

    def imitation_log_prob(self, state: Tensor, action: Tensor) -> Tensor:
        """A logged value that the limits forbid teaches nothing."""
        features, allowed = state.tensor_split([-self.choices], 1)
        amounts, chosen = action.tensor_split([-self.choices], 1)
        log_prob = (self.log_probs(state) * (chosen * allowed)).sum(-1)
        if self.amounts is None:
            return log_prob
        return log_prob + self.amounts.imitation_log_prob(features, amounts)


class Factored:
    """What the on-policy learners need of a distribution, for independent parts."""

    def __init__(self, log_probs: Tensor, amounts: Any) -> None:
        self._log_probs, self._amounts = log_probs, amounts

    def log_prob(self, drawn: Tensor) -> Tensor:
        amounts, chosen = drawn.tensor_split([-self._log_probs.shape[1]], 1)
        log_prob = (self._log_probs * chosen).sum(-1)
        return log_prob + self._amounts.log_prob(amounts) if self._amounts else log_prob

    def entropy(self) -> Tensor:
        entropy = -(self._log_probs.exp() * self._log_probs).sum(-1)
        return entropy + self._amounts.entropy() if self._amounts else entropy


class MixedCritics(Critics):
    """They take the whole action, so they can learn how its parts bear on each other."""

    centre: Tensor
    unit: Tensor
    part: Tensor
    """For each value, the number of its choice."""

    def __init__(
        self, observations: int, action: Action, network: NetworkSettings, factory: Factory | None
    ) -> None:
        super().__init__(observations, action.size, network, factory)
        counts, ones = torch.tensor(action.choices), torch.ones(len(action.amounts))
        share = 1 / counts.repeat_interleave(counts)
        # Flags that are not centred act mostly as a bias, and their effect is learned slowly.
        self.register_buffer("centre", torch.cat([0 * ones, share]), persistent=False)
        self.register_buffer("unit", torch.cat([ones, 0 * share + 0.5]), persistent=False)
        self.register_buffer("part", torch.repeat_interleave(counts), persistent=False)

    def _inputs(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        return state[:, : -len(self.part)], (action - self.centre) / self.unit

    def forward(
        self, observation: Tensor, action: Tensor, frozen: bool = False, only: Tensor | None = None
    ) -> Tensor:
        return super().forward(*self._inputs(observation, action), frozen, only)

    def of_many(self, observation: Tensor, actions: Tensor, only: Tensor | None = None) -> Tensor:
        return super().of_many(*self._inputs(observation, actions), only)

    def of_each(self, state: Tensor, action: Tensor) -> Tensor:
        """`(critics, rows, values)`, with that value in its choice and the rest of `action`."""
        total, others = len(self.part), self.part[:, None] != self.part
        amounts, chosen = action.expand(total, -1, -1).tensor_split([-total], -1)
        chosen = chosen * others[:, None] + torch.eye(total, device=action.device)[:, None]
        return self.of_many(state, torch.cat([amounts, chosen], -1)).transpose(1, 2)


class DiscreteCritics(nn.Module):
    """For one choice alone: each critic's Q for all its values, from one pass."""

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
