"""A log's observations: an array, or a dict or tuple of them, each of numbers, images or text."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from rlpipe.data.arrays import Array
from rlpipe.errors import InputError
from rlpipe.formulas.columns import in_natural_order
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.spaces.action import Leaf
from rlpipe.spaces.images import ImagePart, decoded, looks_like_image
from rlpipe.spaces.specs import ObservationPart, ObservationSpec

Route = tuple[str | int, ...]
DEEPEST = 16
_SIGNATURES = (b"\xff\xd8\xff\xe0", b"\xff\xd8\xff\xe1", b"\xff\xd8\xff\xdb", b"\x89PNG")


class Observations:
    """They are read as one vector for each step, which ends with a key if there are images."""

    def __init__(self, tree: Any, name: str, writer: DecodedFileWriter) -> None:
        self._writer = writer
        self.arrays: dict[str, Any] = {}
        """Those that are used, by their names in the file."""
        self._vectors: dict[Route, Any] = {}
        self._images: dict[Route, Any] = {}
        for route, array in _leaves(tree, (), name):
            self._sort(route, array, "/".join(map(str, (name, *route))))
        if not self.arrays:
            raise InputError(f"{name} holds no numbers and no images.")
        self.spec = ObservationSpec(
            parts=tuple(
                ObservationPart(path=route, shape=array.shape[1:] or (1,))
                for route, array in self._vectors.items()
            ),
            images=tuple(
                ImagePart.checked(route, array.shape[1:], str(array.dtype))
                for route, array in self._images.items()
            ),
        )

    def _sort(self, route: Route, array: Any, label: str) -> None:
        if _first_bytes(array).startswith(_SIGNATURES):
            self._images[route] = self.arrays[label] = _EncodedImages(array, label)
        elif route and array.shape and array.dtype.kind in "OSUT" and _is_text(array):
            text = f"{label} is text, which the policy cannot use, so it is left out."
            self._writer.note("warning", "text-left-out", text)
        else:
            check_numbers(array, label)
            is_image = looks_like_image(array.shape[1:], str(array.dtype))
            (self._images if is_image else self._vectors)[route] = self.arrays[label] = array

    def __getitem__(self, rows: slice) -> Array:
        arrays = [np.asarray(array[rows]) for array in self._vectors.values()]
        flat = [array.reshape(len(array), prod(array.shape[1:])) for array in arrays]
        if self._images:
            pixels = [
                np.moveaxis(array[rows], 1, -1 if image.channels_first else 1).reshape(
                    -1, image.size
                )
                for image, array in zip(self.spec.images, self._images.values(), strict=True)
            ]
            flat.append(self._writer.images(self.spec).add(np.hstack(pixels)))
        return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)


class JoinedArrays:
    """A dict or tuple of actions, read as one row of values for each step."""

    dtype = np.dtype(np.float32)

    def __init__(self, tree: Any, name: str) -> None:
        self.arrays, self.labels = {}, tuple[str, ...]()
        for route, array in _leaves(tree, (), name):
            check_numbers(array, label := "/".join(map(str, (name, *route))))
            self.arrays[label] = array
            self.labels += Leaf(path=route, shape=array.shape[1:]).labels
        if not self.labels:
            raise InputError(f"{name} holds no numbers.")
        self.shape = (max(array.shape[0] for array in self.arrays.values()), len(self.labels))

    def __getitem__(self, rows: slice) -> Array:
        arrays = [np.asarray(array[rows], np.float32) for array in self.arrays.values()]
        return np.hstack([array.reshape(len(array), -1) for array in arrays])


class _EncodedImages:
    """A JPEG or PNG file for each step, as Minari stores images."""

    dtype = np.dtype(np.uint8)

    def __init__(self, files: Any, name: str) -> None:
        self._files, self._name = files, name
        self.shape = (len(files), *decoded(bytes(files[0]), f"{name}[0]").shape)

    def __getitem__(self, rows: slice) -> Array:
        files = self._files[rows]
        images = np.empty((len(files), *self.shape[1:]), np.uint8)
        for place, content in enumerate(files):
            name = f"{self._name}[{rows.start + place}]"
            image = decoded(b"" if content is None else bytes(content), name)
            if image.shape != self.shape[1:]:
                raise InputError(f"{name} has shape {image.shape}, and the first {self.shape[1:]}.")
            images[place] = image
        return images


def _first_bytes(array: Any) -> bytes:
    """How the first step begins, if each step is a string of bytes."""
    may_be = len(array.shape) == 1 and array.dtype.kind in "OS"
    if not (may_be or (len(array.shape), array.dtype) == (2, np.uint8)) or not array.shape[0]:
        return b""
    first = array[0]
    return bytes(first)[:8] if isinstance(first, bytes | np.ndarray) else b""


def _is_text(array: Any) -> bool:
    return not array.shape[0] or isinstance(np.ravel(array[:1])[0], str | bytes)


def _leaves(tree: Any, route: Route, name: str) -> Iterator[tuple[Route, Any]]:
    if len(route) > DEEPEST:
        raise InputError(f"{name} is nested more than {DEEPEST} levels deep.")
    if isinstance(tree, tuple):
        for position, member in enumerate(tree):
            yield from _leaves(member, (*route, position), name)
    elif not isinstance(tree, Mapping):
        yield route, tree
    elif len(tree) and all(key.startswith("_index_") for key in tree):  # Minari's tuples.
        members = tuple(tree[key] for key in sorted(tree, key=in_natural_order))
        yield from _leaves(members, route, name)
    else:
        for key in sorted(tree):
            yield from _leaves(tree[key], (*route, key), name)


def check_numbers(array: Any, name: str) -> None:
    if isinstance(array, Mapping):
        raise InputError(f"{name} is a dict or tuple, where one array is needed.")
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds text or objects ({array.dtype}), not numbers.")
    if not array.shape:
        raise InputError(f"{name} is one number, where one entry for each step is needed.")
