"""A trained policy as a `Controller`, with its limits and fallbacks. No torch."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rlpipe.control import Array, Decision, Readings, Status
from rlpipe.policy.signature import Signature
from rlpipe.spaces.action import Action, Part


class Graph(Protocol):
    """A checkpoint's policy or an ONNX file's, which take and give the same arrays."""

    @property
    def signature(self) -> Signature: ...

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]: ...


class NetworkController:
    """The service, the judge and rollouts in an environment all step a policy through this.

    A row of its state has three values for each part of the action: the last that was applied,
    where the part stood before that, and for how many steps. The graph's own state follows.
    """

    def __init__(self, graph: Graph, action: Action | None = None) -> None:
        """`action` has the limits that hold, if they are not those that it was trained with."""
        self.graph, self.signature = graph, graph.signature
        self.action = action = action or self.signature.action
        self._space, self._frames = self.signature.space, self.signature.history or 0
        self.memory = max(self._frames, action.min_hold, int(action.remembers))
        self._middle = np.array([(part.low + part.high) / 2 for part in action.parts])
        self._slack = np.array([_slack(part) for part in action.parts])

    def start(self, history: Array, held: float = np.inf) -> Array:
        """A part that never moved in this window is taken to have stood for `held` steps.

        The graph has a flag on each frame that is known, so its zeros are a fresh start.
        """
        history, action = np.asarray(history), self._space
        frames = np.zeros((len(history), *self.signature.state_shape))
        if known := min(self._frames, history.shape[1]):
            frames[:, -known:, :-1], frames[:, -known:, -1] = history[:, -known:], 1
        position = np.full((len(history), action.columns), np.nan)
        stood = np.full_like(position, held)
        if history.shape[1]:
            positions = action.decode(history[..., -action.size :])
            position, steps = positions[:, -1], self.action.stood(positions)
            stood = np.where(steps < history.shape[1], steps - 1, held)
        return _joined(position, position, stood, frames)

    def step(self, state: Array, readings: Readings, demand: Status = Status.OK) -> Decision:
        """`demand` asks for a fallback. Where no clone can act, the action is held."""
        last, before, held, frames = self._split(state)
        position = last
        if readings.position is not None:
            told = np.asarray(readings.position, float) + self._space.start
            position = np.where(np.isnan(told), last, told)
        if self.action.min_hold:
            # An amount's position is noisy, so a small move counts only if it was asked for.
            asked = ~np.isclose(last, before) & np.isclose(position, last)
            held = np.where(asked | (abs(position - before) > self._slack), 1, held + 1)
        wanted, frames, status = self._run(frames, readings, position, demand)
        # With no position to hold, the action for the log's mean is left, or else mid-range.
        wanted = np.where(np.isfinite(wanted), wanted, self._middle)
        if (holds := status == Status.HELD).any():
            wanted = np.where(holds[:, None] & self._may_stay(position, readings), position, wanted)
        applied = self.action.apply(wanted, position, held)
        action = (applied - self._space.start).astype(np.float32)
        return Decision(action, _joined(applied, position, held, frames), status)

    def last_action(self, state: Array) -> Array:
        """In the actuator's own values and in float64, so that no rounding crosses a limit."""
        return self._split(state)[0]

    def taken_over(self, state: Array, other: "NetworkController") -> Array:
        """From another policy's state: the same positions, and as much history as fits."""
        old, new = other.signature, self.signature
        *theirs, their_frames = other._split(state)
        *own, frames = self._split(self.start(np.zeros((len(state), 0, 0)), held=0))
        for column, name in enumerate(new.actions):
            if name in old.actions:
                for values, kept in zip(own, theirs, strict=True):
                    values[:, column] = kept[:, old.actions.index(name)]
        alike = (old.actions, old.space.choices) == (new.actions, new.space.choices)
        known = set(new.observation_names) <= {*old.observation_names} and old.images == new.images
        if old.history and alike and known:
            columns = [old.observation_names.index(name) for name in new.observation_names]
            columns += range(len(old.observation_names), old.state_shape[1])
            # A longer history begins at rest. The last frame has no readings yet to repeat.
            steps = np.arange(old.history - self._frames, old.history)
            kept = (steps >= 0) | (old.history > 1)
            frames[:, kept] = their_frames[:, steps[kept].clip(0)][..., columns]
        return _joined(*own, frames)

    def _split(self, state: Array) -> list[Array]:
        size = self.action.columns
        frames = state[:, 3 * size :].reshape(len(state), *self.signature.state_shape)
        return [*(state[:, n * size : (n + 1) * size] for n in range(3)), frames]

    def _run(
        self, frames: Array, readings: Readings, position: Array, demand: Status
    ) -> tuple[Array, Array, Array]:
        """The graph's action as values, its next state, and each row's status."""
        rows, inputs = len(frames), dict(readings.images or {})
        if demand == Status.CLONE and not self.signature.known_low:
            demand = Status.HELD
        if readings.observation.shape[1]:
            inputs["observation"] = observation = np.array(np.asarray(readings.observation))
            if demand == Status.HELD:  # The graph then marks the gap in its history.
                observation[:, 0] = np.nan
        if readings.mask is not None:
            inputs["action_mask"] = np.asarray(readings.mask)
        if self._frames:
            inputs |= {"position": position.astype(np.float32), "state": frames.astype(np.float32)}
            if demand == Status.CLONE:
                inputs["state"][:, -1, -1] = 2
        outputs = self.graph.run(inputs)
        wanted, frames = outputs["action"].reshape(rows, -1), outputs.get("next_state", frames)
        status = outputs.get("status", np.full(rows, Status.OK))
        # An older export may give no status, or not know a demand for its clone.
        unfit = ~np.isfinite(np.hstack([wanted, np.asarray(readings.observation)])).all(1)
        unfit |= (status != demand) & (demand != Status.OK)
        if demand == Status.HELD and "observation" not in inputs:
            frames = np.zeros_like(frames)
        return wanted.astype(float), frames, np.where(unfit, Status.HELD, status)

    def _may_stay(self, position: Array, readings: Readings) -> Array:
        known = ~np.isnan(position)
        if readings.mask is None:
            return known
        mask = np.asarray(readings.mask) > 0
        here = position - self._space.start == np.arange(mask.shape[1])
        return (mask & here).any(1, keepdims=True)


def _joined(*parts: Array) -> Array:
    return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=float)


def _slack(part: Part) -> float:
    """By how much its position may differ from one step to the next, and not have moved."""
    return 1e-6 if part.values else 0.49 * (part.step or 0.02 * (part.high - part.low))
