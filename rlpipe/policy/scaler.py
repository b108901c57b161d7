"""Between raw units and the units that the networks see.

What a policy has seen is a flat observation, or a window if it has a history (policy/history.py).
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.policy.header import Header
from rlpipe.spaces.action import Action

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
    """The limits of the amounts."""
    move_scale: Tensor
    is_amount: Tensor
    permitted: Tensor
    """1 for each value of a choice that its limits ever allow."""
    every_value: Tensor
    held_columns: Tensor
    holds: Tensor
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
        self.space, self.parts = space, parts = header.spaces.action, header.action
        self.choices = sum(space.choices)
        self.mask_entries = header.spaces.mask_entries
        self.alters = bool(self.moves or limits or any(part.step for part in parts.parts))
        """Whether the applied action may not show what the network asked for."""
        self._waits = any(p.values and (p.max_move or p.min_hold > 1) for p in parts.parts)
        amounts = np.array(space.amounts, int)
        self._amounts = Action.of(*(parts.parts[n] for n in amounts)) if len(amounts) else None
        bounds = np.array([space.low, space.high])[:, amounts]
        low, high = np.array(header.scaling.action_range or bounds)
        ones = np.ones(self.choices)
        self._keep(
            mean=header.scaling.observation_mean,
            std=header.scaling.observation_std,
            low=np.take(parts.low, amounts),
            high=np.take(parts.high, amounts),
            centre=np.append((high + low) / 2, 0 * ones),
            half_range=np.append(((high - low) / 2).clip(1e-30), ones),
            is_amount=np.append(np.ones(len(low)), 0 * ones),
            permitted=np.array(
                [
                    value in own.values
                    for part, own in zip(space.parts, parts.parts, strict=True)
                    for value in part.values
                ],
                float,
            ),
            every_value=parts.every_value[:, None],
        )
        if history:
            self._keep(**history.terms(), rest=history.rest, move_scale=history.move_scale or ())
            self._keep(held_columns=np.array(list(history.holds), np.int64))
            self._keep(holds=np.array(list(history.holds.values()), float))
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
        """Pixels come first. With choices their mask comes last, so no network misses it."""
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
        if not (self.choices or self.parts.min_hold or (self.history and self.history.holds)):
            return scaled
        position, held = self._standing(seen.detach())
        waits = []
        if self.history and self.history.holds:
            held_so_far = held.where(~position.isnan(), math.inf)[:, self.held_columns]
            waits = [(1 - held_so_far / self.holds).relu()]
        allowed = self.permitted * torch.ones_like(scaled.sum(1, keepdim=True))
        if self._waits:
            reached = self.parts.apply(self.every_value, position, held, torch)
            allowed = self.space.encode(reached, torch)[..., -self.choices :].amax(0)
        if mask is None and self.mask_entries:
            mask = values[:, self.mask_entries]
        if mask is not None and not self.limits:
            allowed = (mask > 0).float()
        elif mask is not None:  # Where the two leave nothing, the limits win.
            both = allowed * (mask > 0)
            allowed = both.where(both.sum(1, keepdim=True) > 0, allowed)
        return torch.cat([scaled, *waits, allowed], 1)

    def position(self, window: Tensor | None) -> Tensor:
        """Where the actuator stands, encoded."""
        assert window is not None, "this policy's actions depend on the window"
        return window[:, -1, -len(self.rest) :]

    def _standing(self, seen: Tensor | None) -> tuple[Any, Any]:
        """Each part's value and for how long it has been held, where its limits need them."""
        if self.history and seen is not None and (self.parts.min_hold or self.history.holds):
            values = self.space.decode(seen[:, :, -len(self.rest) :], torch)
            return values[:, -1], self.parts.stood(values.detach(), torch).float()
        return self.space.decode(self.position(seen), torch) if self.parts.remembers else None, None

    def _origin(self, seen: Tensor | None) -> tuple[Tensor, Tensor]:
        """What 0 and a step of 1 stand for in a scaled action."""
        if not self.moves:
            return self.centre, self.half_range
        position = self.position(seen)
        return position * self.is_amount if self.choices else position, self.move_scale

    def action(self, raw: Tensor, seen: Tensor | None = None) -> Tensor:
        """Amounts in [-1, 1], and then each choice one-hot."""
        origin, unit = self._origin(seen)
        return ((self.as_position(raw) - origin) / unit).clamp(-1, 1)

    def raw_action(self, scaled: Tensor, seen: Tensor | None = None) -> Tensor:
        """What is applied, as a table holds it."""
        origin, unit = self._origin(seen)
        wanted = self.space.decode(origin + scaled * unit, torch)
        applied: Tensor = self.parts.apply(wanted, *self._standing(seen), xp=torch)
        return applied - self.space.start if self.space.start else applied

    def applied(self, scaled: Tensor, seen: Tensor | None = None) -> Tensor:
        """The same, encoded, for a network's own action, whose choices keep their limits."""
        if self._amounts is None:
            return scaled
        count = self._amounts.size
        origin, unit = self._origin(seen)
        wanted, chosen = torch.addcmul(origin, scaled, unit).tensor_split([count], 1)
        position = held = None
        if self._amounts.remembers:
            assert seen is not None
            past = seen[:, :, -len(self.rest) :][..., :count]
            position = past[:, -1]
            held = self._amounts.stood(past.detach(), torch) if self._amounts.min_hold else None
        return torch.cat([self._amounts.apply(wanted, position, held, torch), chosen], 1)

    def as_position(self, raw: Tensor) -> Tensor:
        """Actions as a table holds them, encoded."""
        start = self.space.start
        encoded: Tensor = self.space.encode(raw + start if start else raw, torch)
        return encoded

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
