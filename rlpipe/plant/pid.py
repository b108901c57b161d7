"""Tuning a PID with feed-forward for each of a plant's loops, in its model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from rlpipe.plant.controllers.clone import feedback_of
from rlpipe.plant.controllers.simple import AgentController
from rlpipe.plant.description import Description, Tuning
from rlpipe.plant.diagnostics import steepest, step_responses
from rlpipe.plant.log import spread_of, thinned
from rlpipe.plant.margins import changed, oscillates
from rlpipe.plant.model.descent import descend
from rlpipe.plant.objective import RESERVE, Objective
from rlpipe.plant.simulator import Simulator
from rlpipe.policy.agent import Agent
from rlpipe.policy.bodies import Factory
from rlpipe.policy.history import LOOP_LAGS, History, Loop, Pair, ReadingLimit

_ROLLOUTS, _ERROR, _RATE = 64, 0.1, 0.15
_MOST_LOADS = 6
_LEAST_GAIN = 0.02
"""The share of the cost that a derivative or a feed-forward term must save, to be kept."""
_DETUNING, _MOST_DETUNINGS = 0.88, 10
_ALMOST = 1.25
"""A PID that costs so many times what the clone does, or more, does not suit the task."""


def on_loops(
    agent: Agent, loops: Sequence[Loop], moves: Sequence[float], factory: Factory | None = None
) -> Agent:
    """A new agent that acts as these loops do. It keeps the old one's clone."""
    header, old = agent.header, agent.header.history
    assert old is not None
    scale = [part.max_move or part.high - part.low for part in header.action.parts]
    spread = (*old.spread[: -len(moves)], *moves)
    changes = {
        "spread": spread,
        "loops": tuple(loops),
        "feedback": True,
        "move_scale": tuple(scale),
    }
    tuned = Agent(header.model_copy(update={"history": old.model_copy(update=changes)}), factory)
    if (earlier := feedback_of(agent)) and earlier.has_clone:
        ratio = torch.tensor(old.move_scale) / torch.tensor(scale)
        cloned = earlier.cloned * (tuned.scaler.std / agent.scaler.std).nan_to_num(1)[:, None]
        tuned.actor.start_as(cloned * ratio, earlier.cloned_bias * ratio, earlier.unit)
    tuned.actor.unit.copy_(torch.tensor(moves) / torch.tensor(scale))
    return tuned


def on_tuned_loops(agent: Agent, simulator: Path, factory: Factory | None) -> Agent:
    """Where `fit` has tuned a PID, that is a better start than a clone."""
    history, tuning = agent.header.history, Description.load(simulator).tuning
    if not (tuning and history and history.lags >= LOOP_LAGS):
        return agent
    for limit in agent.header.limits.readings if agent.header.limits else ():
        if any(_stands_before(limit, history, pair) for pair in history.pairs):
            return agent  # A PID would go on to its setpoint.
    return on_loops(agent, tuning.loops, tuning.usual_moves, factory)


def _stands_before(limit: ReadingLimit, history: History, pair: Pair) -> bool:
    """Whether the limit keeps a reading from some setpoint that the log has."""
    assert history.logged_low
    assert history.logged_high
    low = high = pair.level
    if pair.setpoint is not None:
        low, high = history.logged_low[pair.setpoint], history.logged_high[pair.setpoint]
    beyond = (limit.low is not None and low < limit.low) or (
        limit.high is not None and high > limit.high
    )
    return beyond and pair.reading == limit.entry


def tune(
    agent: Agent, baseline: Agent, simulator: Simulator, described: Description, steps: int
) -> Tuning | None:
    """By the gradient of the cost, from a tuning rule's gains."""
    log, horizon, wanted = simulator.log, described.horizon, described.margins
    known = [described.knows(entry) for entry in range(log.spaces.action.size)]
    if not (first := list(_first_guesses(simulator, known, horizon))):
        return None
    length = min(2 * horizon, 256)
    objective = Objective(simulator, baseline, length, _ERROR, wanted)
    agent = on_loops(agent, first, [1.0] * len(known))
    gains = _Gains(agent, first)

    def cost(controller: AgentController, seed: int, rollouts: int = _ROLLOUTS) -> Tensor:
        return objective(controller, objective.starts(rollouts, seed)).total

    def loss(step: int) -> Tensor:  # In proportion, so that an unstable start does not swamp Adam.
        return (now := cost(gains.controller(), step)) / now.detach().abs().clamp_min(1e-6)

    free: Any = gains.free.requires_grad_()
    free.register_hook(lambda slope: slope.nan_to_num(0, 0, 0).clamp(-1, 1))
    for _ in descend([free], loss, steps, _RATE):
        pass
    with torch.no_grad():
        least = cost(gains.controller(), -1, 4 * _ROLLOUTS)
        for terms in gains.optional:
            gains.kept[terms] = 0
            gains.kept[terms] = float(
                cost(gains.controller(), -1, 4 * _ROLLOUTS) > least + _LEAST_GAIN * least.abs()
            )
        factors = [(wanted.gain * RESERVE, 1.0), (1.0, wanted.delay * RESERVE), (1.0, 1.0)]
        plants = changed(simulator.on(simulator.known), factors)
        for _ in range(_MOST_DETUNINGS):
            if not oscillates(gains.controller(), plants, horizon).any():
                break
            gains.detune()
        rivals = (gains.controller(), AgentController(baseline, baseline.actor.act))
        own, logged = (cost(each, -1, 4 * _ROLLOUTS) for each in rivals)
        frames = simulator.run(rivals[0], thinned(simulator.starting_rows(), 16), length)
        moves = frames[..., log.readings :].diff(dim=2).flatten(0, 2)
    tuning = Tuning(loops=gains.loops(), usual_moves=spread_of(moves).tolist())
    return tuning if own <= _ALMOST * logged else None


