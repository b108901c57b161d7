"""Several MLPs of one shape, evaluated together."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

Kernel = Callable[[Tensor, Sequence[Tensor], bool], Tensor]
"""Computes what `dense_mlp` does."""


def dense_mlp(
    inputs: Tensor,
    parameters: Sequence[Tensor],
    layer_norm: bool,
    between_hidden: Callable[[Tensor, Tensor, Tensor], Tensor] = torch.baddbmm,
) -> Tensor:
    """One batched product for each layer. `parameters` are each layer's weight and bias in turn."""
    x = inputs.expand(len(parameters[0]), -1, -1)
    for index in range(0, len(parameters) - 2, 2):
        x = (between_hidden if index else torch.baddbmm)(
            parameters[index + 1], x, parameters[index]
        )
        if layer_norm:
            x = functional.layer_norm(x, [int(x.shape[-1])])  # ONNX's tracer needs a constant
        x = x.relu_()
    return torch.baddbmm(parameters[-1], x.float(), parameters[-2])


class StackedMLP(nn.Module):
    """From `(rows, inputs)`, which all members share, to `(members, rows, outputs)`."""

    def __init__(
        self, members: int, inputs: int, hidden: Sequence[int], outputs: int, layer_norm: bool
    ) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        self.kernel: Kernel = dense_mlp
        for layer, (fan_in, fan_out) in enumerate(pairwise([inputs, *hidden, outputs])):
            for name, rows in (("weight", fan_in), ("bias", 1)):
                values = torch.empty(members, rows, fan_out).uniform_(-1, 1) * fan_in**-0.5
                self.register_parameter(f"{name}{layer}", nn.Parameter(values))

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._parameters.values() if tensor is not None]

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        """Its weight, `(members, inputs, outputs)`, and its bias, `(members, 1, outputs)`."""
        tensors = self._tensors()
        return tensors[2 * index], tensors[2 * index + 1]

    def forward(self, inputs: Tensor, frozen: bool = False, only: Tensor | None = None) -> Tensor:
        """`frozen` lets gradients reach the inputs alone. `only` picks members by number."""
        tensors = self._tensors()
        if frozen:
            tensors = [tensor.detach() for tensor in tensors]
        if only is not None:
            tensors = [tensor[only] for tensor in tensors]
        return self.kernel(inputs, tensors, self.layer_norm)
