"""What a controller is trained to lower: its cost in rollouts of a plant that is a little off."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe.config.validation import Margins
from rlpipe.plant.controllers.simple import AgentController
from rlpipe.plant.diagnostics import dead_times
from rlpipe.plant.dynamics import Change
from rlpipe.plant.simulator import Simulator, Trajectories
from rlpipe.policy.scaler import Scaler

RESERVE = 1.15
"""Training asks for so much more than the gate, whose models are others."""
_VARIANTS = 8
_CHANGED_WEIGHT = 0.3
_ROOM, _STRAYING = 0.05, 5.0
"""Beyond this share of its logged range, a value costs so many typical costs for each range."""


class Costs(NamedTuple):
    run: Trajectories
    each: Tensor
    """Of each step, in typical costs, and weighted so that they add up to the mean."""
    reward: Tensor
    penalty: Tensor


class Objective:
    """Its members' actions are up to `error` stronger or weaker, and in half of them later.

    Where there are loops, further members have the gain and the dead time of `margins`. They count
    for less, so that they matter only where a loop comes near to oscillating.
    """

    def __init__(self, simulator: Simulator, error: float, margins: Margins) -> None:
        count, action = simulator.dynamics.members, simulator.log.spaces.action
        usual = -(-_VARIANTS // count) * count
        random = torch.Generator().manual_seed(0)
        order = torch.rand(usual, action.columns + 1, generator=random).argsort(0)
        changes = [(margins.gain * RESERVE, 1.0)] * 2 * (margins.gain > 1)
        changes += [(1.0, margins.delay * RESERVE)] * (margins.delay > 1)
        changes = changes if simulator.log.roles.pairs else []
        levels = torch.linspace(-1, 1, usual)[order]
        levels = torch.nn.functional.pad(levels, (0, 0, 0, len(changes)))
        self.simulator = simulator.varied(
            [n % count for n in range(len(levels))],
            1 + error * levels[:, list(action.entries)],
            (4 * error * levels[:, -1]).clamp(0, 1),
        )
        if changes:
            change = Change.of([(1.0, 1.0)] * usual + changes, dead_times(simulator))
            self.simulator = replace(self.simulator, change=change)
        self._weights = torch.tensor([1.0] * usual + [_CHANGED_WEIGHT] * len(changes))
        costs = simulator.best_reward - simulator.log.rewards
        self._typical_cost = float(costs.square().mean().sqrt()) or 1
        self._rows = simulator.starting_rows()

    def starts(self, rollouts: int, seed: int) -> Tensor:
        """Rows of the log, as many for each member."""
        shape = (len(self._weights), -(-rollouts // len(self._weights) // 2) * 2)
        random = torch.Generator().manual_seed(seed)
        return self._rows[torch.randint(len(self._rows), shape, generator=random)]

    def __call__(
        self, controller: AgentController, scaler: Scaler, starts: Tensor, steps: int
    ) -> Costs:
        simulator = self.simulator
        left = simulator.steps_left(starts)
        run = simulator.scored(simulator.run(controller, starts, steps, encoded=True), left)
        shares = (self._weights / (left.clamp_max(steps).sum(1).float() @ self._weights))[
            :, None, None
        ]
        penalties = _STRAYING * (simulator.outside(run.frames) - _ROOM).relu().sum(-1)
        penalties = penalties + scaler.penalty(run.frames[..., : simulator.log.readings])
        penalties = run.weights.detach() * penalties
        costs = (simulator.best_reward - run.rewards).float() / self._typical_cost + penalties
        reward, penalty = ((each * shares).sum().float() for each in (run.rewards, penalties))
        return Costs(run, costs * shares, reward, penalty)
