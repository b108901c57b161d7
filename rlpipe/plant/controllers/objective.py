"""The return of a policy in the simulator, as a function that gradients pass through."""

import torch
from torch import Tensor

from rlpipe.plant.model.reward import PAST
from rlpipe.plant.simulator import Player, Simulator, player_of
from rlpipe.policy.agent import Agent

_COPIES = 2
_ROOM, _STRAYING = 0.05, 5.0
"""Beyond this share of its logged range, a value costs so many typical rewards for each range."""


def with_margins(simulator: Simulator, margin: float) -> Simulator:
    """Members whose actions are up to `margin` stronger or weaker, and in half of them later."""
    ensemble = simulator.ensemble.repeated(_COPIES)
    members, actions = ensemble.members, simulator.log.actions.shape[1]
    random = torch.Generator().manual_seed(0)
    order = torch.rand(members, actions + 1, generator=random).argsort(0)
    levels = torch.linspace(-1, 1, members)[order]
    delays = (4 * margin * levels[:, -1]).clamp(0, 1) * (ensemble.lags > 1)
    return simulator.with_ensemble(ensemble.varied(1 + margin * levels[:, :-1], delays))


def mean_reward(
    simulator: Simulator, agent: Agent, starts: Tensor, horizon: int, learned: Tensor
) -> tuple[Tensor, Tensor]:
    """For a step of these plays: the reward, and the penalties in the same scaled units.

    Gradients reach only the actions that are `learned`.
    """
    player = whole = player_of(agent, soft=True)

    def act(window: Tensor, step: int) -> Tensor:
        action = whole.act(window, step)
        return action.where(learned, action.detach())

    if not learned.all():
        player = Player(act, whole.steps)
    frames = simulator.play(player, starts, horizon)
    played, reward, log = frames[..., PAST:, :], simulator.reward, simulator.log
    weights = (
        simulator.weights(frames, starts) / simulator.steps_left(starts).clamp_max(horizon).sum()
    )
    penalty = _STRAYING * (simulator.outside(played) - _ROOM).relu().sum(-1)
    penalty = penalty + agent.scaler.penalty(played[..., : log.readings])
    rewards = reward(frames) * agent.scaler.reward_scale
    return (weights * rewards).sum(), (weights.detach() * penalty).sum()
