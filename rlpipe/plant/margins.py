"""How a controller fares in a plant with more gain or more dead time than the model has."""

from dataclasses import replace

import torch
from torch import Tensor

from rlpipe.config.validation import Margins
from rlpipe.control import Controller
from rlpipe.plant.controllers.simple import AgentController
from rlpipe.plant.diagnostics import dead_times
from rlpipe.plant.dynamics import Change
from rlpipe.plant.log import PlantLog, thinned
from rlpipe.plant.simulator import Simulator
from rlpipe.policy.agent import Agent

Factors = tuple[float, float]
"""On the gain and on the dead time."""
_STARTS, _OSCILLATING_STARTS = 12, 3
_KICK, LEAST_SWING = 0.03, 0.01
"""As shares of an amount's logged range."""
_DYING = 0.4
"""A swing dies away if it falls to this share from one quarter of the test to the next."""


def changed(simulator: Simulator, factors: list[Factors]) -> Simulator:
    """Its first member, once for each."""
    return replace(
        simulator,
        dynamics=simulator.dynamics.select([0] * len(factors)),
        change=Change.of(factors, dead_times(simulator)),
    )


@torch.no_grad()
def oscillates(controller: Controller, plants: Simulator, horizon: int) -> Tensor:
    """For each member, whether a load step leaves a lasting swing, with all else held still.

    Choices cycle by design, and amounts beside them follow. A sticking valve is left out, as it
    makes any loop hunt.
    """
    plants = replace(plants, actuator=replace(plants.actuator, stiction=None))
    log, action = plants.log, plants.log.spaces.action
    if action.choices:
        return torch.zeros(plants.dynamics.members, dtype=torch.bool)
    starts, span = thinned(plants.starting_rows(), _STARTS), (log.high - log.low)[log.readings :]
    load = (_KICK * span).expand(len(starts), 4 * max(horizon, 80), -1)
    frames, window = plants.at_rest(controller, starts, load), load.shape[1] // 4
    before, last = swings(frames, log, window)
    least, greatest = frames[:, :, -window:, log.readings :].aminmax(dim=2)
    large = greatest - least > 2.5 * torch.tensor([part.step or 0.0 for part in action.parts])
    lasting = (large & (last > LEAST_SWING) & (last > _DYING * before)).any(-1)
    return lasting.sum(1) >= min(_OSCILLATING_STARTS, len(starts))


def borne(agent: Agent, simulator: Simulator, horizon: int, wanted: Margins) -> Margins:
    """Those of the `wanted` factors at which it does not oscillate."""
    plants = changed(simulator, [(wanted.gain, 1.0), (1.0, wanted.delay)])
    gain, delay = oscillates(AgentController(agent, agent.actor.act), plants, horizon)
    return Margins(gain=1 if gain else wanted.gain, delay=1 if delay else wanted.delay)


def swings(frames: Tensor, log: PlantLog, window: int) -> tuple[Tensor, Tensor]:
    """In each of the last two windows, how far each amount went and came back, over its range."""
    span = (log.high - log.low)[log.readings :].clamp_min(1e-12)
    moves = frames[:, :, -2 * window - 1 :, log.readings :].diff(dim=2) / span
    before, last = ((x.abs().sum(2) - x.sum(2).abs()) / 2 for x in moves.tensor_split(2, 2))
    return before, last
