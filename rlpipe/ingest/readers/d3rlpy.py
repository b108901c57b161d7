"""The three generations of d3rlpy's HDF5 files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.data.arrays import check_lengths
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.arrays import read_arrays, read_episodes, require
from rlpipe.ingest.readers.hdf5 import Group, open_hdf5
from rlpipe.ingest.readers.observations import check_numbers

ARRAYS = ("observations", "actions", "rewards", "terminals")


def read(path: Path, writer: DecodedFileWriter) -> None:
    with open_hdf5(path) as root:
        if "num_episodes" in root:
            writer.header.format = "d3rlpy 2 HDF5"
            read_episodes(_episodes(root, writer), writer)
            return
        require(root, *ARRAYS)
        if "discrete_action" in root:
            discrete = _scalar(root, "discrete_action")
            writer.header.action_kind = "discrete" if discrete else "continuous"
        ends = {"end": "episode_terminals"} if "episode_terminals" in root else {}
        arrays = {name: root[name] for name in (*ARRAYS, *ends.values())}
        # Only the library writes `discrete_action`, so a file without it follows no old rule.
        if "version" in root or "discrete_action" not in root:
            writer.header.format = "d3rlpy 1.1 HDF5"
            read_arrays(arrays, writer, **ends)
        else:
            _read_late_rewards(arrays, ends.get("end", "terminals"), writer)


def _scalar(root: Group, name: str) -> int:
    value = root[name]
    if isinstance(value, Group) or value.size != 1 or value.dtype.kind not in "biuf":
        raise InputError(f"{name} should be one number.")
    return int(np.asarray(value[()]).item())


def _episodes(root: Group, writer: DecodedFileWriter) -> Iterator[tuple[int, dict[str, Any]]]:
    for number in range(_scalar(root, "num_episodes")):
        require(root, f"actions_{number}", f"rewards_{number}", f"terminated_{number}")
        actions = root[f"actions_{number}"]
        check_numbers(actions, f"actions_{number}")
        writer.reserve(len(actions))
        terminated = np.zeros(len(actions), bool)
        terminated[-1:] = _scalar(root, f"terminated_{number}")
        own = _episode_observations(root, number), actions, root[f"rewards_{number}"], terminated
        yield number, dict(zip(ARRAYS, own, strict=True))


def _episode_observations(root: Group, number: int) -> Any:
    members: list[Any] = []
    while (name := f"observations_{number}_{len(members)}") in root:
        members.append(root[name])
    if members:
        return tuple(members)
    require(root, f"observations_{number}")
    return root[f"observations_{number}"]


def _read_late_rewards(arrays: dict[str, Any], ends: str, writer: DecodedFileWriter) -> None:
    """Up to 1.0, a row holds the reward and flag that came with its observation."""
    writer.header.format = "d3rlpy 1.0 HDF5"
    text = (
        "d3rlpy 1.0 stores each reward one row late, so rewards and terminals are moved up a row, "
        "and each episode's last row only supplies the final observation."
    )
    writer.note("info", "late-rewards", text)
    for name in ("rewards", "terminals", ends):
        check_numbers(arrays[name], name)
        writer.reserve(8 * arrays[name].size)
        check_lengths({name: arrays[name].size}, arrays["rewards"].size)
    last = np.ravel(arrays[ends]) > 0
    last[-1:] = True
    for name in ("rewards", "terminals"):
        arrays[name] = np.where(last, 0, np.roll(np.ravel(arrays[name]), -1))
    arrays["episode_terminals"] = last
    read_arrays(arrays, writer, end="episode_terminals", idle="episode_terminals")
    writer.header.roles.pop("idle", None)
