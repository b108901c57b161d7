"""What the formats made of arrays share. An array is anything with a shape that can be sliced."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from rlpipe.data.arrays import check_lengths
from rlpipe.data.dataset import blocks
from rlpipe.errors import InputError
from rlpipe.formulas.columns import plain
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.names import FIELDS, USUAL, usual
from rlpipe.ingest.readers.hdf5 import check_written
from rlpipe.ingest.readers.observations import DEEPEST, JoinedArrays, Observations, check_numbers
from rlpipe.text import some

if TYPE_CHECKING:
    from rlpipe.ingest.readers.array_tables import ArrayTable

CHOOSING = {"columns", "reward", "terminal", "keep"}
"""The settings under which arrays are read as a table's columns."""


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
    return bool(names) and {"observation", "action"} <= find_roles(names).keys()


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
            arrays[field] = Observations(array, name, writer)
        elif field == "action" and isinstance(array, Mapping | tuple):
            arrays[field] = joined = JoinedArrays(array, where + name)
            if (declared := writer.header.action) and declared.labels != joined.labels:
                raise InputError(
                    f"{where}{name} holds {some(joined.labels)}, but the metadata says "
                    f"{some(declared.labels)}."
                )
            writer.header.roles.setdefault(field, list(joined.labels))
        else:
            check_numbers(array, where + name)
            arrays[field] = array
        leaves = getattr(arrays[field], "arrays", {name: array})
        lengths[field] = {label: leaf.shape[0] for label, leaf in leaves.items()}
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
    if (after := arrays.get("next_observation")) and after.spec.images != observations.spec.images:
        raise InputError(
            f"{where}observations are {observations.spec}, but next ones {after.spec}."
        )
    row_bytes = 4 * (2 * observations.spec.size + prod(arrays["action"].shape[1:]) + 4)
    row_bytes += observations.spec.pixels
    writer.reserve(max(steps, 1) * row_bytes)
    for label, leaf in observations.arrays.items():
        check_written(leaf, label)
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


def read_arrays(arrays: Mapping[str, Any], writer: DecodedFileWriter, **names: str) -> None:
    """Arrays with a row for each step. `names` are those of some roles, if not the usual ones."""
    read_episodes([(None, arrays)], writer, **names)


def read_episodes(
    episodes: Iterable[tuple[int | None, Mapping[str, Any]]],
    writer: DecodedFileWriter,
    **names: str,
) -> None:
    """Each has its number and its arrays, and may have one observation more than steps."""
    table = None
    for place, (number, arrays) in enumerate(episodes):
        if not place and (
            CHOOSING & writer.settings.for_identity().keys() or not has_steps(list(arrays))
        ):
            table = _as_table(_with_bounds(arrays, number, names), writer)
        if table:
            table.add(_with_bounds(arrays, number, names), number)
        else:
            _add_arrays(arrays, number, names, writer)
    if table:
        table.finish()


def _as_table(arrays: Mapping[str, Any], writer: DecodedFileWriter) -> "ArrayTable | None":
    """Unless they are whole without the settings, and those do not fit them."""
    from rlpipe.ingest.readers.array_tables import ArrayTable

    before = writer.header.model_copy(deep=True)
    try:
        return ArrayTable(arrays, writer)
    except InputError:
        whole = {"observation", "action", "reward"} <= find_roles(list(arrays)).keys()
        if not (whole and writer.one_of_several):
            raise
        writer.header = before  # The settings are for the folder's other files.
        return None


def _with_bounds(
    arrays: Mapping[str, Any], episode: int | None, names: dict[str, str]
) -> Mapping[str, Any]:
    """With the format's marks for episodes under a table's usual names."""
    more = {"done": arrays[names["done"]]} if "done" in names else {}
    if more:  # Under its own name, it may pass for a flag of another kind.
        arrays = {name: array for name, array in arrays.items() if name != names["done"]}
    if episode is not None:
        steps = max((length_of(arrays[n]) for n in find_roles(list(arrays)).values()), default=0)
        more["episode_id"] = np.broadcast_to(episode, steps or length_of(arrays))
    elif "start" in names or "end" in names:
        flags = np.ravel(arrays[names.get("start") or names["end"]]) > 0
        more["episode_id"] = np.cumsum(flags) - flags * ("end" in names)
    return ChainMap(more, arrays)  # type: ignore[arg-type]


def _add_arrays(
    arrays: Mapping[str, Any], episode: int | None, names: dict[str, str], writer: DecodedFileWriter
) -> None:
    roles = find_roles([name for name in arrays if name not in names.values()]) | names
    if missing := [role for role in ("observation", "action") if role not in roles]:
        raise InputError(f"episode {episode} has no {missing[0]}s, only {some(list(arrays))}.")
    writer.header.unused = [name for name in arrays if name not in roles.values()]
    fields = {FIELDS.get(role, role): (name, arrays[name]) for role, name in roles.items()}
    if "start" in fields:
        name, starts = fields.pop("start")
        check_numbers(starts, name)
        fields["end"] = name, np.append(np.ravel(starts)[1:] > 0, True)
    if "episode" in fields:
        name, ids = fields.pop("episode")
        writer.reserve(8 * prod(np.shape(ids)))
        ids = np.asarray(ids).reshape(-1)
        fields["end"] = name, np.append(ids[1:] != ids[:-1], True)
        if fields["end"][1].sum() > len(np.unique(ids)):
            text = f"values of {name} come back after others; each run is an episode of its own."
            writer.note("warning", "episode-ids", text)
    seen, steps = (length_of(fields[role][1]) for role in ("observation", "action"))
    final = episode is not None and seen > steps
    add_steps(writer, fields, final_observation=final, episode=episode)


def length_of(tree: Any) -> int:
    for _ in range(DEEPEST):  # An HDF5 group may hold itself.
        if isinstance(tree, Mapping | tuple) and len(tree):
            tree = tree[0] if isinstance(tree, tuple) else next(iter(tree.values()))
    return int((getattr(tree, "shape", ()) or [0])[0])
