"""A policy in raw units, as the modules that both Python and the ONNX export run."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.control import Status
from rlpipe.policy.scaler import Scaler
from rlpipe.policy.signature import image_inputs

LARGEST_FEATURE = 1e6
"""Far beyond any sound input, and small enough that no layer overflows."""
_NOISE = 0.02
"""Of half an amount's range."""


def finite(values: Tensor) -> Tensor:
    return values.abs() < math.inf  # two ONNX nodes, where `isfinite` takes five


def held_unless_finite(*values: Tensor) -> Tensor:
    """A `Status` for each row."""
    acts = torch.cat([finite(each) for each in values], 1).all(1)
    return (~acts).long() * int(Status.HELD)


class _RawUnits(nn.Module):
    """An actor with its scaling: what it has seen in, actions as a table holds them out."""

    def __init__(self, actor: Any, scaler: Scaler) -> None:
        super().__init__()
        self.actor = actor
        self.scaler = scaler

    def features(self, seen: Tensor, mask: Tensor | None = None) -> Tensor:
        """A reading that is not finite counts as the log's mean."""
        features = self.scaler.observation(seen, mask)
        return features.where(finite(features), 0).clamp(-LARGEST_FEATURE, LARGEST_FEATURE)

    def act(self, seen: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.scaler.raw_action(self.actor.act(self.features(seen, mask)), seen)

    def _for_env(self, raw: Tensor) -> Tensor:
        action = self.scaler.space
        values = (raw + action.start if action.start else raw).reshape(-1, *action.shape)
        return values if action.dtype.startswith("float") else values.round().long()


class Stateless(_RawUnits):
    """For a policy with no history. It knows no position, so its caller must hold the action."""

    def forward(
        self, observation: Tensor, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The action, which is finite even where the `Status` says not to apply it."""
        scaled = self.actor.act(self.features(observation, action_mask))
        action = self._for_env(self.scaler.raw_action(scaled.where(finite(scaled), 0)))
        return action, held_unless_finite(observation, scaled)


class Stateful(_RawUnits):
    """One step of a policy with a history, with its fallbacks.

    The state is the next window but for its last readings, with a flag on each step that is known.
    So zeros are a fresh start, and steps before a start or a gap are filled as at rest.
    """

    usual: Tensor
    lasting: Tensor
    """The entries of a step that count across a gap, since their part has a `min_hold`."""

    def __init__(self, actor: Any, scaler: Scaler) -> None:
        super().__init__(actor, scaler)
        assert scaler.history is not None
        self._history = scaler.history
        usual = nn.functional.pad(scaler.mean[: scaler.spec.size], (0, scaler.spec.pixels))
        self.register_buffer("usual", usual, persistent=False)
        waits = [scaler.parts.parts[column].min_hold > 1 for column in scaler.space.entries]
        lasting = torch.tensor([False] * scaler.readings + waits)
        self.register_buffer("lasting", lasting, persistent=False)
        cloned = bool(getattr(getattr(actor, "amounts", actor), "has_clone", False))
        self.known_range = self._history.known_range() if cloned else None

    def forward(
        self,
        observation: Tensor,
        position: Tensor,
        state: Tensor,
        action_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The action, the next state and a `Status`. `position` is NaN where it is not known."""
        scaler, actor = self.scaler, self.actor
        sound = finite(observation)
        observation = observation.where(sound, self.usual)
        window = self._seen(observation, position, state)
        features = self.features(window, action_mask)
        scaled = actor.act(features)
        status = torch.zeros_like(observation[:, :1], dtype=torch.int64)
        if self.known_range:
            low, high = (observation.new_tensor(each) for each in self.known_range)
            far = ((observation < low) | (observation > high)).any(1, keepdim=True)
            asked = state[:, -1, -1:] > 1  # A flag of 2 asks for the clone.
            far = asked if self._history.loops else far | asked  # A tuned PID holds out there.
            scaled = actor.clone(features).where(far, scaled)
            status = status.masked_fill(far, int(Status.CLONE))
        acts = torch.cat([sound, finite(scaled)], 1).all(1, keepdim=True)
        action = scaler.raw_action(scaled, window)
        action = action.where(acts, self._held(action, window, features))
        steps = scaler.advance(window, action, torch.zeros_like(observation))
        # A step that was held is a gap, before which only `lasting` entries count. -1 marks that.
        last = torch.arange(self._history.steps, device=state.device) == self._history.steps - 1
        known = (acts | last).float()
        flags = 2 * known - 1 if scaler.parts.min_hold else known
        return (
            self._for_env(action),
            torch.cat([steps, flags[:, :, None]], 2),
            status.masked_fill(~acts, int(Status.HELD))[:, 0],
        )

    def _seen(self, observation: Tensor, position: Tensor, state: Tensor) -> Tensor:
        scaler = self.scaler
        steps = state[:, :, :-1]
        known = (state[:, :, -1:] > 0) & finite(steps).all(2, keepdim=True)
        remembered = steps[:, -1, scaler.readings :].where(known[:, -1], scaler.rest)
        told = scaler.space.encode(position, torch)
        stands = told.where(finite(position)[:, list(scaler.space.entries)], remembered)
        if scaler.parts.min_hold:
            # Noise on a position must not count as a change, or its hold would never end.
            near = (stands - remembered).abs() < _NOISE * scaler.half_range
            stands = remembered.where(near & known[:, -1] & self.lasting[scaler.readings :], stands)
            known = known | ((state[:, :, -1:] < 0) & self.lasting & finite(steps))
        now = torch.cat([observation, stands], 1)[:, None]
        return torch.cat([steps.where(known, now)[:, :-1], now], 1)

    def _held(self, action: Tensor, window: Tensor, features: Tensor) -> Tensor:
        """Where the actuator stands, as far as the limits and the mask allow that."""
        scaler, position = self.scaler, self.scaler.position(window)
        if scaler.choices:
            amounts, chosen = position.tensor_split([len(scaler.space.amounts)], 1)
            position = torch.cat([amounts, chosen * features[:, -scaler.choices :]], 1)
        stays: Tensor = scaler.parts.apply(scaler.space.decode(position, torch), xp=torch)
        return (stays - scaler.space.start).where(finite(stays), action)


class WithImages(nn.Module):
    """A graph for inputs of these names, among which images are bytes as the camera gives them."""

    def __init__(self, graph: Stateful | Stateless, names: Sequence[str]) -> None:
        super().__init__()
        self.graph, self._names = graph, names

    def forward(self, *tensors: Tensor) -> Any:
        inputs = dict(zip(self._names, tensors, strict=True))
        parts = [inputs.pop("observation")] if "observation" in inputs else []
        for name, image in image_inputs(self.graph.scaler.spec.images).items():
            parts.append(image.shrink(inputs.pop(name).float(), torch))
        return self.graph(observation=torch.cat(parts, 1), **inputs)
