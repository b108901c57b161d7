"""HDF5 with an array for each field, as D4RL's, or a group for each episode, as robomimic's."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.formulas.columns import in_natural_order
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.arrays import find_roles, has_steps, read_arrays, read_episodes
from rlpipe.ingest.readers.hdf5 import Group, open_hdf5
from rlpipe.ingest.readers.observations import check_numbers

NUMBER = re.compile(r"[0-9]{1,15}$")


def read(path: Path, writer: DecodedFileWriter) -> None:
    with open_hdf5(path) as root:
        parents = [] if has_steps(list(root)) else [root, *_groups(root).values()]
        if episodes := next(filter(None, map(_episodes_in, parents)), None):
            writer.header.format = "HDF5 with a group for each episode"
            read_episodes(_ending_once(episodes, writer), writer)
        else:
            writer.header.format = "HDF5" if parents else "D4RL HDF5"
            read_arrays(root, writer)


def _groups(parent: Group) -> dict[str, Group]:
    members = {name: parent[name] for name in sorted(parent, key=in_natural_order)}
    return {name: member for name, member in members.items() if isinstance(member, Group)}


def _episodes_in(parent: Group) -> dict[str, Group]:
    """Groups that each hold steps, or that are numbered and hold the same arrays."""
    groups = _groups(parent)
    numbered = {name: group for name, group in groups.items() if NUMBER.search(name)}
    alike = len({frozenset(group) for group in numbered.values()}) == 1
    stepped = {name: group for name, group in groups.items() if has_steps(list(group))}
    return numbered if numbered and (alike or stepped) else stepped


def _ending_once(
    groups: dict[str, Group], writer: DecodedFileWriter
) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """robomimic sets `dones` on every step at which the task is solved, and records on."""
    numbers = [int(found[0]) for name in groups if (found := NUMBER.search(name))]
    if len(set(numbers)) < len(groups):
        numbers = list(range(len(groups)))
    for number, group in zip(numbers, groups.values(), strict=True):
        roles, flags = find_roles(list(group)), {}
        for name in (roles[role] for role in ("done", "terminated") if role in roles):
            check_numbers(group[name], name)
            writer.reserve(8 * group[name].size)
            flags[name] = np.array(group[name])
            if flags[name][:-1].any():
                text = f"{name} is set before an episode's last step too. Only the last counts."
                writer.note("info", "flag-inside-episode", text)
                flags[name][:-1] = 0
        yield number, ChainMap(flags, group)  # type: ignore[arg-type]
