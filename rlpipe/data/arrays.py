"""The arrays that hold a log's fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.errors import InputError

Array = NDArray[Any]
Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]
LOST = -np.inf
"""In a table, a reading that is known to be lost. An empty cell is NaN, and a wrong one +inf."""


def check_lengths(lengths: Mapping[str, int], expected: int, where: str = "") -> None:
    for name, length in lengths.items():
        if length != expected:
            raise InputError(
                f"{where}{name} has {length:,} rows, where {expected:,} are needed to match the "
                "other fields. The log is incomplete or its fields are not aligned."
            )


def apart(one: Array, other: Array) -> Flags:
    """The rows that differ by more than rounding. An empty cell agrees with anything."""
    with np.errstate(invalid="ignore"):
        differs = np.abs(one - other) > 1e-5 + 1e-4 * np.abs(other)
    return np.asarray(differs.any(tuple(range(1, differs.ndim))))


def hash_rows(values: Array) -> Array:
    """A quick 64-bit hash of each row's values, to find copies. It is not stored."""
    words = np.ascontiguousarray(values, np.float32).view(np.uint32).astype(np.uint64)
    weights = np.random.default_rng(0).integers(0, 2**64, words.shape[1], np.uint64) | np.uint64(1)
    mixed: Array = words @ weights
    mixed ^= mixed >> np.uint64(29)
    return mixed
