"""The images of an observation, and how they are brought to the size that a policy sees."""

import io
import math
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveInt

from rlpipe.errors import InputError

Pixels = NDArray[np.uint8]
KEY_COLUMNS = 2
"""In a table, an observation's images are a key to their pixels, of this many numbers."""
MOST_PIXELS = 4096 * 4096
_LEAST_SIDE = 32


def looks_like_image(shape: tuple[int, ...], dtype: str) -> bool:
    """Bytes in rows and columns, or else large in two of three dimensions."""
    grid = len(shape) >= 2 and dtype == "uint8" and min(shape[:2]) > 1
    return grid or (len(shape) >= 3 and sorted(shape)[-2] >= _LEAST_SIDE)


class ImagePart(BaseModel, frozen=True):
    """One image of an observation. Its channels come first if that end of `shape` is smaller."""

    path: tuple[str | int, ...] = ()
    shape: tuple[PositiveInt, ...]
    """As the camera gives it."""
    longest: PositiveInt | None = None
    """A longer side is shrunk to this, and the other in proportion."""

    @classmethod
    def checked(cls, path: tuple[str | int, ...], shape: tuple[int, ...], dtype: str) -> Self:
        found = f"{'/'.join(map(str, path)) or 'The observation'} has shape {shape}"
        if len(shape) > 3:
            raise InputError(f"{found}. Give one image at each step: `history` stacks frames.")
        if dtype != "uint8":
            raise InputError(f"{found} and type {dtype}. An image should be uint8, from 0 to 255.")
        if not 0 < math.prod(shape) <= 4 * MOST_PIXELS:
            raise InputError(f"{found}. An image may have from 1 to {MOST_PIXELS:,} pixels.")
        return cls(path=path, shape=shape)

    @property
    def label(self) -> str:
        return ".".join(map(str, self.path)) or "observation"

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] < self.shape[2]

    @cached_property
    def upright(self) -> tuple[int, ...]:
        """The camera's height, width and channels."""
        return (*self.shape[1:], self.shape[0]) if self.channels_first else (*self.shape, 1)[:3]

    @cached_property
    def small(self) -> tuple[int, ...]:
        """The height, width and channels that a policy sees."""
        *sides, channels = self.upright
        scale = min(1.0, (self.longest or max(sides)) / max(sides))
        return *(max(1, round(side * scale)) for side in sides), channels

    @property
    def size(self) -> int:
        return math.prod(self.small)

    def __str__(self) -> str:
        return f"{self.label} ({' x '.join(map(str, self.small))} image)"

    def shrink(self, images: Any, xp: Any = np) -> Any:
        """From `(rows, *shape)` to `(rows, size)`, both in float32. `xp` is NumPy or torch.

        A pixel is the rounded mean of a block. Every sum is a whole number that float32 holds
        exactly, so training and the ONNX file see the same pixels.
        """
        (height, width, channels), (low, narrow, _) = self.upright, self.small
        if self.channels_first:
            images = images.swapaxes(1, 2).swapaxes(2, 3)
        if (low, narrow) != (height, width):
            down, across = _blocks(low, height), _blocks(narrow, width)
            counts = np.outer(down.sum(1), across.sum(1))[:, :, None]
            rows = xp.asarray(down) @ images.reshape(-1, height, width * channels)
            sums = xp.asarray(across) @ rows.reshape(-1, low, width, channels)
            images = xp.floor((sums + xp.asarray(counts // 2)) / xp.asarray(counts))
        return images.reshape(-1, self.size)

    def to(self, longest: int | None) -> "ImagePart":
        """For shrinking these pixels, as a table's images hold them, further."""
        return _Upright(path=self.path, shape=self.small, longest=longest)

    def as_given(self, flat: NDArray[Any]) -> Pixels:
        """Shrunk images, with their channels where the camera has them."""
        images = flat.astype(np.uint8).reshape(len(flat), *self.small[: len(self.shape)])
        return np.moveaxis(images, -1, 1) if self.channels_first else images

    def checked_bytes(self, value: Any) -> Pixels:
        """One image or a batch, as the camera gives them."""
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.asarray(None)
        leading = array.shape[: array.ndim - len(self.shape)]
        if array.shape != (*leading, *self.shape):
            raise InputError(
                f"{self.label} has shape {array.shape}, where {self.shape} is expected."
            )
        if array.dtype != np.uint8 and not _are_bytes(array):
            raise InputError(f"{self.label} should hold whole numbers from 0 to 255.")
        return array.astype(np.uint8, copy=False)

    def flatten(self, value: Any) -> NDArray[np.float32]:
        array = self.checked_bytes(value)
        small: NDArray[np.float32] = self.shrink(array.astype(np.float32).reshape(-1, *self.shape))
        return small.reshape(*array.shape[: -len(self.shape)], self.size)


class _Upright(ImagePart):
    @property
    def channels_first(self) -> bool:
        return False


def _are_bytes(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "iuf" and bool((array.round().clip(0, 255) == array).all())


def _blocks(count: int, side: int) -> NDArray[np.float32]:
    """1 where a pixel along a side belongs to a block."""
    return np.asarray(np.arange(side) * count // side == np.arange(count)[:, None], np.float32)


def decoded(content: bytes, name: str) -> Pixels:
    """A JPEG or PNG file's pixels, with their channels last."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=["JPEG", "PNG"]) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has over {MOST_PIXELS:,} pixels")
            return np.asarray(image if image.mode in ("L", "RGBA") else image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "" if isinstance(error, UnidentifiedImageError) else f": {error}"
        raise InputError(f"{name} cannot be read as a JPEG or PNG image{cause}.") from None
