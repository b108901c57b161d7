"""Fitted Q evaluation: the discounted value of a frozen policy, learned from a log.

Each critic is fitted to `r + γ·m·Q'(s', π(s'))`, where m is 0 at a true end. Half of the critics
start far above the log's value and half far below, so that they agree only once the data, and
not the start, decides the estimate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlpipe.config.network import NetworkSettings
from rlpipe.config.validation import FqeSettings
from rlpipe.policy.agent import frozen_copy
from rlpipe.policy.networks import Critics

CRITICS = 4
LEARNING_RATE = 2e-3
POLYAK = 0.2
OUTPUT_RANGE = 4.0
_READINGS = 20  # Of the estimate, in each of the last two quarters of the fit.


@dataclass(frozen=True)
class Transitions:
    """Scaled observations and actions, and raw rewards."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    continues: Tensor
    next_observation: Tensor
    next_action: Tensor
    """The evaluated policy's."""


@dataclass(frozen=True)
class Fit:
    values: Tensor
    """`(critics, states)`, in raw reward units."""
    gap: float
    """What remains of the distance between the high and the low starts, as a share of it."""
    drift: float
    """How far the estimate moved in the last quarter, as a share of the same distance."""


def fit(
    log: Transitions,
    states: Tensor,
    actions: Tensor,
    gamma: float,
    settings: FqeSettings,
    on_step: Callable[[int], None],
) -> Fit:
    """The value of taking `actions` in `states` and following the policy afterwards."""
    level, span = _scale(log, gamma)
    unit = span / OUTPUT_RANGE
    discount = gamma * log.continues
    reward = (log.reward.double() + (discount.double() - 1) * level).float() / unit
    lowest, highest = ((bound - level) / unit for bound in _possible(log, gamma))

    network = NetworkSettings(hidden=settings.hidden, critics=CRITICS, layer_norm=True)
    critics = Critics(states.shape[1], actions.shape[1], network)
    sides = torch.tensor([1.0, -1.0]).repeat(CRITICS // 2)
    with torch.no_grad():
        critics.body.layer(-1)[1].copy_(OUTPUT_RANGE / 2 * sides.view(-1, 1, 1))
    targets = frozen_copy(critics)
    weights, target_weights = list(critics.parameters()), list(targets.parameters())
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, fused=True)

    readings = []
    every = max(1, settings.steps // (4 * _READINGS))
    for step in range(1, settings.steps + 1):
        rows = torch.randint(len(reward), (settings.batch_size,))
        with torch.no_grad():
            ahead = targets(log.next_observation[rows], log.next_action[rows])
            target = reward[rows] + discount[rows] * ahead.clamp(lowest, highest)
        loss = (critics(log.observation[rows], log.action[rows]) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2.2 - 2 * step / settings.steps)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(target_weights, weights, POLYAK)
            if (settings.steps - step) % every == 0:
                readings.append(critics(states, actions).clamp(lowest, highest))
                on_step(step)

    quarter = math.ceil(len(readings) / 4)
    last = torch.stack(readings[-quarter:]).mean(0).double()
    before = torch.stack(readings[-2 * quarter :][:quarter]).mean(0)
    means = last.mean(1)
    return Fit(
        values=level + unit * last,
        gap=float((means.max() - means.min()) / OUTPUT_RANGE),
        drift=float((last.mean() - before.mean()).abs() / OUTPUT_RANGE),
    )


def _scale(log: Transitions, gamma: float) -> tuple[float, float]:
    """The log's typical value, and by about how much the values of states and policies differ."""
    reward, continues = log.reward.double(), log.continues.double()
    horizon = 1 / (1 - gamma * float(continues.mean()))
    level = float(reward.mean()) * horizon
    by_rewards = horizon * float(reward.std(correction=0))
    by_endings = math.sqrt(horizon) * abs(level) * float(continues.std(correction=0))
    return level, by_rewards + by_endings or max(abs(level), 1.0)


def _possible(log: Transitions, gamma: float) -> tuple[float, float]:
    """No value lies outside what the log's rewards can add up to."""
    rewards = [float(log.reward.min()), float(log.reward.max())]
    values = [reward / (1 - gamma) for reward in rewards]
    if not log.continues.all():
        values += rewards
    return min(values), max(values)
