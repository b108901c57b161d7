"""Random shifts of a batch's images (Kostrikov, Yarats and Fergus, 2021)."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlpipe.spaces.images import ImagePart, Pixels


def shifted(
    pixels: Pixels, images: Sequence[ImagePart], share: float, random: np.random.Generator
) -> Pixels:
    """Each row of `(rows, ..., pixels)` moves by up to `share` of a side. Edges repeat."""
    rows, edges = len(pixels), np.cumsum([image.size for image in images])
    moved = []
    for image, part in zip(images, np.split(pixels, edges[:-1], axis=-1), strict=True):
        height, width, channels = image.small
        if most := int(share * min(height, width)):
            steps = part.reshape(rows, -1, height, width, channels)
            padded = np.pad(steps, [(0, 0), (0, 0), (most, most), (most, most), (0, 0)], "edge")
            views = sliding_window_view(padded, image.small, axis=(2, 3, 4))
            down, across = random.integers(2 * most + 1, size=(2, rows))
            moved.append(views[np.arange(rows), :, down, across, 0].reshape(part.shape))
        else:
            moved.append(part)
    return np.concatenate(moved, axis=-1)
