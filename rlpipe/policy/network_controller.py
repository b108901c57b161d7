"""A trained policy as a `Controller`, with the limits and fallbacks of its graph. No torch."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rlpipe.control import Array, Decision, Readings, Status
from rlpipe.policy.signature import Signature


class Graph(Protocol):
    """A checkpoint's policy or an ONNX file's, which take and give the same arrays."""

    @property
    def signature(self) -> Signature: ...

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]: ...


class NetworkController:
    """The service, the judge and rollouts in an environment all step a policy through this."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.signature = graph, graph.signature
        self.memory = self.signature.history or 0
        self._first_choice = (self.signature.choices or (0,))[0]

    def start(self, history: Array) -> Array:
        """Each frame has a flag that says that it is known, so zeros are a fresh start."""
        state = np.zeros((len(history), *self.signature.state_shape), np.float32)
        if known := min(self.memory, history.shape[1]):
            state[:, -known:, :-1], state[:, -known:, -1] = np.asarray(history)[:, -known:], 1
        return state

    def step(self, state: Array, readings: Readings) -> Decision:
        rows, inputs = len(state), dict(readings.images or {})
        if readings.observation.shape[1]:
            inputs["observation"] = np.asarray(readings.observation)
        if readings.mask is not None:
            inputs["action_mask"] = np.asarray(readings.mask)
        if self.memory:
            position = np.full((rows, len(self.signature.actions)), np.nan, np.float32)
            if readings.position is not None:
                position[:] = np.asarray(readings.position) + self._first_choice
            inputs |= {"position": position, "state": state}
        outputs = self.graph.run(inputs)
        return Decision(
            outputs["action"].reshape(rows, -1).astype(np.float32) - self._first_choice,
            outputs.get("next_state", state),
            outputs.get("status", np.full(rows, Status.OK)),
        )
