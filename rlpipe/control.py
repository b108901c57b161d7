"""What a controller is, and the one loop that runs it against a plant. It needs no torch.

Every array has a row for each rollout or unit, and is in the plant's own units. Arrays are NumPy's,
but torch's in a learned model, so a controller that needs NumPy calls `np.asarray`.

A *window* is `(rows, steps, readings + actions)`, oldest step first. Each step is a *frame*: its
readings, and then the action that was applied before them, with a choice one-hot. So the last frame
has the present readings and the actuator's position.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

Array = Any


class Status(IntEnum):
    OK = 0
    HELD = 1
    """A reading or the network's action was not finite, so the actuator stays where it is."""
    CLONE = 2
    """A reading was far outside the log's range, so the logging controller's clone acted."""


class Readings(NamedTuple):
    """What a controller is told in one period."""

    observation: Array
    """Flat, with NaN for a reading that was lost."""
    position: Array | None = None
    """Where the actuator stands, as a table holds actions. If NaN or None, at the last action."""
    mask: Array | None = None
    """The choices that are allowed."""
    images: Mapping[str, Array] | None = None
    """By the ONNX file's names, unless the observation holds their pixels."""


class Decision(NamedTuple):
    action: Array
    """As a table holds it, and inside its limits. A network in training gives a choice one-hot."""
    state: Array
    status: Array
    """A `Status` for each row."""


class Controller(Protocol):
    """A network, a PID, a clone or a user's function. It keeps nothing between calls.

    All that it remembers is in its state, which is one array. So many rollouts and units can share
    one controller.
    """

    @property
    def memory(self) -> int:
        """How many frames of history `start` can use."""

    def start(self, history: Array) -> Array:
        """The state before the step whose readings end this window. It may have no frames."""

    def step(self, state: Array, readings: Readings) -> Decision: ...


class Plant(Protocol):
    """Several rollouts side by side: copies of an environment, or a learned model's."""

    def history(self, frames: int) -> Array:
        """Of each row, the window with which its rollout begins: at most so many frames."""

    def read(self) -> Readings | None:
        """None once every rollout is over."""

    def apply(self, decision: Decision) -> Sequence[int]:
        """Take one step, and name the rows in which a new rollout begins."""


def run_loop(controller: Controller, plant: Plant) -> None:
    """The plant keeps the record of what happened."""
    state = controller.start(plant.history(controller.memory))
    while (readings := plant.read()) is not None:
        decision = controller.step(state, readings)
        state = decision.state
        if begun := plant.apply(decision):
            state[begun] = controller.start(plant.history(controller.memory)[begun])
