"""The pixels of a table's observations, as bytes in a file, with each image stored once.

A table holds a key in their place. It is a hash, so equal observations stay equal rows, and
everything that compares, cuts or merges rows works as it does without images.
"""

import hashlib
import os
import tempfile
import weakref
from pathlib import Path
from typing import Self

import numpy as np

from rlpipe.errors import InputError
from rlpipe.spaces.images import KEY_COLUMNS, Pixels
from rlpipe.spaces.specs import Floats, ObservationSpec

FILE = "images.u8"
_KEY_BYTES = 4 * KEY_COLUMNS


def keys_of(pixels: Pixels) -> Floats:
    """Whole numbers below 2**24, which float32 holds exactly."""
    digests = b"".join(hashlib.sha256(row.data).digest()[:_KEY_BYTES] for row in pixels)
    return np.asarray(np.frombuffer(digests, "<u4") >> 8, np.float32).reshape(-1, KEY_COLUMNS)


def _numbers(keys: Floats) -> list[int]:
    numbers: list[int] = np.ascontiguousarray(keys, "<f4").view("<u8").ravel().tolist()
    return numbers


class ImageStore:
    """The file is a row of records, each a key and then `size` bytes. None is kept in memory."""

    def __init__(self, size: int, path: Path | None = None, writable: bool = True) -> None:
        """Without a path it is temporary."""
        self.size, self._record = size, np.dtype([("key", "<u8"), ("pixels", "u1", (size,))])
        mode = "a+b" if writable else "rb"
        self._file = path.open(mode) if path else tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        places = range(0, os.fstat(self._file.fileno()).st_size, self._record.itemsize)
        self._places = {int.from_bytes(self._read(_KEY_BYTES, at), "little"): at for at in places}

    @classmethod
    def of(
        cls, spec: ObservationSpec, folder: Path | None = None, writable: bool = True
    ) -> Self | None:
        return cls(spec.pixels, folder and folder / FILE, writable) if spec.images else None

    def _read(self, size: int, place: int) -> bytes:
        return os.pread(self._file.fileno(), size, place)

    def add(self, pixels: Pixels, keys: Floats | None = None) -> Floats:
        """The keys of `(rows, size)` pixels."""
        keys = keys_of(np.ascontiguousarray(pixels)) if keys is None else keys
        new = {key: row for row, key in enumerate(_numbers(keys)) if key not in self._places}
        records = np.empty(len(new), self._record)
        records["key"], records["pixels"] = list(new), pixels[list(new.values())]
        self.load(records.tobytes())
        return keys

    def lacks(self, keys: Floats) -> Floats:
        """Those of the keys that it does not have, each once."""
        keys = np.unique(keys.reshape(-1, KEY_COLUMNS), axis=0)
        return keys[[key not in self._places for key in _numbers(keys)]]

    def __getitem__(self, keys: Floats) -> Pixels:
        records = np.frombuffer(self.dump(keys), self._record)
        return records["pixels"].reshape(*keys.shape[:-1], self.size)

    def dump(self, keys: Floats) -> bytes:
        try:
            size = self._record.itemsize
            return b"".join([self._read(size, self._places[key]) for key in _numbers(keys)])
        except KeyError:
            raise InputError(f"The dataset is damaged: {FILE} lacks an image.") from None

    def load(self, records: bytes) -> None:
        """Add what `dump` gave."""
        end, size = self._file.seek(0, os.SEEK_END), self._record.itemsize
        self._file.write(records)
        self._file.flush()
        keys = np.frombuffer(records, self._record)["key"].tolist()
        self._places.update(zip(keys, range(end, end + len(records), size), strict=True))

    def stored(self, flat: Floats) -> Floats:
        """Flat observations as a table holds them."""
        keys = self.add(flat[:, -self.size :].astype(np.uint8))
        return np.hstack([flat[:, : -self.size], keys])

    def filled(self, stored: Floats, at: int) -> Floats:
        """Observations or windows, with pixels in place of the key that starts at column `at`."""
        before, keys, after = np.split(stored, [at, at + KEY_COLUMNS], axis=-1)
        return np.concatenate([before, self[keys], after], axis=-1, dtype=np.float32)
