"""Several MLPs of one shape, evaluated as one batched product for each layer."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

Affine = Callable[[Tensor, Tensor, Tensor], Tensor]
"""`(bias, inputs, weight)` to `inputs @ weight + bias`, each with the members first."""


class StackedMLP(nn.Module):
    """From `(rows, inputs)`, which all members share, to `(members, rows, outputs)`."""

    def __init__(
        self, members: int, inputs: int, hidden: Sequence[int], outputs: int, layer_norm: bool
    ) -> None:
        super().__init__()
        self.members = members
        self.layer_norm = layer_norm
        self.hidden_affine: Affine = torch.baddbmm
        """Serves the products between hidden layers, where nearly all the time goes."""
        self._names = []
        for layer, (fan_in, fan_out) in enumerate(pairwise([inputs, *hidden, outputs])):
            names = (f"weight{layer}", f"bias{layer}")
            for name, rows in zip(names, (fan_in, 1), strict=True):
                values = torch.empty(members, rows, fan_out).uniform_(-1, 1) * fan_in**-0.5
                self.register_parameter(name, nn.Parameter(values))
            self._names.append(names)

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        weight, bias = self._names[index]
        return getattr(self, weight), getattr(self, bias)

    def forward(self, inputs: Tensor, frozen: bool = False, only: Tensor | None = None) -> Tensor:
        """`frozen` lets gradients reach the inputs alone. `only` picks members by number."""
        x = inputs.expand(self.members if only is None else len(only), -1, -1)
        last = len(self._names) - 1
        for index in range(last + 1):
            weight, bias = self.layer(index)
            if frozen:
                weight, bias = weight.detach(), bias.detach()
            if only is not None:
                weight, bias = weight[only], bias[only]
            if index == last:
                break
            x = (self.hidden_affine if index else torch.baddbmm)(bias, x, weight)
            if self.layer_norm:
                x = functional.layer_norm(x, x.shape[-1:])
            x = x.relu_()
        return torch.baddbmm(bias, x.float(), weight)
