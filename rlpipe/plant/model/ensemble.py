"""The `Dynamics` that is fitted: each member a stable linear model and a bounded correction."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

_SHARP, _WIDE, _LEAK = 4, 8, 0.5


def hinges(inputs: Tensor, weights: list[Tensor], action: Tensor | None = None) -> Tensor:
    """The last hidden values are gates, by which each output is stronger or weaker.

    A setpoint beyond its loop's reach has no slope, and training would never bring it back. So
    the `action`, which ends the inputs, gets a part of the slope that wide corners would give it.
    """
    first, bias, last = weights
    units, gates = inputs.bmm(first).tensor_split([count := bias.shape[-1]], -1)
    efforts = functional.softplus(units := units + bias, beta=_SHARP)
    if action is not None and action.requires_grad:
        slopes = _LEAK * ((units / _WIDE).sigmoid() - (_SHARP * units).sigmoid()).detach()
        pushed = (action - action.detach()).bmm(first[:, -action.shape[-1] :, :count])
        efforts = efforts + slopes * pushed
    return efforts.bmm(last) * (1 + gates)


def network(inputs: Tensor, weights: list[Tensor]) -> Tensor:
    hidden = torch.baddbmm(weights[1], inputs, weights[0])
    for weight, bias in zip(weights[2:-1:2], weights[3::2], strict=True):
        hidden = torch.baddbmm(bias, functional.silu(hidden), weight)
    return hidden.sigmoid().bmm(weights[-1])


def without_present(history: Tensor, readings: int) -> Tensor:
    """A flat window that lacks its last readings: the state of whatever remembers a window."""
    return torch.cat([history[..., :-1, :].flatten(-2), history[..., -1, readings:]], -1)


@dataclass(frozen=True)
class Ensemble:
    """Its inputs are a flat window of the columns that it sees, and then the action.

    The correction takes them no further than `reach`. So far from the log a member's slopes are its
    linear model's, and whatever the correction has learned, a rollout cannot run away.
    """

    seen: Tensor
    centre: Tensor
    reach: Tensor
    """The least and the greatest inputs, less the centre."""
    weights: list[Tensor]
    """By member: the linear model's and its bias, the same of the correction, and its network."""
    memory: int
    hinged: bool = False

    @property
    def members(self) -> int:
        return len(self.weights[0])

    def select(self, members: list[int]) -> "Ensemble":
        return replace(self, weights=[each[members] for each in self.weights])

    def start(self, history: Tensor) -> Tensor:
        readings = int((self.seen < self.weights[1].shape[-1]).sum())
        seen = history.flatten(0, -2).index_select(1, self.seen)
        return without_present(seen.view(*history.shape[:-1], len(self.seen)), readings)

    def step(self, state: Tensor, action: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        linear, bias, direct, constant, *layers = self.weights
        past, position = state.tensor_split([-action.shape[-1]], -1)
        present = given.index_select(-1, self.seen[: -action.shape[-1]])
        inputs = torch.cat([past, present, position, action], -1)
        centred = inputs - self.centre
        near = centred.clamp(self.reach[0], self.reach[1])
        readings = torch.baddbmm(bias + constant, centred, linear).baddbmm(near, direct)
        curved = hinges(near, layers, action) if self.hinged else network(near, layers)
        return readings + curved, inputs[..., -state.shape[-1] :]

    def linear_part(self) -> "Ensemble":
        """What ridge regression alone makes of the log."""
        linear, bias, *correction = self.weights
        return replace(self, weights=[linear, bias, *(0 * each for each in correction)])
