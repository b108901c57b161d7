"""What a controller is trained to lower: its cost in rollouts of a plant that is a little off."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlpipe.config.validation import Margins
from rlpipe.plant.controllers.simple import AgentController
from rlpipe.plant.diagnostics import dead_times
from rlpipe.plant.dynamics import Change
from rlpipe.plant.log import thinned
from rlpipe.plant.margins import LEAST_SWING, swings
from rlpipe.plant.model.reward import PAST
from rlpipe.plant.simulator import Simulation, Simulator, Trajectories
from rlpipe.policy.agent import Agent

RESERVE = 1.1
"""Training asks for so much more than the gate, whose models are others."""
_VARIANTS = 8
_CHANGED_WEIGHT, _SWINGING, _DYING = 0.1, 0.03, 0.6
_BEHIND, _KNOWN = 0.5, 48
"""The weight of falling behind, and from how many starts the baseline's cost is known."""
_DEPARTING, _NEAR, _MOVING = 0.02, 0.1, 0.6
"""A schedule tried little, and says nothing of quick moves. So each needs a clear gain."""
_ROOM, _STRAYING = 0.05, 5.0
"""Beyond this share of its logged range, a value costs so many typical costs for each range."""


class Costs(NamedTuple):
    run: Trajectories
    each: Tensor
    """Of each step, in typical costs, and weighted so that they add up to the mean."""
    total: Tensor
    """With what a lack of margins costs."""
    reward: Tensor
    penalty: Tensor


class Objective:
    """Its members' actions are up to `error` stronger or weaker, or later.

    Further members have the gain and the dead time of `margins`. Some are held still, and pay for a
    swing that lasts. Where there are loops others run as usual, and count for little until the
    controller falls behind the `baseline` there.
    """

    def __init__(
        self, simulator: Simulator, baseline: Agent, steps: int, error: float, margins: Margins
    ) -> None:
        count, log = simulator.dynamics.members, simulator.log
        action, usual = log.spaces.action, -(-_VARIANTS // count) * count
        changes = [(margins.gain * RESERVE, 1.0)] * (margins.gain > 1)
        changes += [(1.0, margins.delay * RESERVE)] * (margins.delay > 1)
        resting = [] if action.choices else 2 * changes
        changes = changes if log.roles.pairs else []
        random = torch.Generator().manual_seed(0)
        order = torch.rand(usual, action.columns + 1, generator=random).argsort(0)
        levels = pad(torch.linspace(-1, 1, usual)[order], (0, 0, 0, len(changes + resting)))
        gain, delay = simulator.plausible(error, 4 * error)
        self.simulator = simulator.varied(
            [n % count for n in range(len(levels))],
            1 + gain * levels[:, list(action.entries)],
            (delay * levels[:, -1]).clamp(0, 1),
        )
        self._window = 0
        if changes or resting:
            delays = dead_times(simulator)
            change = Change.of([(1.0, 1.0)] * usual + changes + resting, delays)
            mended = torch.arange(len(levels))[:, None, None] >= usual + len(changes)
            self.simulator = replace(self.simulator, change=replace(change, mended=mended))
            self._window = int((6 * delays.max()).clamp(21, 80)) * bool(resting)  # about a cycle
        weights = [1.0] * usual + [_CHANGED_WEIGHT] * len(changes) + [0.0] * len(resting)
        self._weights, self._rows = torch.tensor(weights), simulator.starting_rows()
        costs = simulator.best_reward - log.rewards
        self._typical_cost = float(costs.square().mean().sqrt()) or 1
        self._steps = max(steps, 3 * self._window)
        self._changed = slice(usual, usual + len(changes))
        self._known = thinned(self._rows, _KNOWN)
        self._baselines = torch.zeros(len(changes), log.size)
        if changes:
            starts = self._known.expand(len(weights), -1)
            with torch.no_grad():
                _, theirs, _ = self._costs(AgentController(baseline, baseline.actor.act), starts)
            self._baselines[:, self._known] = theirs[self._changed].sum(-1)

    def starts(self, rollouts: int, seed: int) -> Tensor:
        """Rows of the log, an even number for each member."""
        shape = (len(self._weights), -(-rollouts // len(self._weights) // 2) * 2)
        random = torch.Generator().manual_seed(seed)
        drawn = torch.randint(2**31, shape, generator=random)
        starts = self._rows[drawn % len(self._rows)]
        starts[self._changed] = self._known[drawn[self._changed] % len(self._known)]
        return starts

    def __call__(self, controller: AgentController, starts: Tensor) -> Costs:
        run, costs, penalties = self._costs(controller, starts)
        counted = self.simulator.steps_left(starts).clamp_max(self._steps).sum(1).float()
        shares = (self._weights / (counted @ self._weights))[:, None, None]
        behind = costs[self._changed].sum(-1) - self._baselines.gather(1, starts[self._changed])
        total = (costs * shares).sum()
        total = total + _BEHIND * (behind.sum(1) / counted[self._changed]).relu().sum()
        if self._window:
            resting = run.frames[self._weights == 0, :, : 3 * self._window]
            before, last = swings(resting, self.simulator.log, self._window)
            lasting = (last - _DYING * before.detach()).relu() / LEAST_SWING
            total = total + _SWINGING * lasting.log1p().mean()
        reward, penalty = ((each * shares).sum().float() for each in (run.rewards, penalties))
        return Costs(run, costs * shares, total, reward, penalty)

    def _costs(
        self, controller: AgentController, starts: Tensor
    ) -> tuple[Trajectories, Tensor, Tensor]:
        """Each step's, and the penalties among them."""
        simulator, resting = self.simulator, self._weights == 0
        added = simulator.replayed(starts, self._steps)
        added[resting] = simulator.standing(starts[resting])
        frames = Simulation(simulator, starts, added, encoded=True).run(controller)
        run = simulator.scored(frames, simulator.steps_left(starts))
        penalties = _STRAYING * (simulator.outside(run.frames) - _ROOM).relu().sum(-1)
        if simulator.log.roles.scheduled:
            penalties = penalties + self._departures(frames[..., PAST - 1 :, :], starts)
        readings = run.frames[..., : simulator.log.readings]
        penalties = run.weights.detach() * (penalties + controller.agent.scaler.penalty(readings))
        costs = (simulator.best_reward - run.rewards).float() / self._typical_cost + penalties
        return run, costs, penalties

    def _departures(self, frames: Tensor, starts: Tensor) -> Tensor:
        """What it costs to leave the logged actions, and to move."""
        log = self.simulator.log
        span = (log.high - log.low)[log.readings :].clamp_min(1e-12)
        own, logged = frames[..., log.readings :], log.actions[log.following(starts, self._steps)]
        apart = ((own[:, :, 1:] - logged).abs() / span / _NEAR).log1p()
        if getattr(self.simulator.dynamics, "hinged", False):  # It holds off the schedule too.
            apart = 0 * apart
        return (_DEPARTING * apart + _MOVING * own.diff(dim=2).abs() / span).sum(-1)
