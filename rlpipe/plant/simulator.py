"""A model as a plant to run controllers against, with the log's setpoints, loads and noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rlpipe.control import Controller, Decision, Readings, run_loop
from rlpipe.plant.dynamics import Actuator, Change, Dynamics, predict
from rlpipe.plant.log import PlantLog
from rlpipe.plant.model.actuator import fit_actuator
from rlpipe.plant.model.fitting import fit_ensemble, resamples
from rlpipe.plant.model.regression import Regression
from rlpipe.plant.model.reward import PAST, Reward, fit_reward

_BLOCK = 500_000
"""Values in the windows of one block of rows, so that they stay in the cache."""
_UNSEEN, _LEAST_SHARE = (0.05, 1.0), 0.25
"""What an error in gain, and one in timing, may add to the residuals' variance and yet hide."""
_OPERATING_STEPS = 16
"""A changed gain leaves the mean action of so many steps before a rollout as it is."""
_ROOM = 0.25
"""Where a log has true ends, nothing is known beyond this share of a reading's logged range."""


@dataclass(frozen=True)
class Trajectories:
    """Each tensor starts `(members, rollouts, steps)`."""

    frames: Tensor
    weights: Tensor
    """The probability that each step is reached."""
    parts: dict[str, Tensor]
    """The reward's terms."""
    rewards: Tensor
    """Weighted, and with what is charged for the steps that the model cannot score."""

    def first(self, members: int) -> "Trajectories":
        parts = {text: values[:members] for text, values in self.parts.items()}
        frames, weights = self.frames[:members], self.weights[:members]
        return Trajectories(frames, weights, parts, self.rewards[:members])


