"""Playing a controller in an ensemble, against the setpoints, loads and noise of the log."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rlpipe.plant.controllers.clone import seen_by, steps_of
from rlpipe.plant.log import Log
from rlpipe.plant.model.actuator import moved, with_positions
from rlpipe.plant.model.ensemble import Ensemble, inputs_of
from rlpipe.plant.model.reward import PAST, Reward
from rlpipe.policy.agent import Agent


@dataclass(frozen=True)
class Player:
    act: Callable[[Tensor, int], Tensor]
    """From windows and the step's number to actions, as a frame holds them."""
    steps: int = 1
    """Of the windows that it needs."""


def player_of(agent: Agent, soft: bool = False) -> Player:
    """With `soft`, a discrete choice is drawn, and carries the gradient of its probabilities."""
    policy: Any = agent.policy

    def act(window: Tensor, step: int) -> Tensor:
        return choose(seen_by(agent, window).to(agent.scaler.mean.device)).cpu()

    def choose(seen: Tensor) -> Tensor:
        features = agent.scaler.observation(seen)
        if soft and agent.discrete:
            return torch.nn.functional.gumbel_softmax(policy.scores(features), hard=True)
        scaled: Tensor = policy.act(features)
        return scaled if agent.discrete else agent.scaler.raw_action(scaled, seen)

    return Player(act, steps_of(agent))


@dataclass(frozen=True)
class Simulator:
    ensemble: Ensemble
    reward: Reward
    log: Log
    slew: Tensor
    """The most that each actuator travels in a step."""

    @cached_property
    def _slow(self) -> bool:
        return bool(self.slew.isfinite().any())

    @cached_property
    def _followed(self) -> Log:
        return with_positions(self.log, self.slew)

    @cached_property
    def residuals(self) -> Tensor:
        return self.ensemble.residuals(self._followed)

    @cached_property
    def _walls(self) -> tuple[Tensor, Tensor]:
        """Far outside the log, but near enough that an unstable play stays finite.

        An exact reading that piles up at ±x, as a cosine or a clipped speed does, is bound there.
        """
        log = self.log
        low, high, readings = (
            each[..., : log.readings] for each in (log.low, log.high, log.frames)
        )

        def room(edge: Tensor) -> Tensor:
            at_edge = ((readings - edge).abs() <= 0.002 * (high - low)).float().mean(0)
            bound = (at_edge > 0.002) & ((low + high).abs() < 0.01 * (high - low))
            return 2 * (high - low) * ~(bound & (self.ensemble.lags == 1))

        return low - room(low), high + room(high)

    def on(self, log: Log) -> "Simulator":
        return replace(self, log=log)

    def with_ensemble(self, ensemble: Ensemble) -> "Simulator":
        return replace(self, ensemble=ensemble)

    def start(self, rows: Tensor) -> Tensor:
        """The models' windows at these rows, which hold the actuator's positions."""
        return self._followed.windows(rows, self.ensemble.lags)

    def step(self, window: Tensor, command: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
        """The next readings and window.

        Rows come by member, and `added` is `(members, rows, readings)`.
        """
        position = command
        if self._slow:
            position = moved(window[:, -1, self.log.readings :], command, self.slew)
        inputs = inputs_of(window, position)
        readings = self.ensemble(inputs.view(len(added), -1, inputs.shape[1])) + added
        readings = readings.clamp(*self._walls).flatten(0, 1)
        kept = window.flatten(1)[:, window.shape[2] :]
        return readings, torch.cat([kept, readings, position], 1).view_as(window)

    def play(self, player: Player, starts: Tensor, steps: int, noisy: bool = True) -> Tensor:
        """Frames `(members, plays, PAST + steps, width)`, from each member's own `starts`.

        A member's residuals are added as they came, so the logged actions would give the log back.
        Without `noisy`, only the replayed readings come from the log.
        """
        log, rows = self.log, self.log.following(starts, steps)
        if noisy:
            added = self.residuals[torch.arange(len(starts))[:, None, None], rows]
        else:
            added = log.next_frames[rows][..., : log.readings]
            added[..., log.predicted] = 0
        window, seen = self.start(starts.flatten()), log.windows(starts.flatten(), player.steps)
        shared = not self._slow and player.steps <= self.ensemble.lags
        frames = list(log.windows(starts.flatten(), PAST).unbind(1))
        for step, each in enumerate(added.unbind(2)):
            command = player.act(seen, step)
            readings, window = self.step(window, command, each)
            frames.append(torch.cat([readings, command], 1))
            seen = window if shared else torch.cat([seen[:, 1:], frames[-1][:, None]], 1)
        return torch.unflatten(torch.stack(frames, 1), 0, starts.shape)

    def starting_rows(self) -> Tensor:
        return self.log.with_history(self.ensemble.lags)

    def steps_left(self, starts: Tensor) -> Tensor:
        """A gap in the log ends a play. A true end does not, since another policy may avoid it."""
        left = self.log.left[starts]
        return torch.where(self.log.terminated[starts + left - 1] > 0, self.log.size, left)

    def weights(self, frames: Tensor, starts: Tensor) -> Tensor:
        """For each step of a play, the probability that it is reached."""
        steps = frames.shape[-2] - PAST
        counted = (torch.arange(steps) < self.steps_left(starts)[..., None]).float()
        if self.reward.ends is None:
            return counted
        goes_on = (1 - self.reward.ending(frames)[..., :-1]).clamp_min(1e-6)
        if self.log.rewards.mean() > 0:  # an end is a failure, as is a state that no model has seen
            goes_on = goes_on.where(self.outside(frames[..., PAST:-1, :]).amax(-1) < 0.25, 1e-6)
        return counted * torch.nn.functional.pad(goes_on.log().cumsum(-1), (1, 0)).exp()

    def outside(self, frames: Tensor) -> Tensor:
        """How far each value lies outside the logged range, as a share of that range."""
        low, high = self.log.low, self.log.high
        return (frames - frames.clamp(low, high)).abs() / torch.where(high > low, high - low, 1.0)
