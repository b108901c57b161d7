"""Minari 0.4 and 0.5, read without its loader, which would import code that the metadata names."""

import json
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

from rlpipe.envs.spaces import action_of
from rlpipe.errors import InputError, as_damage
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.arrays import add_steps, require
from rlpipe.ingest.readers.hdf5 import Group, open_hdf5
from rlpipe.ingest.readers.observations import check_numbers
from rlpipe.ingest.readers.probe import MINARI_EPISODE, MINARI_KEYS
from rlpipe.spaces.images import looks_like_image

FIELDS = {
    "observation": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}


def members(folder: Path) -> list[Path]:
    data = _data_folder(folder)
    if (data / "main_data.hdf5").is_file():
        return sorted(path for path in data.iterdir() if path.suffix in (".hdf5", ".json"))
    if (data / "metadata.json").is_file() and (episodes := _episode_files(data)):
        return [data / "metadata.json", *(path for _, files in episodes for path in files)]
    return []


def _data_folder(folder: Path) -> Path:
    return folder / "data" if (folder / "data").is_dir() else folder


def _episode_files(data: Path) -> list[tuple[int, list[Path]]]:
    numbered = [path for path in data.iterdir() if path.name.isdecimal() and path.is_dir()]
    episodes = [(int(path.name), sorted(path.glob("part-*"))) for path in numbered]
    return sorted(episode for episode in episodes if episode[1])


def read(path: Path, writer: DecodedFileWriter) -> None:
    data = _data_folder(path) if path.is_dir() else None
    metadata = _read_metadata(data / "metadata.json") if data else {}
    episodes = 0
    if data and not (data / "main_data.hdf5").is_file():
        _declare(metadata, writer)
        for number, arrays in _arrow_episodes(data, metadata, writer):
            episodes += _add_episode(number, arrays, writer)
    else:
        writer.header.format = f"Minari {'0.5' if metadata else '0.4'} HDF5"
        with open_hdf5(data / "main_data.hdf5" if data else path, data) as root:
            stored = [name for name in (*MINARI_KEYS, "total_episodes") if name in root.attributes]
            metadata = {name: root.attributes[name] for name in stored} | metadata
            _declare(metadata, writer)
            for number in sorted(int(m[1]) for m in map(MINARI_EPISODE.fullmatch, root) if m):
                group = root.get(f"episode_{number}")
                if not isinstance(group, Group):
                    raise InputError(f"episode_{number} should be a group of arrays.")
                episodes += _add_episode(number, group, writer)
    if (promised := metadata.get("total_episodes", episodes)) != episodes:
        text = f"its metadata counts {promised} episodes, but there are {episodes}."
        writer.note("warning", "episodes-missing", text)


def _add_episode(number: int, arrays: Mapping[str, Any], writer: DecodedFileWriter) -> int:
    require(arrays, *FIELDS.values(), where=f"episode {number}: ")
    fields = {field: (name, arrays[name]) for field, name in FIELDS.items()}
    discrete = writer.header.action and writer.header.action.kind == "discrete"
    infos = arrays.get("infos") if discrete else None
    if isinstance(infos, Mapping) and "action_mask" in infos:
        masks = infos["action_mask"]
        check_numbers(masks, "infos/action_mask")
        writer.reserve(4 * masks.size)
        fields["mask"] = "infos/action_mask", masks[:-1]
        fields["next_mask"] = "infos/action_mask", masks[1:]
    add_steps(writer, fields, final_observation=True, episode=number)
    return 1


def _read_metadata(path: Path) -> dict[str, Any]:
    with as_damage(ValueError, TypeError, what=path.name):
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _nested(metadata: dict[str, Any], name: str) -> dict[str, Any]:
    value = metadata.get(name) or {}
    return dict((json.loads(value) if isinstance(value, str | bytes) else value) or {})


def _declare(metadata: dict[str, Any], writer: DecodedFileWriter) -> None:
    from minari.serialization import deserialize_space  # type: ignore[import-untyped]

    header = writer.header
    try:
        if space := _nested(metadata, "action_space"):
            header.action = action_of(deserialize_space(space))
        spec = _nested(metadata, "env_spec")
        header.env = str(spec["id"]) if spec.get("id") else None
        header.time_limit = int(spec.get("max_episode_steps") or 0) or None
        scores = metadata.get("ref_min_score"), metadata.get("ref_max_score")
        if scores[0] is not None and scores[1] is not None:
            header.reference_scores = float(scores[0]), float(scores[1])
    except (ValueError, TypeError, KeyError, AttributeError, AssertionError, OverflowError) as why:
        raise InputError(f"its metadata cannot be understood: {why!r}.") from None


def _arrow_episodes(
    data: Path, metadata: dict[str, Any], writer: DecodedFileWriter
) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow as pa

    from rlpipe.ingest.readers.arrow import batches_of

    discrete = writer.header.action and writer.header.action.kind == "discrete"
    names = [*FIELDS.values(), *(["infos"] if discrete else [])]
    for number, files in _episode_files(data):
        writer.header.format = f"Minari 0.5 {files[0].suffix[1:].title()}"
        batches = [batch for file in files for batch in batches_of(file, writer, names)]
        if not batches:
            continue
        table = pa.Table.from_batches(batches)
        # Every column has the observations' length: the last row of the others is padding.
        arrays: dict[str, Any] = {}
        for name in [name for name in table.column_names if name != "infos"]:
            rows = table[name].combine_chunks()[: None if name == "observations" else -1]
            arrays[name] = _from_arrow(rows, _nested(metadata, f"{name[:-1]}_space"))
        if "infos.action_mask" in (flat := table.flatten()).column_names:
            masks = _from_arrow(flat["infos.action_mask"].combine_chunks(), {})
            arrays["infos"] = {"action_mask": masks}
        yield number, arrays


def _from_arrow(array: Any, space: dict[str, Any]) -> Any:
    import pyarrow as pa

    if pa.types.is_struct(array.type):
        inner = space.get("subspaces") or {}
        inner = inner if isinstance(inner, dict) else {str(n): each for n, each in enumerate(inner)}
        members = {
            field.name: _from_arrow(array.field(field.name), inner.get(field.name, {}))
            for field in array.type
        }
        return tuple(members.values()) if space.get("type") == "Tuple" else members
    if pa.types.is_fixed_size_list(array.type):
        values = array.flatten().to_numpy(zero_copy_only=False)
        shape = tuple(space.get("shape", ()))
        size = array.type.list_size
        is_image = looks_like_image(shape, str(values.dtype)) and prod(shape) == size
        return values.reshape(-1, *(shape if is_image else [size]))
    if pa.types.is_list(array.type) and len(set(array.value_lengths().to_pylist())) == 1:
        return array.flatten().to_numpy(zero_copy_only=False).reshape(len(array), -1)
    return array.to_numpy(zero_copy_only=False)
