"""Between raw units and the units that the networks see.

What a policy has seen is a flat observation, or a window if it has a history (policy/history.py).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.policy.header import Header

PENALTY = 10.0
"""What a reading costs when it is a usual deviation past its limit, in typical rewards."""
MARGIN = 0.1
"""The cost begins this share of that deviation inside the limit, or noise would cross it."""


class Scaler(nn.Module):
    mean: Tensor
    std: Tensor
    plus: Tensor
    minus: Tensor
    weight: Tensor
    rest: Tensor
    centre: Tensor
    half_range: Tensor
    low: Tensor
    high: Tensor
    move_scale: Tensor
    least_move: Tensor
    most_move: Tensor
    limited: Tensor
    """The entries of an observation that have limits."""
    floor: Tensor
    ceiling: Tensor
    slope: Tensor

    def __init__(self, header: Header) -> None:
        super().__init__()
        self.reward_scale = header.scaling.reward_scale
        self.history, self.limits = history, limits = header.history, header.limits
        self.moves = bool(history and history.moves)
        self.spec = header.spaces.observation
        self.readings = self.spec.flat_size
        action = header.spaces.action
        self.choices = action.size if action.kind == "discrete" else 0
        self.mask_entries = header.spaces.mask_entries
        spanned = header.scaling.action_range or (action.low, action.high)
        low, high = torch.tensor(spanned, dtype=torch.float64)
        self._keep(mean=header.scaling.observation_mean, std=header.scaling.observation_std)
        self._keep(low=header.action_range[0], high=header.action_range[1])
        self._keep(centre=(high + low) / 2, half_range=((high - low) / 2).clamp_min(1e-30))
        if history:
            self._keep(**history.terms(), rest=history.rest)
        if history and history.move_scale:
            both = zip(history.move_scale, header.max_move, strict=True)
            most = torch.tensor([min(scale, limit or scale) for scale, limit in both])
            self._keep(move_scale=history.move_scale, least_move=-most, most_move=most)
        readings = limits.readings if limits else ()
        self.penalises = bool(readings)
        self._keep(
            limited=torch.tensor([each.entry for each in readings], dtype=torch.int64),
            floor=[-math.inf if r.low is None else r.low + MARGIN * r.scale for r in readings],
            ceiling=[math.inf if r.high is None else r.high - MARGIN * r.scale for r in readings],
            slope=[PENALTY / each.scale for each in readings],
        )

    def _keep(self, **values: Any) -> None:
        for name, value in values.items():
            tensor = torch.as_tensor(value)
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            self.register_buffer(name, tensor, persistent=False)  # the header has them

    def observation(self, seen: Tensor, mask: Tensor | None = None) -> Tensor:
        """Pixels come first. With discrete actions the mask comes last, so no network misses it."""
        if not self.spec.images:
            return self.features(seen, mask)
        first, last = self.spec.size, self.readings
        rest = torch.cat([seen[..., :first], seen[..., last:]], seen.ndim - 1)
        return self.with_pixels(seen[..., first:last], self.features(rest, mask))

    @staticmethod
    def with_pixels(pixels: Tensor, features: Tensor) -> Tensor:
        return torch.cat([pixels.flatten(1) / 128 - 1, features], 1)

    def features(self, seen: Tensor, mask: Tensor | None = None) -> Tensor:
        """Of readings alone."""
        values = seen
        if self.history:
            flat = seen.flatten(1)
            subtracted = flat.index_select(1, self.minus) * self.weight
            values = flat.index_select(1, self.plus) - subtracted
        scaled = (values - self.mean) / self.std
        if not self.choices:
            return scaled
        if mask is None:
            entries = self.mask_entries
            mask = values[:, entries] if entries else values.new_ones(seen.shape[0], self.choices)
        return torch.cat([scaled, (mask > 0).float()], dim=1)

    def position(self, window: Tensor | None) -> Tensor:
        """Where the actuator stands."""
        assert window is not None, "this policy's actions are moves, which need the window"
        return window[:, -1, -len(self.rest) :]

    def action(self, raw: Tensor, seen: Tensor | None = None) -> Tensor:
        """In [-1, 1], or a one-hot choice."""
        if self.choices:
            return nn.functional.one_hot(raw[:, 0].long(), self.choices).float()
        if self.moves:
            return ((raw - self.position(seen)) / self.move_scale).clamp(-1, 1)
        return ((raw - self.centre) / self.half_range).clamp(-1, 1)

    def raw_action(self, scaled: Tensor, seen: Tensor | None = None) -> Tensor:
        """Inside its limits. If the actuator stands outside the range, the range wins."""
        if self.choices:
            return scaled.argmax(1, keepdim=True).float()
        if self.moves:
            move = (scaled * self.move_scale).clamp(self.least_move, self.most_move)
            raw = self.position(seen) + move
        else:
            raw = scaled * self.half_range + self.centre
        return raw.clamp(self.low, self.high)

    def as_position(self, raw: Tensor) -> Tensor:
        """Actions as a table holds them, as a window does."""
        if not self.choices:
            return raw
        return (raw == torch.arange(self.choices, device=raw.device)).float()

    def advance(self, seen: Tensor, raw: Tensor, observation: Tensor) -> Tensor:
        """What has been seen once the action `raw` has led to `observation`."""
        if not self.history:
            return observation
        step = torch.cat([observation, self.as_position(raw)], 1)
        return torch.cat([seen[:, 1:], step[:, None]], 1)

    def penalty(self, observation: Tensor) -> Tensor:
        """What readings beyond their limits cost, in the units of scaled rewards."""
        return self.penalty_of(observation.index_select(-1, self.limited))

    def penalty_of(self, limited: Tensor) -> Tensor:
        """The same, from the entries that have limits."""
        return ((limited - self.ceiling).relu() + (self.floor - limited).relu()) @ self.slope
