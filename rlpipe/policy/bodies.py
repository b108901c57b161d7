"""What computes a network: our stacked MLP or the user's modules, and an encoder for images."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlpipe.config.control import NetworkSettings
from rlpipe.errors import InputError
from rlpipe.spaces.images import ImagePart

Factory = Callable[[str, int, int], nn.Module]
"""Given a role (`actor`, `critic` or `value`) and two sizes, a module from rows to rows."""
Kernel = Callable[[Tensor, Sequence[Tensor], bool], Tensor]
"""Computes what `dense_mlp` does."""
CHANNELS = (16, 32, 32)
FEATURES = 64
"""For each image."""
_SMALLEST_MAP = 4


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


class UsersBody(nn.Module):
    """The user's modules, behind `StackedMLP`'s interface."""

    def __init__(
        self, factory: Factory, role: str, members: int, inputs: int, outputs: int
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.members = nn.ModuleList(_made(factory, role, inputs, outputs) for _ in range(members))
        self.gain = nn.Parameter(torch.ones(members, 1, outputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        """Only the last layer is ours. It lets learners set where the outputs start."""
        assert index == -1
        return self.gain, self.bias

    def forward(self, inputs: Tensor, frozen: bool = False, only: Tensor | None = None) -> Tensor:
        if frozen:
            detached = {name: weight.detach() for name, weight in self.named_parameters()}
            values: Tensor = torch.func.functional_call(self, detached, (inputs, False, only))
            return values
        values = torch.stack([member(inputs) for member in self.members]) * self.gain + self.bias
        return values if only is None else values[only]


def _made(factory: Factory, role: str, inputs: int, outputs: int) -> nn.Module:
    call = f"network.factory({role!r}, {inputs}, {outputs})"
    try:
        module: object = factory(role, inputs, outputs)
        if not isinstance(module, nn.Module):
            raise TypeError(f"it returned a {type(module).__name__} and not a torch.nn.Module")
        # For good: an actor must be the same function when it collects, learns and serves.
        module.eval()
        with torch.no_grad():
            shape = tuple(module(torch.zeros(2, inputs)).shape)  # also sizes lazy layers
            remembers = shape == (2, outputs) and _mixes_rows(module, inputs)
    except Exception as error:
        raise InputError(f"{call} failed: {type(error).__name__}: {error}") from error
    if shape != (2, outputs):
        raise InputError(f"{call} must map (rows, {inputs}) to (rows, {outputs}): got {shape}.")
    if remembers:
        raise InputError(
            f"The output of {call} for a row depends on more than that row, as a recurrent "
            "layer's does. The rows of a batch are unrelated steps. To let the policy see earlier "
            "steps, set `history`."
        )
    return module


def _mixes_rows(module: nn.Module, inputs: int) -> bool:
    """Whether a row's output changes with its neighbours, or from one call to the next."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    # A layer that starts at zero would hide what comes before it.
    awake = {name: draw(p.shape).to(p) for name, p in module.named_parameters() if not p.any()}
    rows, others = draw(3, inputs), draw(3, inputs)
    others[1] = rows[1]
    first, second = (torch.func.functional_call(module, awake, x)[1] for x in (rows, others))
    return not torch.allclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True)


def make_body(
    role: str, inputs: int, outputs: int, network: NetworkSettings, factory: Factory | None
) -> StackedMLP | UsersBody:
    members = network.critics if role == "critic" else 1
    if factory:
        return UsersBody(factory, role, members, inputs, outputs)
    layer_norm = network.layer_norm and role != "actor"
    return StackedMLP(members, inputs, network.hidden, outputs, layer_norm)


class Encoder(nn.Module):
    """From `(rows, channels, height, width)` in [-1, 1] to features."""

    def __init__(self, height: int, width: int, channels: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList()
        for inputs, outputs in pairwise([channels, *CHANNELS]):
            stride = 2 if min(height, width) > _SMALLEST_MAP else 1
            self.convolutions.append(nn.Conv2d(inputs, outputs, 3, stride, padding=1))
            height, width = -(-height // stride), -(-width // stride)
        self.dense = nn.Linear(CHANNELS[-1] * height * width + channels, FEATURES)
        self.norm = nn.LayerNorm(FEATURES)
        # With torch's own start, the biases drown a picture's details for hundreds of updates.
        layers: list[Any] = [*self.convolutions, self.dense]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        # So would a plain background, so each channel's mean goes round the convolutions.
        means = images.mean((2, 3), keepdim=True)
        maps = images - means
        for convolution in self.convolutions:
            maps = convolution(maps).relu_()
        return torch.tanh(self.norm(self.dense(torch.cat([maps.flatten(1), means.flatten(1)], 1))))


class ImageBody(nn.Module):
    """A body for rows that begin with pixels: every image of the oldest step, and so on."""

    def __init__(self, images: Sequence[ImagePart], steps: int, inner: Any) -> None:
        super().__init__()
        self._shapes, self._steps = [image.small for image in images], steps
        self._sizes = [image.size for image in images]
        self.encoders = nn.ModuleList(Encoder(h, w, steps * c) for h, w, c in self._shapes)
        self.inner = inner

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        layer: tuple[Tensor, Tensor] = self.inner.layer(index)
        return layer

    def encode(self, inputs: Tensor, frozen: bool = False) -> Tensor:
        """The rows with features in place of their pixels."""
        count = self._steps * sum(self._sizes)
        pixels = inputs.detach()[:, :count].reshape(-1, self._steps, sum(self._sizes))
        features = []
        for encoder, image, (height, width, channels) in zip(
            self.encoders, pixels.split_with_sizes(self._sizes, 2), self._shapes, strict=True
        ):
            # Steps are stacked as channels, which lie last in memory, where a CPU is quickest.
            stack = image.reshape(-1, self._steps, height * width, channels).transpose(1, 2)
            stack = stack.reshape(-1, height, width, self._steps * channels).permute(0, 3, 1, 2)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
                features.append(encoder(stack))
        return torch.cat([*features, inputs[:, count:]], 1)

    def forward(self, inputs: Tensor, frozen: bool = False, only: Tensor | None = None) -> Tensor:
        values: Tensor = self.inner(self.encode(inputs, frozen), frozen, only)
        return values
