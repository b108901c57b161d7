"""MATLAB's files: up to version 7 through SciPy, and version 7.3, which is HDF5."""

import math
import warnings
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError, as_damage
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.names import tags_named
from rlpipe.ingest.readers.arrays import has_steps, read_arrays, read_episodes
from rlpipe.ingest.readers.hdf5 import Group, is_hdf5, open_hdf5
from rlpipe.spaces.nesting import leaves_of
from rlpipe.text import some

DEEPEST = 8
NUMBERS = ("double", "single", "logical", "int", "uint")
Tree = dict[str, Any]


def read(path: Path, writer: DecodedFileWriter) -> None:
    writer.header.format = "MATLAB"
    objects: list[str] = []
    if is_hdf5(path):
        with open_hdf5(path) as root:
            variables = _from_hdf5(root, objects, writer, DEEPEST)
    else:
        variables = _from_scipy(path, objects, writer)
    inner = next(iter(variables.values())) if len(variables) == 1 else None
    try:
        if isinstance(inner, list):  # A struct array, with an element for each episode.
            read_episodes(enumerate(_by_steps(each, writer.settings) for each in inner), writer)
        else:
            tree = inner if isinstance(inner, dict) and has_steps(list(inner)) else variables
            read_arrays(_by_steps(tree, writer.settings), writer)
    except InputError as error:
        if not objects:
            raise
        raise type(error)(
            f"{error} {some(objects)} is an object, such as a table or timeseries, which only "
            "MATLAB can read. Write it with writetable or writetimetable, or save its plain arrays."
        ) from None


def _from_scipy(path: Path, objects: list[str], writer: DecodedFileWriter) -> Tree:
    from scipy.io import matlab

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, matlab.MatlabOpaque | matlab.MatlabObject):
            objects.append(name if name != "None" else "a variable")
        elif isinstance(value, dict):
            members = {key: plain(key, each) for key, each in value.items() if key[:2] != "__"}
            return {key: each for key, each in members.items() if each is not None}
        elif isinstance(value, list) and value and all(isinstance(v, dict) for v in value):
            if all({"values", "label"} <= each.keys() for each in value):  # Simulink's signals.
                return plain(
                    name, {_signal(n, each): each["values"] for n, each in enumerate(value)}
                )
            return [plain(name, each) for each in value]
        return value if type(value) is np.ndarray and value.dtype.kind != "c" else None

    damage = matlab.MatReadError, ValueError, TypeError, OSError, IndexError, zlib.error
    with as_damage(*damage, RecursionError), warnings.catch_warnings(action="ignore"):
        with suppress(TypeError):  # It fails on the objects that loadmat passes over.
            shapes = [shape for _, shape, _ in matlab.whosmat(path, appendmat=False)]
            writer.reserve(4 * sum(map(math.prod, shapes)))
        return dict(plain("", matlab.loadmat(path, appendmat=False, simplify_cells=True)))


def _signal(number: int, signal: Tree) -> str:
    return signal["label"] if isinstance(signal["label"], str) and signal["label"] else str(number)


def _from_hdf5(group: Group, objects: list[str], writer: DecodedFileWriter, depth: int) -> Tree:
    tree: Tree = {}
    for name in (name for name in group if not name.startswith("#") and depth):
        member = group[name]
        attributes = member.attributes if isinstance(member, Group) else member.attrs
        kind = np.bytes_(attributes.get("MATLAB_class", b"double")).decode()
        if "MATLAB_object_decode" in attributes:
            objects.append(name)
        elif isinstance(member, Group):
            tree[name] = _from_hdf5(member, objects, writer, depth - 1)
        elif kind.startswith(NUMBERS) and "MATLAB_empty" not in attributes:
            writer.reserve(member.nbytes)
            tree[name] = np.squeeze(member[()].T)  # MATLAB stores columns first.
    return tree


def _by_steps(tree: Tree, data: DataSettings, steps: int = 0) -> Tree:
    """Time runs down the rows or along them. It is the longest side that most arrays have.

    A saved workspace holds much else, so the arrays that the settings name decide, if any.
    """
    found = {
        ".".join(map(str, path)): max(value.shape)
        for path, value in leaves_of(tree)
        if isinstance(value, np.ndarray) and value.ndim
    }
    used = {name.partition("[")[0] for name in tags_named(data)}
    chosen = [size for name, size in found.items() if used & {name, name.rpartition(".")[2]}]
    sides = Counter(chosen or found.values())
    steps = steps or max(sides, key=lambda size: (sides[size] * size, size), default=0)
    turned: Tree = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            turned[name] = _by_steps(value, data, steps)
        elif isinstance(value, np.ndarray) and steps in value.shape:
            turned[name] = np.moveaxis(value, value.shape.index(steps), 0)
        elif isinstance(value, np.ndarray) and value.ndim and abs(len(value) - steps) == 1:
            turned[name] = value
    return turned
