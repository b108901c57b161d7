"""How well a simulator predicts, and how sure it is of what actions do."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlpipe.plant.controllers.simple import Schedule
from rlpipe.plant.description import HeldOutError
from rlpipe.plant.log import spread_of, thinned
from rlpipe.plant.model.reward import PAST
from rlpipe.plant.simulator import Simulator
from rlpipe.spaces.specs import reading_names

HORIZONS = (1, 10, 50)
_SHORTEST_ROLLOUT, _LONGEST_ROLLOUT = 64, 192


def _steps_shown(simulator: Simulator, rows: Tensor) -> Tensor:
    """How far the log goes on from each row, without the step into a true end."""
    left = simulator.log.left[rows]
    return left - simulator.log.terminated[rows + left - 1].long()


def _starts(simulator: Simulator, steps: int, most: int) -> Tensor:
    rows = simulator.starting_rows()
    shown = _steps_shown(simulator, rows)
    rows = rows[shown >= min(steps, int(shown.max()))]
    return thinned(rows, most)


def _open_loop(simulator: Simulator, starts: Tensor, actions: Tensor) -> Tensor:
    """The readings under these actions, with no noise."""
    frames = simulator.run(Schedule(actions), starts, actions.shape[1], noisy=False, encoded=True)
    return frames[:, :, PAST:, : simulator.log.readings]


def longest_horizon(simulator: Simulator, wanted: int) -> int:
    """No more than most of the log's stretches can show."""
    return max(1, min(wanted, int(_steps_shown(simulator, simulator.starting_rows()).median())))


@dataclass(frozen=True)
class Forecast:
    """Readings as `(starts, steps, readings)`."""

    predicted: Tensor
    logged: Tensor
    first: Tensor

    def error(self, steps: int) -> Tensor:
        return (self.predicted - self.logged)[:, steps - 1].abs().mean(0)

    def unchanged(self, steps: int) -> Tensor:
        return (self.first - self.logged[:, steps - 1]).abs().mean(0)


def forecast(simulator: Simulator, steps: int) -> Forecast:
    """The members' mean, from the logged actions and the setpoints and loads alone."""
    log, starts = simulator.log, _starts(simulator, steps, 200)
    rows = log.following(starts, steps)
    return Forecast(
        predicted=_open_loop(simulator, starts, log.actions[rows]).mean(0),
        logged=log.next_frames[rows, : log.readings],
        first=log.frames[starts, : log.readings],
    )


def held_out_errors(simulator: Simulator) -> dict[str, list[HeldOutError]]:
    longest = longest_horizon(simulator, HORIZONS[-1])
    found, names = forecast(simulator, longest), reading_names(simulator.log.spaces.observation)
    return {
        names[n]: [
            HeldOutError(
                steps=k, model=float(found.error(k)[n]), unchanged=float(found.unchanged(k)[n])
            )
            for k in sorted({min(steps, longest) for steps in HORIZONS})
        ]
        for n in simulator.log.predicted
    }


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
    log, starts, action = simulator.log, _starts(simulator, 1, 16), simulator.log.spaces.action
    standing = log.decoded(log.frames[starts]) + action.start
    logged = log.decoded(log.frames).aminmax(dim=0)

    def held(part: int, value: Tensor | float) -> Tensor:
        values = standing.clone()
        values[:, part] = value
        actions = action.encode(values, torch)[:, None].expand(-1, steps, -1)
        return _open_loop(simulator, starts, actions).mean(1)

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


def in_spreads(simulator: Simulator, response: Response) -> Tensor:
    """The changes in units that let different readings be added up."""
    return response.changes / spread_of(simulator.log.frames[:, : simulator.log.readings])


def steps_known(simulator: Simulator, response: Response) -> int:
    """A choice has no small steps, so it counts only until it crosses a reading's whole range."""
    log = simulator.log
    span = (log.high - log.low)[: log.readings]
    inside = (response.changes.mean(0).abs() <= span).all(1) | (response.value is None)
    return min(int(inside.cumprod(0).sum()) + 1, len(inside))


def response_horizon(simulator: Simulator) -> int:
    """Twice the steps in which the slowest action has had two thirds of its effect."""
    if simulator.dynamics.memory == 1:
        return _SHORTEST_ROLLOUT
    rises = [0]
    for response in step_responses(simulator, _LONGEST_ROLLOUT):
        size = (
            in_spreads(simulator, response).mean(0).norm(dim=1)[: steps_known(simulator, response)]
        )
        rises.append(int((size >= 0.63 * size.max()).int().argmax()))
    return max(_SHORTEST_ROLLOUT, min(2 * max(rises), _LONGEST_ROLLOUT))
