"""The `Dynamics` that is fitted: each member a stable linear model and a bounded correction."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional


def hinge(values: Tensor) -> Tensor:
    return functional.softplus(values, beta=4)


def network(inputs: Tensor, weights: list[Tensor], hinged: bool = False) -> Tensor:
    hidden = torch.baddbmm(weights[1], inputs, weights[0])
    for weight, bias in zip(weights[2:-1:2], weights[3::2], strict=True):
        hidden = torch.baddbmm(bias, functional.silu(hidden), weight)
    return (hinge(hidden) if hinged else hidden.sigmoid()).bmm(weights[-1])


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
    """By member: the linear model's and its bias, the correction's linear part, and its network."""
    memory: int
    hinged: bool = False

    @property
    def members(self) -> int:
        return len(self.weights[0])

    def select(self, members: list[int]) -> "Ensemble":
        return replace(self, weights=[each[members] for each in self.weights])

    def start(self, history: Tensor) -> Tensor:
        readings = int((self.seen < self.weights[1].shape[-1]).sum())
        return without_present(history[..., self.seen], readings)

    def step(self, state: Tensor, action: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        linear, bias, direct, *layers = self.weights
        past, position = state.tensor_split([-action.shape[-1]], -1)
        present = given.index_select(-1, self.seen[: -action.shape[-1]])
        inputs = torch.cat([past, present, position, action], -1)
        centred = inputs - self.centre
        near = centred.clamp(self.reach[0], self.reach[1])
        readings = torch.baddbmm(bias, centred, linear).baddbmm(near, direct)
        return readings + network(near, layers, self.hinged), inputs[..., -state.shape[-1] :]

    def linear_part(self) -> "Ensemble":
        """What ridge regression alone makes of the log."""
        linear, bias, *correction = self.weights
        return replace(self, weights=[linear, bias, *(0 * each for each in correction)])