def _first_guesses(simulator: Simulator, known: list[bool], horizon: int) -> Iterator[Loop]:
    """Each error goes to the `known` action that moves it most, at half of Skogestad's gain.

    A feed-forward gain is only the size of a step in the search.
    """
    log = simulator.log
    pairs = {p.reading: n for n, p in enumerate(log.roles.pairs) if p.reading in log.predicted}
    responses = [each for each in step_responses(simulator, horizon) if known[each.entry]]
    if not (pairs and responses):
        return
    effects = torch.stack([each.changes.mean(0)[:, list(pairs)] / each.size for each in responses])
    spread = spread_of(log.frames)
    loads = [n for n in log.roles.loads if n in log.seen and log.high[n] > log.low[n]]
    # The product of the chosen effects has no units to choose.
    sizes = (effects.abs().mean(1) + 1e-30).log()
    for row, column in zip(*linear_sum_assignment(sizes, maximize=True), strict=True):
        action, (slope, dead_time) = responses[row].entry, steepest(effects[row, :, column])
        if slope:
            kp = 1 / (4 * slope * (dead_time + 1))
            lag = abs(float(effects[row, -1, column]) / slope)
            step = float(spread[log.readings + action])
            yield Loop(
                action=action,
                pair=list(pairs.values())[column],
                kp=kp,
                ki=kp / max(1, min(lag, 16 * (dead_time + 1))),
                kd=kp * (dead_time + 1) / 2,
                feed_forward={n: step / float(spread[n]) / 2 for n in loads[:_MOST_LOADS]},
            )


class _Gains:
    """The loops' gains as one vector: `kp` and `ki` by their logarithms, and the others from 0."""

    def __init__(self, agent: Agent, first: list[Loop]) -> None:
        history = agent.header.history
        assert history is not None
        self._agent, self._first = agent, first
        self._terms = [
            (number, key)
            for number, loop in enumerate(first)
            for key in ("kp", "ki", "kd", *loop.feed_forward)
        ]
        self.free, self.kept = torch.zeros(len(self._terms)), torch.ones(len(self._terms))
        self._basis = torch.zeros(*agent.actor.tuned.shape, len(self._terms))
        for place, alone in enumerate(np.eye(len(self._terms))):
            loop = self._scaled(alone.tolist())[self._terms[place][0]]
            self._basis[:, loop.action, place] = torch.tensor(history.weights_of(loop))
        self._is_pi = torch.tensor([key in ("kp", "ki") for _, key in self._terms])
        self._is_d = torch.tensor([key == "kd" for _, key in self._terms])
        optional = dict.fromkeys(key for _, key in self._terms if key not in ("kp", "ki"))
        self.optional = [torch.tensor([key == each for _, key in self._terms]) for each in optional]

    def _factors(self) -> Tensor:
        others = self.free.abs().where(self._is_d, self.free) + 0.05 * self._is_d
        return self.free.exp().where(self._is_pi, others) * self.kept

    def _scaled(self, factors: list[float]) -> tuple[Loop, ...]:
        of = dict(zip(self._terms, factors, strict=True))
        return tuple(
            loop.model_copy(
                update={key: getattr(loop, key) * of[n, key] for key in ("kp", "ki", "kd")}
                | {"feed_forward": {k: v * of[n, k] for k, v in loop.feed_forward.items()}}
            )
            for n, loop in enumerate(self._first)
        )

    def detune(self) -> None:
        self.kept[self._is_pi | self._is_d] *= _DETUNING

    def controller(self) -> AgentController:
        actor, weights = self._agent.actor, self._basis @ self._factors()
        return AgentController(self._agent, lambda seen: actor.linear(seen, weights).clamp(-1, 1))

    def loops(self) -> tuple[Loop, ...]:
        return tuple(
            loop.model_copy(
                update={"feed_forward": {k: v for k, v in loop.feed_forward.items() if v}}
            )
            for loop in self._scaled(self._factors().tolist())
        )