@dataclass(frozen=True)
class Simulator:
    actuator: Actuator
    dynamics: Dynamics
    reward: Reward
    log: PlantLog
    """The rows that rollouts start from, and take their setpoints, loads and noise from."""
    whole: PlantLog | None = None
    """The log of which they are a part."""
    change: Change | None = None

    @property
    def known(self) -> PlantLog:
        """What shows the ranges in which the model holds."""
        return self.whole or self.log

    def on(self, log: PlantLog) -> "Simulator":
        return replace(self, log=log)

    def varied(self, members: list[int], gains: Tensor, delays: Tensor) -> "Simulator":
        """These members, with actions that are stronger by a factor and later by part of a step."""
        delays = delays * (self.dynamics.memory > 1)
        fault = (gains[:, None], delays[:, None, None], self.log.actions.mean(0))
        actuator = replace(self.actuator, fault=fault)
        return replace(self, actuator=actuator, dynamics=self.dynamics.select(members))

    def plausible(self, gain: float, delay: float) -> tuple[float, float]:
        """These errors, or a part of each where large moves in the log rule out the whole."""
        gains, delays = torch.tensor([[1.0], [1 + gain], [1.0]]), torch.tensor([0, 0, delay])
        errors = self.varied([0, 0, 0], gains, delays).residuals[..., self.log.predicted]
        added = ((errors[1:] - errors[0]).var(1) / (errors[0].var(0) + 1e-30)).amax(1)
        shares = (torch.tensor(_UNSEEN) / added).sqrt().clamp(_LEAST_SHARE, 1).tolist()
        return gain * shares[0], delay * shares[1]

    def run(
        self,
        controller: Controller,
        starts: Tensor,
        steps: int,
        *,
        noisy: bool = True,
        encoded: bool = False,
    ) -> Tensor:
        """Frames `(members, rollouts, PAST + steps, width)`, from these rows of the log.

        Each member may have its own `starts`. Actions are `encoded` if they are as in a frame.
        """
        added = self.replayed(starts, steps, noisy)
        return Simulation(self, starts, added, encoded).run(controller)

    def replayed(self, starts: Tensor, steps: int, noisy: bool = True) -> Tensor:
        """The log's setpoints and loads, and if `noisy` each member's residuals, as they came."""
        log, members = self.log, self.dynamics.members
        rows = log.following(starts.expand(members, -1), steps)
        if noisy:
            return self.residuals[torch.arange(members)[:, None, None], rows]
        return log.next_frames[rows][..., : log.readings] * (1 - self.predicted)

    def standing(self, starts: Tensor) -> Tensor:
        """The same for a step with no noise, and with the setpoints and loads as they stood."""
        return self.log.frames[starts][..., None, : self.log.readings] * (1 - self.predicted)

    def at_rest(
        self, controller: Controller, starts: Tensor, load: Tensor, shift: Tensor | float = 0.0
    ) -> Tensor:
        """Each step's frame, with nothing but what is `standing`.

        `load` is added to the actions' effect, and `shift` to the readings. Each starts
        `(rollouts, steps)`.
        """
        added = (self.standing(starts) + shift).expand(self.dynamics.members, -1, load.shape[1], -1)
        return Simulation(self, starts, added, load=load).run(controller)[:, :, PAST:]

    def logged(self, starts: Tensor, steps: int) -> Tensor:
        """The same for the logged actions, which give the log back in every member."""
        rows = self.log.following(starts, steps)
        frames = torch.cat([self.log.windows(starts, PAST), self.log.next_frames[rows]], 1)
        return frames.expand(self.dynamics.members, -1, -1, -1)

    def scored(self, frames: Tensor, left: Tensor, room: float | None = None) -> Trajectories:
        """Only the first `left` steps of a rollout count.

        A step earns the log's lowest reward if its own has no value, or once a reading has left
        its logged range by the share `room`. Where episodes end, leaving earns at most 0.
        """
        worst, ends = float(self.log.rewards.min()), self.reward.ends is not None
        room = room or (_ROOM if ends else torch.inf)
        outside = self.outside(frames.detach()[..., PAST - 1 : -1, :])[..., : self.log.readings]
        known = (outside.amax(-1) < room).cummin(-1).values
        goes_on = (1 - self.reward.ending(frames)).clamp_min(1e-6).where(known, 1)
        reached = torch.nn.functional.pad(goes_on[..., :-1].log().cumsum(-1), (1, 0)).exp()
        reached = reached * (torch.arange(known.shape[-1]) < left[..., None])
        parts = self.reward.parts(frames)
        rewards = torch.stack(list(parts.values())).double().sum(0).nan_to_num(worst, worst, worst)
        rewards = reached * rewards.where(known, min(worst, 0) if ends else worst)
        parts = {text: values.nan_to_num(0, 0, 0) for text, values in parts.items()}
        return Trajectories(frames[..., PAST:, :], reached * known, parts, rewards)

    @cached_property
    def best_reward(self) -> float:
        """Rewards are sized by how far they lie from this, which a constant leaves alone.

        Where episodes end, a constant is no offset but a reward for going on, so this is 0.
        """
        return 0.0 if self.reward.ends else float(self.log.rewards.quantile(0.99))

    @cached_property
    def residuals(self) -> Tensor:
        """What each member failed to foresee in each row: noise, upsets and its own error."""
        log, parts = self.log, []
        size = self.dynamics.members * (self.dynamics.memory + 1) * log.width
        for rows in torch.split(log.rows, max(32, _BLOCK // size)):
            history, position = self.history(rows[None])
            action = self.actuator.effect(position, self._followed.actions[rows])
            predicted = predict(self.dynamics, history, action) * self.predicted
            parts.append(log.next_frames[rows, : log.readings] - predicted)
        residuals = torch.cat(parts, 1)
        residuals[:, log.terminated.nonzero(), log.predicted] = 0  # the log may have a filler there
        return residuals

    def history(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The members' windows at these rows, and where the actuator stands there."""
        members, memory = self.dynamics.members, self.dynamics.memory
        window = self._followed.windows(rows, memory + 1).expand(members, -1, -1, -1)
        readings, positions = window.tensor_split([self.log.readings], -1)
        before, after = positions[:, :, :-1], positions[:, :, 1:]
        effects = self.actuator.effect(before.flatten(1, 2), after.flatten(1, 2)).view_as(after)
        return torch.cat([readings[:, :, 1:], effects], -1), positions[:, :, -1]

    @cached_property
    def _followed(self) -> PlantLog:
        return self.actuator.followed(self.log)

    @cached_property
    def predicted(self) -> Tensor:
        """1 for each reading that comes from the model, and 0 for a setpoint or a load."""
        return torch.eye(self.log.readings)[self.log.predicted].sum(0)

    @cached_property
    def walls(self) -> tuple[Tensor, Tensor]:
        """The log's. An exact reading that gathers at ±x, as a cosine does, is bound there too."""
        log = self.known
        low, high, readings = (x[..., : log.readings] for x in (log.low, log.high, log.frames))

        def wall(edge: Tensor, otherwise: Tensor) -> Tensor:
            at_edge = ((readings - edge).abs() <= 0.002 * (high - low)).float().mean(0)
            bound = (at_edge > 0.002) & ((low + high).abs() < 0.01 * (high - low))
            return edge.where(bound & (self.dynamics.memory == 1), otherwise)

        given = self.predicted == 0  # A test may step a setpoint that never moved.
        lowest, highest = wall(low, log.walls[0]), wall(high, log.walls[1])
        return lowest.masked_fill(given, -torch.inf), highest.masked_fill(given, torch.inf)

    def starting_rows(self) -> Tensor:
        return self.log.with_history(self.dynamics.memory)

    def steps_left(self, starts: Tensor) -> Tensor:
        """A gap in the log ends a rollout. A true end does not, as another policy may avoid it."""
        left = self.log.left[starts]
        return torch.where(self.log.terminated[starts + left - 1] > 0, self.log.size, left)

    def outside(self, frames: Tensor) -> Tensor:
        """How far each value lies outside the logged range, as a share of that range."""
        low, high = self.known.low, self.known.high
        return (frames - frames.clamp(low, high)).abs() / torch.where(high > low, high - low, 1.0)


def fit_simulator(
    log: PlantLog, formula: str | None, lags: int, members: int, hidden: Sequence[int], steps: int
) -> Simulator:
    actuator = fit_actuator(log, lags)
    regression = Regression(actuator.followed(log), lags, log.transitions(lags))
    ensemble = fit_ensemble(regression, resamples(members), hidden, steps)
    return Simulator(actuator, ensemble, fit_reward(log, ensemble, formula, 2 * steps), log)


class Simulation:
    """The `Plant` of one run.

    `added` has what each step adds to the predicted readings, and the others' values. With a
    member's residuals in it, the logged actions would give the log back.
    """

    def __init__(
        self,
        simulator: Simulator,
        starts: Tensor,
        added: Tensor,
        encoded: bool = False,
        load: Tensor | None = None,
    ) -> None:
        log, members = simulator.log, simulator.dynamics.members
        self._simulator, self._encoded = simulator, encoded
        self._starts = starts.expand(members, -1)
        self._added, self._load = list(added.unbind(2))[::-1], load
        history, self._position = simulator.history(self._starts)
        self._state: Any = simulator.dynamics.start(history)
        if change := simulator.change:
            past = log.windows(self._starts, max(change.weights.shape[2], _OPERATING_STEPS))
            self._centre = past[..., log.readings :].mean(2)
            self._recent = past[:, :, -change.weights.shape[2] :, log.readings :]
        self.frames = list(log.windows(self._starts, PAST).unbind(2))
        self._readings = self.frames[-1][..., : log.readings]
        self._action = log.decoded(self.frames[-1]).flatten(0, 1)

    def run(self, controller: Controller) -> Tensor:
        run_loop(controller, self)
        return torch.stack(self.frames, 2)

    def history(self, frames: int) -> Tensor:
        return self._simulator.log.windows(self._starts.flatten(), max(frames, 1))

    def read(self) -> Readings | None:
        return Readings(self._readings.flatten(0, 1), self._action) if self._added else None

    def apply(self, decision: Decision) -> Sequence[int]:
        simulator, before = self._simulator, self._position
        self._action = torch.as_tensor(decision.action, dtype=torch.float32)
        command = self._action if self._encoded else simulator.log.encoded(self._action)
        command = command.reshape(before.shape)
        mended = simulator.change.mended if simulator.change else None
        self._position = simulator.actuator.move(before, command, mended)
        effect = simulator.actuator.effect(before, self._position)
        if simulator.change:
            self._recent = torch.cat([self._recent[:, :, 1:], effect[:, :, None]], 2)
            effect = simulator.change.effect(self._recent, self._centre)
        if self._load is not None:
            effect = effect + self._load[:, -len(self._added)]
        predicted, self._state = simulator.dynamics.step(self._state, effect, self._readings)
        readings = torch.addcmul(self._added.pop(), predicted, simulator.predicted)
        self._readings = readings.clamp(*simulator.walls)
        self.frames.append(torch.cat([self._readings, command], -1))
        return ()
