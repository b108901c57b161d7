"""The convolutional encoder that stands before a network's body where observations have images."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.spaces.images import ImagePart

CHANNELS = (16, 32, 32)
FEATURES = 64
"""For each image."""
_SMALLEST_MAP = 4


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
