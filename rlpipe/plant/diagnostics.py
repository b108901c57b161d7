"""How well a simulator predicts, and how sure it is of what actions do."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rlpipe.plant.controllers.simple import Schedule
from rlpipe.plant.description import HeldOutError
from rlpipe.plant.dynamics import Actuator
from rlpipe.plant.log import PlantLog, spread_of, thinned
from rlpipe.plant.model.ensemble import Ensemble
from rlpipe.plant.model.fitting import folds
from rlpipe.plant.model.regression import block_of
from rlpipe.plant.model.reward import PAST, Reward
from rlpipe.plant.simulator import Simulator
from rlpipe.spaces.specs import reading_names

HORIZONS = (1, 10, 50)
_RUNS = 256
_SHORTEST_ROLLOUT, _LONGEST_ROLLOUT = 64, 192


def open_loop(simulator: Simulator, starts: Tensor, actions: Tensor) -> Tensor:
    """The readings under these actions, with no noise."""
    frames = simulator.run(Schedule(actions), starts, actions.shape[1], noisy=False, encoded=True)
    return frames[:, :, PAST:, : simulator.log.readings]


@dataclass(frozen=True)
class Forecast:
    """Free runs from the logged actions, setpoints and loads, as `(runs, steps, readings)`."""

    predicted: Tensor
    linear: Tensor
    """By a plain linear model."""
    logged: Tensor
    unchanged: Tensor

    @property
    def steps(self) -> int:
        return self.logged.shape[1]

    def error(self, reading: int, steps: int) -> HeldOutError:
        model, linear, unchanged = (
            float((each - self.logged)[:, steps - 1, reading].abs().mean())
            for each in (self.predicted, self.linear, self.unchanged)
        )
        return HeldOutError(steps=steps, model=model, linear=linear, unchanged=unchanged)


@torch.no_grad()
def held_out_forecast(model: Simulator, wanted: int) -> Forecast:
    """Each member runs through rows that it held out, for as many steps as half of those allow."""
    log, ensemble, rows = model.log, model.dynamics, model.starting_rows()
    assert isinstance(ensemble, Ensemble)
    held_out = folds(log, ensemble.members)[:, block_of(log.rows, log)] == 0
    ends = log.rows.where(~held_out, log.size).flip(1).cummin(1).values.flip(1)
    left = log.left - log.terminated[log.rows + log.left - 1].long()
    shown = torch.minimum(ends - log.rows, left)[:, rows]
    members = shown.any(1).nonzero()[:, 0].tolist()
    steps = min(wanted, *(int(own[own > 0].median()) for own in shown[members]))
    usable = [rows[own >= steps] for own in shown[members]]
    count = min(-(-_RUNS // len(members)), *map(len, usable))
    starts = torch.stack([thinned(each, count) for each in usable])
    following = log.following(starts.flatten(), steps)
    predicted, linear = (
        open_loop(replace(model, dynamics=each.select(members)), starts, log.actions[following])
        for each in (ensemble, ensemble.linear_part())
    )
    logged, first = log.next_frames[following], log.frames[following[:, :1]]
    readings = (each[..., : log.readings] for each in (logged, first))
    return Forecast(predicted.flatten(0, 1), linear.flatten(0, 1), *readings)


def free_run_error(actuator: Actuator, ensemble: Ensemble, log: PlantLog) -> float:
    """On held-out rows, the geometric mean over runs and readings, which no one member sways."""
    unscored = Reward(log.spaces, [], learned=False, ends=False)
    found = held_out_forecast(Simulator(actuator, ensemble, unscored, log), 4 * HORIZONS[-1])
    errors = (found.predicted - found.logged)[..., log.predicted].square().mean(1)
    return float(((errors + 1e-30).log().mean() / 2).exp())


def held_out_errors(model: Simulator) -> dict[str, list[HeldOutError]]:
    found = held_out_forecast(model, HORIZONS[-1])
    names = reading_names(model.log.spaces.observation)
    horizons = sorted({min(steps, found.steps) for steps in HORIZONS})
    return {names[n]: [found.error(n, steps) for steps in horizons] for n in model.log.predicted}


@dataclass(frozen=True)
class Response:
    """What a step in one action does to the readings, as `(members, steps, readings)`."""

    name: str
    entry: int
    """Its place among a frame's actions. Of a choice's two values, that of the rarer."""
    size: float
    changes: Tensor
    value: float | None = None
    """Of a choice: what it steps to, from the value before."""


def step_responses(simulator: Simulator, steps: int) -> list[Response]:
    """The mean over many logged states."""
    log, action = simulator.log, simulator.log.spaces.action
    starts = thinned(simulator.starting_rows(), 16)
    standing = log.decoded(log.frames[starts]) + action.start
    logged = log.decoded(log.frames).aminmax(dim=0)

    def held(part: int, value: Tensor | float) -> Tensor:
        values = standing.clone()
        values[:, part] = value
        actions = action.encode(values, torch)[:, None].expand(-1, steps, -1)
        return open_loop(simulator, starts, actions).mean(1)

    responses, entry = [], len(action.amounts)
    for n, (name, part) in enumerate(zip(action.labels, action.parts, strict=True)):
        if part.values:
            changes = torch.stack([held(n, value) for value in part.values]).diff(dim=0)
            for place, value in enumerate(part.values[1:]):
                rarer = entry + place + int(log.actions[:, entry + place :][:, :2].sum(0).argmin())
                responses.append(Response(name, rarer, 1, changes[place], value))
            entry += len(part.values)
            continue
        span = max(float(logged.max[n] - logged.min[n]), (part.high - part.low) / 2)
        size = float(f"{span / 10:.1g}")
        change = held(n, standing[:, n] + size / 2) - held(n, standing[:, n] - size / 2)
        responses.append(Response(name, action.amounts.index(n), size, change))
    return responses


def lag_and_dead_time(change: Tensor) -> tuple[float, float] | None:
    """In steps, from the times to 28% and 63% of a step response. None if it has not settled."""
    final, steps = change[-1], len(change)
    if not final or abs(final - change[3 * steps // 4]) > abs(final) / 10:
        return None
    shares = torch.cat([torch.zeros(1), change / final]).cummax(0).values
    early, late = np.interp([0.283, 0.632], shares, range(steps + 1)).tolist()
    lag = min(1.5 * (late - early), late)
    return lag, late - lag


def steepest(change: Tensor) -> tuple[float, float]:
    """A step response's greatest slope towards its end, and the step at which that tangent is 0."""
    rise = torch.cat([torch.zeros(1), change]) * (sign := change[-1].sign())
    span = max(1, int((rise >= 0.63 * rise.max()).int().argmax()) // 4)
    slope, at = ((rise[span:] - rise[:-span]) / span).max(0)
    return float(sign * slope), max(0.0, float(at - rise[at] / slope.clamp_min(1e-30)))


@torch.no_grad()
def dead_times(simulator: Simulator) -> Tensor:
    """Of each entry of an action, to the reading that it moves most. Sampling adds a step."""
    action = simulator.log.spaces.action
    found = dict.fromkeys(action.labels, 1.0)
    for response in step_responses(simulator, _SHORTEST_ROLLOUT):
        changes = in_spreads(simulator, response).mean(0)
        found[response.name] = 1 + steepest(changes[:, changes[-1].abs().argmax()])[1]
    return torch.tensor([found[action.labels[column]] for column in action.entries])


def in_spreads(simulator: Simulator, response: Response) -> Tensor:
    """The changes in units that let different readings be added up.

    A choice has no small steps, so it counts only until it crosses a reading's whole range.
    """
    log, changes = simulator.log, response.changes
    span = (log.high - log.low)[: log.readings]
    inside = (changes.mean(0).abs() <= span).all(1) | (response.value is None)
    return changes[:, : int(inside.cumprod(0).sum()) + 1] / spread_of(log.frames[:, : log.readings])


def response_horizon(simulator: Simulator) -> int:
    """Twice the steps in which the slowest action has had two thirds of its effect."""
    if simulator.dynamics.memory == 1:
        return _SHORTEST_ROLLOUT
    rises = [0]
    for response in step_responses(simulator, _LONGEST_ROLLOUT):
        size = in_spreads(simulator, response).mean(0).norm(dim=1)
        rises.append(int((size >= 0.63 * size.max()).int().argmax()))
    return max(_SHORTEST_ROLLOUT, min(2 * max(rises), _LONGEST_ROLLOUT))
