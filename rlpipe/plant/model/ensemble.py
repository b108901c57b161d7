"""The `Dynamics` that is fitted: each member a linear model with a small network beside it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


def network(inputs: Tensor, weights: list[Tensor]) -> Tensor:
    """Its last units saturate, so far from the log a member's slopes are its linear model's."""
    hidden = torch.baddbmm(weights[1], inputs, weights[0])
    for weight, bias in zip(weights[2:-1:2], weights[3::2], strict=True):
        hidden = torch.baddbmm(bias, functional.silu(hidden), weight)
    return hidden.sigmoid().bmm(weights[-1])


def without_present(history: Tensor, readings: int) -> Tensor:
    """A flat window that lacks its last readings: the state of whatever remembers a window."""
    return torch.cat([history[..., :-1, :].flatten(-2), history[..., -1, readings:]], -1)


@dataclass(frozen=True)
class Ensemble:
    """Its inputs are a flat window and then the action."""

    tensors: list[Tensor]
    """By member: the inputs' centre, the linear model's weights and bias, and the network's."""
    memory: int

    @property
    def members(self) -> int:
        return len(self.tensors[0])

    def select(self, members: list[int]) -> "Ensemble":
        return Ensemble([each[members] for each in self.tensors], self.memory)

    def start(self, history: Tensor) -> Tensor:
        return without_present(history, self.tensors[2].shape[-1])

    def step(self, state: Tensor, action: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        centre, linear, bias, *weights = self.tensors
        past, position = state.tensor_split([-action.shape[-1]], -1)
        inputs = torch.cat([past, given, position, action], -1)
        centred = inputs - centre
        readings = torch.baddbmm(bias, centred, linear) + network(centred, weights)
        return readings, inputs[..., -state.shape[-1] :]
