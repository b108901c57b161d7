"""What the formats made of arrays share. An array is anything with a shape that can be sliced."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from rlpipe.data.arrays import Array, check_lengths
from rlpipe.data.dataset import blocks
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.errors import NotALogError
from rlpipe.ingest.findings import some
from rlpipe.ingest.names import FIELDS, USUAL, in_natural_order, plain, usual
from rlpipe.ingest.readers.hdf5 import check_written
from rlpipe.spaces import ObservationPart, ObservationSpec

Route = tuple[str | int, ...]
DEEPEST = 16


class Observations:
    """An array, or a dict or tuple of them, read as one vector for each step."""

    def __init__(self, tree: Any, name: str) -> None:
        self.name = name
        self._leaves = dict(_leaves(tree, (), name))
        if not self._leaves:
            raise InputError(f"{name} is empty.")
        for route, array in self._leaves.items():
            check_numbers(array, self._label(route))
            refuse_images(array.shape[1:], str(array.dtype), self._label(route))
        self.spec = ObservationSpec(
            parts=tuple(
                ObservationPart(path=route, shape=array.shape[1:] or (1,))
                for route, array in self._leaves.items()
            )
        )

    def _label(self, route: Route) -> str:
        return "/".join(map(str, (self.name, *route)))

    @property
    def lengths(self) -> dict[str, int]:
        return {self._label(route): array.shape[0] for route, array in self._leaves.items()}

    def check_written(self) -> None:
        for route, array in self._leaves.items():
            if hasattr(array, "chunks"):
                check_written(array, self._label(route))

    def __getitem__(self, rows: slice) -> Array:
        arrays = [np.asarray(array[rows]) for array in self._leaves.values()]
        flat = [array.reshape(len(array), prod(array.shape[1:])) for array in arrays]
        return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)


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


def refuse_images(shape: tuple[int, ...], dtype: str, name: str) -> None:
    pixels = len(shape) >= 2 and dtype == "uint8" and min(shape[:2]) > 1
    if pixels or (len(shape) >= 3 and sorted(shape)[-2] >= 32):
        raise InputError(
            f"{name} has shape {shape} and type {dtype} at each step. Image observations are not "
            "supported: log a vector of features instead."
        )


def check_numbers(array: Any, name: str) -> None:
    if isinstance(array, Mapping):
        raise InputError(f"{name} is a dict or tuple, where one array is needed.")
    if array.dtype.kind not in "biuf":
        images = " Image observations are not supported." if "obs" in name else ""
        raise InputError(f"{name} holds text or objects ({array.dtype}), not numbers.{images}")
    if not array.shape:
        raise InputError(f"{name} is one number, where one entry for each step is needed.")


def require(arrays: Mapping[str, Any], *names: str, where: str = "") -> None:
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"{where}{some(missing)} is missing. There are {some(list(arrays))}.")


def find_roles(names: list[str]) -> dict[str, str]:
    """The array that plays each role, by its usual names."""
    by_plain = {plain(name): name for name in names}
    roles = {
        role: next((by_plain[name] for name in usual(role) if name in by_plain), "")
        for role in USUAL
        if role not in ("step", "time")
    }
    return {role: name for role, name in roles.items() if name}


def has_steps(names: list[str]) -> bool:
    return {"observation", "action"} <= find_roles(names).keys()


def add_steps(
    writer: DecodedFileWriter,
    fields: Mapping[str, tuple[str, Any]],
    *,
    final_observation: bool = False,
    episode: int | None = None,
) -> None:
    """Check and copy arrays, given as `field: (name, array)`.

    With `episode` they are one whole episode. With `final_observation` there is one observation
    more than there are steps.
    """
    where = "" if episode is None else f"episode {episode}: "
    arrays: dict[str, Any] = {}
    lengths = {}
    for field, (name, array) in fields.items():
        if field.endswith("observation"):
            arrays[field] = Observations(array, name)
            lengths[field] = arrays[field].lengths
        else:
            check_numbers(array, where + name)
            arrays[field], lengths[field] = array, {name: array.shape[0]}
        writer.header.roles.setdefault(field, [name])
    # The length that most fields have is taken as right, so that the odd one is named.
    sizes = [
        size - (final_observation and field == "observation")
        for field, own in lengths.items()
        for size in own.values()
    ]
    steps = max(sizes[::-1], key=sizes.count)
    for field, own in lengths.items():
        check_lengths(own, steps + (final_observation and field == "observation"), where)

    observations = arrays["observation"]
    _describe(writer, observations, arrays["action"], where)
    row_bytes = 4 * (2 * observations.spec.size + prod(arrays["action"].shape[1:]) + 4)
    writer.reserve(max(steps, 1) * row_bytes)
    observations.check_written()
    for block in blocks(steps, row_bytes):
        values = {field: array[block] for field, array in arrays.items() if field != "observation"}
        seen = observations[block.start : block.stop + final_observation]
        if final_observation:
            seen, values["next_observation"] = seen[:-1], seen[1:]
        if episode is not None:
            rows = np.arange(block.start, block.stop)
            values |= {"row": rows, "group": np.full(len(rows), episode), "end": rows == steps - 1}
        writer.add(observation=seen, **values)


def _describe(
    writer: DecodedFileWriter, observations: Observations, actions: Any, where: str
) -> None:
    header = writer.header
    if header.observation.parts and header.observation != observations.spec:
        raise InputError(
            f"{where}observations are {observations.spec}, but {header.observation} before."
        )
    header.observation = observations.spec
    single = prod(actions.shape[1:]) == 1
    if header.action_kind is None and single and actions.dtype.kind != "f":
        header.action_kind = "discrete"


def read_flat(arrays: Mapping[str, Any], writer: DecodedFileWriter) -> None:
    """Arrays with one row for each step, under their usual names."""
    roles = find_roles(list(arrays))
    if not has_steps(list(arrays)):
        raise NotALogError(
            f"observations and actions are needed, but there are {some(list(arrays))}."
        )
    writer.header.unused = [name for name in arrays if name not in roles.values()]
    fields = {FIELDS.get(role, role): (name, arrays[name]) for role, name in roles.items()}
    if "episode" in fields:
        name, ids = fields.pop("episode")
        writer.reserve(8 * prod(np.shape(ids)))
        ids = np.asarray(ids).reshape(-1)
        fields["end"] = name, np.append(ids[1:] != ids[:-1], True)
        if fields["end"][1].sum() > len(np.unique(ids)):
            text = f"values of {name} come back after others; each run is an episode of its own."
            writer.note("warning", "episode-ids", text)
    add_steps(writer, fields)
