"""The three generations of d3rlpy's HDF5 files."""

from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.data.arrays import check_lengths
from rlpipe.data.dataset import blocks
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter, shaped
from rlpipe.ingest.readers.arrays import add_steps, require
from rlpipe.ingest.readers.hdf5 import Group, open_hdf5
from rlpipe.ingest.readers.observations import Observations, check_numbers
from rlpipe.ingest.readers.probe import Probe


def recognises(probe: Probe) -> bool:
    names = set(probe.hdf5)
    return bool(names & {"discrete_action", "episode_terminals"}) or "num_episodes" in names


def read(path: Path, writer: DecodedFileWriter) -> None:
    with open_hdf5(path) as root:
        if "num_episodes" in root:
            _read_episodes(root, writer)
            return
        require(root, "observations", "actions", "rewards", "terminals")
        if "discrete_action" in root:
            discrete = _scalar(root, "discrete_action")
            writer.header.action_kind = "discrete" if discrete else "continuous"
        fields = {
            "observation": "observations",
            "action": "actions",
            "reward": "rewards",
            "terminated": "terminals",
        }
        if "episode_terminals" in root:
            fields["end"] = "episode_terminals"
        # Only the library writes `discrete_action`, so a file without it follows no old rule.
        if "version" in root or "discrete_action" not in root:
            writer.header.format = "d3rlpy 1.1 HDF5"
            add_steps(writer, {field: (name, root[name]) for field, name in fields.items()})
        else:
            _read_late_rewards(root, fields, writer)


def _scalar(root: Group, name: str) -> int:
    value = root[name]
    if isinstance(value, Group) or value.size != 1 or value.dtype.kind not in "biuf":
        raise InputError(f"{name} should be one number.")
    return int(np.asarray(value[()]).item())


def _read_episodes(root: Group, writer: DecodedFileWriter) -> None:
    writer.header.format = "d3rlpy 2 HDF5"
    for number in range(_scalar(root, "num_episodes")):
        require(root, f"actions_{number}", f"rewards_{number}", f"terminated_{number}")
        actions = root[f"actions_{number}"]
        check_numbers(actions, f"actions_{number}")
        writer.reserve(len(actions))
        terminated = np.zeros(len(actions), bool)
        terminated[-1:] = _scalar(root, f"terminated_{number}")
        fields = {
            "observation": ("observations", _episode_observations(root, number)),
            "action": ("actions", actions),
            "reward": ("rewards", root[f"rewards_{number}"]),
            "terminated": ("terminated", terminated),
        }
        add_steps(writer, fields, episode=number)


def _episode_observations(root: Group, number: int) -> Any:
    members: list[Any] = []
    while (name := f"observations_{number}_{len(members)}") in root:
        members.append(root[name])
    if members:
        return tuple(members)
    require(root, f"observations_{number}")
    return root[f"observations_{number}"]


def _read_late_rewards(root: Group, fields: dict[str, str], writer: DecodedFileWriter) -> None:
    """Up to 1.0, a row holds the reward and flag that came with its observation."""
    writer.header.format = "d3rlpy 1.0 HDF5"
    writer.header.roles = {field: [name] for field, name in fields.items()}
    text = (
        "d3rlpy 1.0 stores each reward one row late, so rewards and terminals are moved up a row, "
        "and each episode's last row only supplies the final observation."
    )
    writer.note("info", "late-rewards", text)
    observations = Observations(root["observations"], "observations", writer)
    writer.header.observation = observations.spec
    arrays = {field: root[name] for field, name in fields.items() if field != "observation"}
    for field, array in arrays.items():
        check_numbers(array, fields[field])
    rows = len(arrays["action"])
    lengths = {fields[field]: len(array) for field, array in arrays.items()}
    check_lengths(observations.lengths | lengths, rows)
    row_bytes = 4 * (observations.spec.size + arrays["action"].size // max(rows, 1) + 5)
    row_bytes += observations.spec.pixels
    writer.reserve(rows * row_bytes)
    observations.check_written()
    for block in blocks(rows, row_bytes):
        later = slice(block.start + 1, block.stop + 1)
        size = block.stop - block.start
        end = shaped("end", arrays.get("end", arrays["terminated"])[block]) > 0
        end[-1] |= block.stop == rows
        reward, terminated = (
            np.where(end, 0, np.append(shaped(field, arrays[field][later]), 0)[:size])
            for field in ("reward", "terminated")
        )
        writer.add(
            observation=observations[block],
            action=arrays["action"][block],
            reward=reward,
            terminated=terminated,
            end=end,
            idle=end,
        )
