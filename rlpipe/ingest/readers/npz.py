"""NumPy archives: those of imitation and Stable-Baselines, and any with the usual names."""

import itertools
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from rlpipe.data.arrays import Array, check_lengths
from rlpipe.errors import InputError, as_damage
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.arrays import read_arrays, read_episodes, require
from rlpipe.ingest.readers.observations import check_numbers

IMITATION = ("obs", "acts", "rews", "terminal", "indices")


def read(path: Path, writer: DecodedFileWriter) -> None:
    with (
        zipfile.ZipFile(path) as file,
        tempfile.TemporaryDirectory(dir=writer.path.parent) as folder,
    ):
        archive = _Archive(file, Path(folder), writer)
        if "acts" in archive and "indices" in archive:
            writer.header.format = "imitation npz"
            read_episodes(_imitation_episodes(archive), writer, done="terminal")
            writer.header.unused = [name for name in archive if name not in IMITATION]
        elif "episode_starts" in archive:
            writer.header.format = "Stable-Baselines npz"
            read_arrays(archive, writer, start="episode_starts")
        else:
            writer.header.format = "npz"
            read_arrays(archive, writer)


class _Archive(Mapping[str, Any]):
    """Unpacks an array to disk when it is asked for. `obs/position` is a key of the dict `obs`."""

    def __init__(
        self, file: zipfile.ZipFile, folder: Path, writer: DecodedFileWriter, prefix: str = ""
    ) -> None:
        self._file, self._folder, self._writer, self._prefix = file, folder, writer, prefix
        members = [name for name in file.namelist() if name.startswith(prefix)]
        names = [name[len(prefix) : -4].split("/")[0] for name in members if name.endswith(".npy")]
        self._names = dict.fromkeys(names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        name = self._prefix + name
        if f"{name}.npy" not in self._file.namelist():
            return _Archive(self._file, self._folder, self._writer, f"{name}/")
        with as_damage(ValueError, EOFError, zipfile.BadZipFile, zlib.error, what=name):
            return self._unpack(name)

    def _unpack(self, name: str) -> Array:
        with self._file.open(f"{name}.npy") as member:
            first = npy.read_magic(member) == (1, 0)
            header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, fortran, dtype = header(member)
            if dtype.hasobject:
                raise InputError(
                    f"{name} is a pickled array of objects, which is never loaded because that "
                    "can run code. Save it as an array of numbers."
                )
            size = math.prod(shape) * dtype.itemsize
            self._writer.reserve(max(size, self._file.getinfo(f"{name}.npy").file_size))
            if not size:
                return np.zeros(shape, dtype)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as copy:
                shutil.copyfileobj(member, copy)
        return np.asarray(np.memmap(copy.name, dtype, "r", 0, shape, "F" if fortran else "C"))


def _imitation_episodes(archive: _Archive) -> Iterator[tuple[int, dict[str, Array]]]:
    """`obs` has one row more for each episode, and `terminal` is also set at time limits."""
    require(archive, "obs", "terminal")
    arrays = {name: archive[name] for name in IMITATION if name in archive}
    for name, array in arrays.items():
        check_numbers(array, name)
    steps, finished = len(arrays["acts"]), arrays.pop("terminal")
    edges = np.concatenate([[0], arrays.pop("indices").reshape(-1), [steps]]).astype(np.int64)
    if (np.diff(edges) < 0).any():
        raise InputError(f"indices should rise, and stay within the {steps:,} steps.")
    check_lengths({"obs": len(arrays["obs"])}, steps + len(edges) - 1)
    check_lengths({"terminal": len(finished)}, len(edges) - 1)
    check_lengths({"rews": len(arrays.get("rews", arrays["acts"]))}, steps)
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        own = {name: array[start:stop] for name, array in arrays.items()}
        own["obs"] = arrays["obs"][start + number : stop + number + 1]
        own["terminal"] = (np.arange(start, stop) == stop - 1) & (finished[number] > 0)
        yield number, own
