"""What a model of a plant is, and the actuator that stands before it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from rlpipe.plant.log import PlantLog

_CHUNK, _WARM_UP = 200, 400


class Dynamics(Protocol):
    """Several members, which differ where the log leaves the plant open.

    Every tensor starts `(members, rollouts)`, is in the plant's units, and passes gradients. The
    simulator adds the noise, and puts in the setpoints and loads.
    """

    @property
    def members(self) -> int: ...

    @property
    def memory(self) -> int:
        """How many frames `start` takes: 1 if the present readings hold the whole state."""

    def select(self, members: list[int]) -> "Dynamics":
        """These members, in this order. One may come several times."""

    def start(self, history: Tensor) -> Any:
        """The state before the step whose readings end this window."""

    def step(self, state: Any, action: Tensor, given: Tensor) -> tuple[Tensor, Any]:
        """The next readings and state. `given` is the present observation, as it turned out."""


def predict(dynamics: Dynamics, history: Tensor, action: Tensor) -> Tensor:
    """One step on from these windows, in every member."""
    history = history.expand(dynamics.members, -1, -1, -1)
    action = action.expand(dynamics.members, -1, -1)
    return dynamics.step(dynamics.start(history), action, history[..., -1, : -action.shape[-1]])[0]


@dataclass(frozen=True)
class Change:
    """A plant that is no longer as the log knew it, in another way for each member."""

    gains: Tensor
    weights: Tensor
    """`(members, 1, steps, actions)`: of the last actions, the oldest first."""
    mended: Tensor | None = None
    """Whether each member's valve, if it sticks, does so no longer."""

    @classmethod
    def of(cls, factors: Sequence[tuple[float, float]], dead_times: Tensor) -> "Change":
        """From each member's factors on the gain, and on each action's dead time in steps."""
        gains, delays = torch.tensor(factors).T
        later = (delays[:, None, None, None] - 1) * dead_times
        ages = torch.arange(math.ceil(later.max()), -1, -1)[:, None]
        return cls(gains[:, None, None], (1 - (ages - later).abs()).relu())

    def effect(self, recent: Tensor, centre: Tensor) -> Tensor:
        return torch.addcmul(centre, self.gains, (recent * self.weights).sum(2) - centre)


@dataclass(frozen=True)
class Actuator:
    """From commands to positions, and from those to what acts on the plant.

    A logging controller seldom asks for much at once, so a model of the commands alone would
    promise a bolder policy more than a slow actuator can give. One that sticks makes a
    bolder policy hunt.
    """

    slew: Tensor | None = None
    """The most that each action travels in a step."""
    stiction: Tensor | None = None
    """How far each command must be for the valve to move, and how far short of it that stops."""
    fault: tuple[Tensor, Tensor, Tensor] | None = None
    """Each member's gain, its delay as a part of a step, and the action that no gain moves."""

    def move(self, position: Tensor, command: Tensor, mended: Tensor | None = None) -> Tensor:
        if self.slew is None and self.stiction is None:
            return command
        pull = command - position
        if self.stiction is not None:
            band, short = (
                self.stiction if mended is None else self.stiction[:, None, None] * ~mended
            )
            # The gradient is that of a free valve, since a stuck one has none.
            pull = pull + ((pull - pull.sign() * short) * (pull.abs() > band) - pull).detach()
        return position + (pull if self.slew is None else pull.clamp(-self.slew, self.slew))

    def effect(self, before: Tensor, position: Tensor) -> Tensor:
        if self.fault is None:
            return position
        gain, delay, centre = self.fault
        return torch.addcmul(centre, gain, position.lerp(before, delay) - centre)

    def followed(self, log: PlantLog) -> PlantLog:
        """The log with positions for its commands."""
        if self.slew is None and self.stiction is None:
            return log
        return log.with_actions(self.positions(log.actions, log.age))

    def positions(self, commands: Tensor, ages: Tensor) -> Tensor:
        """Chunks of rows run side by side. A stretch starts at its command, at the age of 0."""
        rows = torch.arange(0, len(ages), _CHUNK) + torch.arange(-_WARM_UP, _CHUNK)[:, None]
        rows = rows.clamp(0, len(ages) - 1)
        positions = deque([commands[rows[0]]], _CHUNK)
        for step in rows:
            command = commands[step]
            positions.append(self.move(positions[-1], command).where(ages[step, None] > 0, command))
        return torch.stack([*positions], 1).flatten(0, 1)[: len(ages)]
