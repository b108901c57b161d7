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
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.errors import IncompleteLogError
from rlpipe.ingest.readers.arrays import (
    add_steps,
    find_roles,
    has_steps,
    read_flat,
    require,
)
from rlpipe.ingest.readers.observations import check_numbers
from rlpipe.ingest.readers.probe import Probe


def recognises(probe: Probe) -> bool:
    return has_steps(list({name.split("/")[0] for name in probe.npz}))


def read(path: Path, writer: DecodedFileWriter) -> None:
    with (
        zipfile.ZipFile(path) as file,
        tempfile.TemporaryDirectory(dir=writer.path.parent) as folder,
    ):
        archive = _Archive(file, Path(folder), writer)
        if "acts" in archive and "indices" in archive:
            _read_imitation(archive, writer)
        elif "episode_starts" in archive:
            _read_baselines(archive, writer)
        else:
            writer.header.format = "npz"
            read_flat(archive, writer)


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
        try:
            return self._unpack(name)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise IncompleteLogError(f"{name} is cut short or damaged ({error}).") from None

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


def _read_baselines(archive: _Archive, writer: DecodedFileWriter) -> None:
    writer.header.format = "Stable-Baselines npz"
    roles = find_roles(list(archive))
    starts = archive["episode_starts"]
    check_numbers(starts, "episode_starts")
    wanted = (
        "observation",
        "next_observation",
        "action",
        "reward",
        "terminated",
        "truncated",
        "done",
    )
    fields = {role: (roles[role], archive[roles[role]]) for role in wanted if role in roles}
    fields["end"] = "episode_starts", np.append(starts.reshape(-1)[1:] > 0, True)
    used = {name for name, _ in fields.values()}
    writer.header.unused = [name for name in archive if name not in used]
    add_steps(writer, fields)


def _read_imitation(archive: _Archive, writer: DecodedFileWriter) -> None:
    """`obs` has one row more for each episode, and `terminal` is also set at time limits."""
    writer.header.format = "imitation npz"
    require(archive, "obs", "terminal")
    names = {"observation": "obs", "action": "acts", "reward": "rews", "done": "terminal"}
    writer.header.unused = [name for name in archive if name not in (*names.values(), "indices")]
    arrays = {field: archive[name] for field, name in names.items() if name in archive}
    for field, array in arrays.items():
        check_numbers(array, names[field])
    check_numbers(indices := archive["indices"], "indices")
    steps = len(arrays["action"])
    edges = np.concatenate([[0], indices.reshape(-1), [steps]]).astype(np.int64)
    if (np.diff(edges) < 0).any():
        raise InputError(f"indices should rise, and stay within the {steps:,} steps.")
    check_lengths({"obs": len(arrays["observation"])}, steps + len(edges) - 1)
    check_lengths({"terminal": len(arrays["done"])}, len(edges) - 1)
    check_lengths({"rews": len(arrays.get("reward", arrays["action"]))}, steps)
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        own = {field: arrays[field][start:stop] for field in arrays}
        own["observation"] = arrays["observation"][start + number : stop + number + 1]
        own["done"] = (np.arange(start, stop) == stop - 1) & (arrays["done"][number] > 0)
        fields = {field: (names[field], array) for field, array in own.items()}
        add_steps(writer, fields, final_observation=True, episode=number)
