"""How well a simulator predicts, and how sure it is of what actions do."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlpipe.plant.description import HeldOutError
from rlpipe.plant.log import spread_of, thinned
from rlpipe.plant.model.reward import PAST
from rlpipe.plant.simulator import Player, Simulator
from rlpipe.spaces.specs import reading_names

HORIZONS = (1, 10, 50)
_SHORTEST_PLAY, _LONGEST_PLAY = 64, 192


def _steps_shown(simulator: Simulator, rows: Tensor) -> Tensor:
    """How far the log goes on from each row, without the step into a true end."""
    left = simulator.log.left[rows]
    return left - simulator.log.terminated[rows + left - 1].long()


def _starts(simulator: Simulator, steps: int, most: int) -> Tensor:
    rows = simulator.starting_rows()
    shown = _steps_shown(simulator, rows)
    rows = rows[shown >= min(steps, int(shown.max()))]
    return thinned(rows, most).expand(simulator.ensemble.members, -1)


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
    """The members' mean, from the logged actions and replayed readings alone."""
    log, starts = simulator.log, _starts(simulator, steps, 200)
    rows = log.following(starts, steps)
    logged_actions = Player(lambda _, step: log.actions[rows[..., step].flatten()])
    frames = simulator.play(logged_actions, starts, steps, noisy=False).mean(0)
    return Forecast(
        predicted=frames[:, PAST:, : log.readings],
        logged=log.next_frames[rows[0], : log.readings],
        first=log.frames[starts[0], : log.readings],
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

    action: int
    size: float
    changes: Tensor


def step_responses(simulator: Simulator, steps: int) -> list[Response]:
    """The mean over many logged states. A discrete choice is held, against the first choice."""
    log, starts = simulator.log, _starts(simulator, 1, 16)
    standing = log.frames[starts.flatten(), log.readings :]
    low, high = log.low[log.readings :], log.high[log.readings :]

    def held(action: Tensor) -> Tensor:
        frames = simulator.play(Player(lambda *_: action), starts, steps, noisy=False)
        return frames[:, :, PAST:, : log.readings].mean(1)

    each = torch.eye(len(low))
    if log.discrete:
        first = held(each[0].expand_as(standing))
        return [
            Response(n, 1, held(each[n].expand_as(standing)) - first) for n in range(1, len(low))
        ]
    spec, responses = log.spaces.action, []
    for n in range(len(low)):
        size = float(f"{max(float(high[n] - low[n]), (spec.high[n] - spec.low[n]) / 2) / 10:.1g}")
        half = each[n] * size / 2
        responses.append(Response(n, size, held(standing + half) - held(standing - half)))
    return responses


def in_spreads(simulator: Simulator, response: Response) -> Tensor:
    """The changes in units that let different readings be added up."""
    return response.changes / spread_of(simulator.log.frames[:, : simulator.log.readings])


def response_horizon(simulator: Simulator) -> int:
    """Twice the steps in which the slowest action has had two thirds of its effect."""
    if simulator.ensemble.lags == 1:
        return _SHORTEST_PLAY
    rises = [0]
    for response in step_responses(simulator, _LONGEST_PLAY):
        size = in_spreads(simulator, response).mean(0).norm(dim=1)
        rises.append(int((size >= 0.63 * size.max()).int().argmax()))
    return max(_SHORTEST_PLAY, min(2 * max(rises), _LONGEST_PLAY))
