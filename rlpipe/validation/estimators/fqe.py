"""Fitted Q evaluation: the discounted value of a frozen policy, learned from a log.

Each critic is fitted to `r + γ·m·Q'(s', π(s'))`, where m is 0 at a true end. Half of the critics
start far above the log's value and half far below, so that they agree only once the data, and
not the start, decides the estimate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe.config.control import NetworkSettings
from rlpipe.config.validation import FqeSettings
from rlpipe.data.dataset import Dataset
from rlpipe.policy.agent import frozen_copy
from rlpipe.policy.networks import Critics
from rlpipe.training.compute.plan import ResolvedRuntime, use_kernels
from rlpipe.training.optimizers import fast_adam

CRITICS = 4
_LEARNING_RATE = 2e-3
_HORIZONS = 15
"""The targets move just fast enough to carry values over this many times 1 / (1 - γ) steps."""
_FASTEST_TARGET_RATE = 0.2
_OUTPUT_SPAN = 2.0
_READINGS = 80
_NEIGHBOURS, _BLOCK = 10, 500


class Transitions(NamedTuple):
    """With raw rewards. `next_action` is that of the policy that is scored."""

    state: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_state: Tensor
    next_action: Tensor


@dataclass(frozen=True)
class Values:
    """The size of a log's discounted values, in raw reward units."""

    gamma: float
    level: float
    span: float
    """By about how much those of different states and policies differ."""
    lowest: float
    highest: float

    @classmethod
    def of(cls, log: Dataset, gamma: float) -> "Values":
        rewards, ending = log.statistics, float(log.terminated(log.episodes).sum()) / len(log.table)
        horizon = 1 / (1 - gamma * (1 - ending))
        level = rewards.reward_mean * horizon
        by_endings = abs(level) * math.sqrt(horizon * ending * (1 - ending))
        span = horizon * rewards.reward_std + by_endings
        extremes = [rewards.reward_min, rewards.reward_max]
        sums = [reward / (1 - gamma) for reward in extremes] + (extremes if ending else [])
        return cls(gamma, level, span or max(abs(level), 1.0), min(sums), max(sums))


@dataclass(frozen=True)
class Fit:
    values: Tensor
    """`(critics, states)`, in raw reward units."""
    gap: float
    """The share of the distance between the high and the low starts that remains, beyond noise."""
    drift: float
    """How far the estimate moved in the last quarter, as a share of the same distance."""
    spread: float
    """The critics' standard deviation, as a share of it too."""


def fit(
    log: Transitions,
    states: Tensor,
    actions: Tensor,
    scale: Values,
    network: NetworkSettings,
    settings: FqeSettings,
    plan: ResolvedRuntime,
    on_step: Callable[[int], None],
) -> Fit:
    """The value of taking `actions` in `states`, and following the policy from there."""
    # The critics learn (Q - level) / unit, which is of the order of 1.
    unit = scale.span / _OUTPUT_SPAN
    limits = ((scale.lowest - scale.level) / unit, (scale.highest - scale.level) / unit)
    log = log._replace(reward=(log.reward + (log.discount - 1) * scale.level) / unit)
    steps = settings.steps
    critics = Critics(states.shape[1], actions.shape[1], network)
    with torch.no_grad():
        starts = critics.body.layer(-1)[1]
        starts[0::2], starts[1::2] = _OUTPUT_SPAN / 2, -_OUTPUT_SPAN / 2
    use_kernels(critics, plan)
    targets = frozen_copy(critics)
    optimizer = fast_adam(list(critics.parameters()), _LEARNING_RATE, plan)
    # It stops short of zero, at which any fit would look settled.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, round(steps / 0.85))
    pairs = list(zip(targets.parameters(), critics.parameters(), strict=True))
    target_rate = min(_FASTEST_TARGET_RATE, _HORIZONS / (1 - scale.gamma) / steps)

    readings = []
    for step in range(steps):
        rows = torch.randint(len(log.reward), (settings.batch_size,))
        batch = Transitions._make(each.index_select(0, rows) for each in log)
        ahead = targets(batch.next_state, batch.next_action).clamp(*limits)
        errors = critics(batch.state, batch.action) - (batch.reward + batch.discount * ahead)
        torch.autograd.backward(errors.square().mean(1).sum())
        optimizer.step()
        critics.zero_grad()
        scheduler.step()
        with torch.no_grad():
            for target, weight in pairs:
                target.lerp_(weight, target_rate)
            if (steps - 1 - step) % max(1, steps // _READINGS) == 0:
                readings.append(critics(states, actions).clamp(*limits))
                on_step(step + 1)

    quarter = math.ceil(len(readings) / 4)
    last = torch.stack(readings[-quarter:]).mean(0).double()
    before = torch.stack(readings[-2 * quarter :][:quarter]).mean(0)
    means = last.mean(1) / _OUTPUT_SPAN
    high, low = means[0::2], means[1::2]
    noise = ((high.var() + low.var()) / 2).sqrt()
    return Fit(
        values=scale.level + unit * last,
        gap=float((high.mean() - low.mean() - 2 * noise).clamp_min(0)),
        drift=float((last.mean() - before.mean()).abs() / _OUTPUT_SPAN),
        spread=float(means.std()),
    )


class Support:
    """Logged states and actions, as critics see them."""

    def __init__(self, states: Tensor, actions: Tensor, discrete: bool) -> None:
        self._states, self._actions = states, actions
        self._farthest = math.sqrt(2 if discrete else 4 * actions.shape[1])
        self.spread = float(actions.var(0, correction=0).sum().sqrt()) / self._farthest
        """The logged actions' standard deviation, as a share of their range."""

    def stray(self, states: Tensor, actions: Tensor) -> Tensor:
        """Each action's distance to the nearest such action, as a share of the range."""
        found = []
        for some, taken in zip(
            torch.split(states, _BLOCK), torch.split(actions, _BLOCK), strict=True
        ):
            distances = torch.cdist(some, self._states)
            nearest = distances.topk(min(_NEIGHBOURS, len(self._states)), largest=False).values
            # States that are exactly as near as the last neighbour are neighbours too.
            apart = torch.cdist(taken, self._actions)
            found.append(apart.masked_fill_(distances > nearest[:, -1:], math.inf).amin(1))
        return torch.cat(found) / self._farthest

    def typical(self, states: Tensor) -> Tensor:
        """The action that was logged in the most similar state."""
        nearest = [
            torch.cdist(some, self._states).argmin(1) for some in torch.split(states, _BLOCK)
        ]
        return self._actions[torch.cat(nearest)]
