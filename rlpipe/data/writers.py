"""Writing a dataset out in other tools' formats. rlpipe reads each of them back."""

import dataclasses
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.config.env import EnvSettings
from rlpipe.data.arrays import Array, apart
from rlpipe.data.dataset import Dataset, blocks
from rlpipe.envs.make import registered
from rlpipe.envs.spaces import joined, space_of
from rlpipe.errors import InputError
from rlpipe.spaces.nesting import leaves_of
from rlpipe.store import disk
from rlpipe.store.secrets import redact

Writers = dict[str, Callable[[Dataset, Path, EnvSettings | None], None]]


def check_destination(out: Path, suffixes: Collection[str]) -> None:
    if out.suffix.lower() not in suffixes:
        raise InputError(
            f"{out.name} should end in one of {', '.join(filter(None, suffixes))}"
            f"{', or have no suffix for a Minari dataset' if '' in suffixes else ''}."
        )
    if out.exists():
        raise InputError(f"{out} exists already, and is not overwritten. Choose another name.")


def write_log(
    dataset: Dataset, out: Path, env: EnvSettings | None = None, writers: Writers | None = None
) -> None:
    """In the format that the suffix names."""
    writers = writers or WRITERS
    check_destination(out, writers)
    if dataset.spaces.observation.images and out.suffix.lower() not in ("", ".hdf5", ".h5"):
        raise InputError("Images are written as HDF5, or with no suffix as a Minari dataset.")
    with whole_or_absent(out) as aside:
        writers[out.suffix.lower()](dataset, aside, env)


@contextmanager
def whole_or_absent(out: Path) -> Iterator[Path]:
    """A path for a file or a folder, which becomes `out` if the block ends well."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=".", suffix=".part", dir=out.parent)).absolute()
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None
    try:
        yield aside / out.name
        disk.move(aside / out.name, out)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _steps(dataset: Dataset, rows: slice) -> dict[str, Any]:
    """Under D4RL's names."""
    table, layout, spaces = np.asarray(dataset.table[rows]), dataset.layout, dataset.spaces
    terminals, unflatten = table[:, layout.terminated] > 0, spaces.observation.unflatten
    steps = {
        "observations": unflatten(dataset.filled(table[:, layout.stored])),
        "actions": spaces.action.for_env(table[:, layout.action]),
        "rewards": table[:, layout.reward],
        "next_observations": unflatten(dataset.filled(table[:, layout.next_stored])),
        "terminals": terminals,
        "timeouts": (table[:, layout.last] > 0) & ~terminals,
    }
    if layout.mask and layout.next_mask:
        steps["action_mask"] = table[:, layout.mask] > 0
        steps["next_action_mask"] = table[:, layout.next_mask] > 0
    return steps


def _by_route(steps: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    for path, array in leaves_of(steps):
        yield "/".join(f"_index_{key}" if isinstance(key, int) else key for key in path), array


def _blocks(dataset: Dataset) -> Iterator[slice]:
    row_bytes = 4 * dataset.layout.width + 8 * dataset.spaces.observation.pixels
    return blocks(len(dataset.table), row_bytes)


def _write_hdf5(dataset: Dataset, path: Path, env: EnvSettings | None) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        for rows in _blocks(dataset):
            for name, values in _by_route(_steps(dataset, rows)):
                shape = (len(dataset.table), *values.shape[1:])
                file.require_dataset(name, shape, values.dtype)[rows] = values


def _write_npz(dataset: Dataset, path: Path, env: EnvSettings | None) -> None:
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **dict(_by_route(_steps(dataset, slice(None)))))


def _tables(dataset: Dataset) -> Iterator[Any]:
    from rlpipe.data.saving import as_table

    starts = dataset.episodes["start"]
    for rows in _blocks(dataset):
        numbers = np.arange(rows.start, rows.stop)
        episode = np.searchsorted(starts, numbers, "right") - 1
        places = {"episode": episode, "step": numbers - starts[episode]}
        yield as_table(places | _steps(dataset, rows))


def _numbered(dataset: Dataset) -> Iterator[Any]:
    """Vectors become numbered columns, so no header comes from a user's text."""
    import pyarrow as pa

    layout = dataset.layout
    vectors = {
        "observations": ("obs", layout.observation),
        "next_observations": ("next_obs", layout.next_observation),
        "actions": ("action", layout.action),
        "action_mask": ("action_mask", layout.mask),
        "next_action_mask": ("next_action_mask", layout.next_mask),
    }
    for rows, table in zip(_blocks(dataset), _tables(dataset), strict=True):
        columns: dict[str, Any] = {}
        for name in table.column_names:
            if name in vectors and pa.types.is_nested(table[name].type):
                prefix, entries = vectors[name]
                values = dataset.table[rows][:, entries].T
                columns |= {f"{prefix}_{n}": np.array(each) for n, each in enumerate(values)}
            else:
                columns[name] = table[name]
        yield pa.table(columns)


def write_tables(tables: Iterator[Any], path: Path) -> None:
    """Arrow tables with the same columns, as JSON lines, CSV or Parquet."""
    from pyarrow import csv, parquet

    if path.suffix.lower() == ".jsonl":
        with path.open("w", encoding="utf-8") as text:
            text.writelines(json.dumps(row) + "\n" for each in tables for row in each.to_pylist())
        return
    first = next(tables)
    writer = csv.CSVWriter if path.suffix.lower() == ".csv" else parquet.ParquetWriter
    with writer(path, first.schema) as file:
        for table in itertools.chain([first], tables):
            file.write_table(table)


def _write_minari(dataset: Dataset, path: Path, env: EnvSettings | None) -> None:
    import minari  # type: ignore[import-untyped]
    from minari.dataset.minari_storage import MinariStorage  # type: ignore[import-untyped]

    path.mkdir()
    observation_space, action_space = _gym_spaces(dataset)
    storage = MinariStorage.new(
        path / "data", observation_space, action_space, _env_spec(env), jpeg_encoding=False
    )
    storage.update_episodes(_minari_episodes(dataset))
    name = re.sub(r"[^-\w]", "_", path.name)
    dataset_id = name if re.search(r".-v\d+$", name) else f"{name}-v0"
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})


def _env_spec(env: EnvSettings | None) -> Any:
    """What lets Minari make the environment again, where Gymnasium's entry says all of it."""
    if env is None or env.id is None or env.frame_skip > 1:
        return None
    spec = registered(env)
    if not isinstance(spec.entry_point, str):
        return None
    limit = env.max_episode_steps or spec.max_episode_steps
    kwargs = redact(spec.kwargs | env.kwargs)
    return dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit)


def _gym_spaces(dataset: Dataset) -> tuple[Any, Any]:
    observation, action = dataset.spaces.observation, dataset.spaces.action
    boxes: list[Any] = [spaces.Box(-np.inf, np.inf, part.shape) for part in observation.parts]
    empty = np.empty((0, 0))
    for image in observation.images:
        boxes.append(spaces.Box(0, 255, image.as_given(empty).shape[1:], np.uint8))
    return joined(observation.nest(boxes)), space_of(action)


def _minari_episodes(dataset: Dataset) -> Iterator[Any]:
    from minari.data_collector import EpisodeBuffer  # type: ignore[import-untyped]

    layout = dataset.layout
    for start, length in dataset.episodes[["start", "length"]].tolist():
        table = np.asarray(dataset.table[start : start + length])
        seen, after = table[:, layout.stored], table[:, layout.next_stored]
        # Minari stores each observation once, so an episode that jumps is written in pieces.
        jumps = np.flatnonzero(apart(after[:-1], seen[1:])) + 1
        for first, stop in zip([0, *jumps], [*jumps, length], strict=True):
            steps = _steps(dataset, slice(start + first, start + stop))
            truncations = np.append(steps["timeouts"][:-1], not steps["terminals"][-1])
            flat = np.vstack([seen[first:stop], after[stop - 1]])
            infos = {}
            if "action_mask" in steps:
                masks = [steps["action_mask"], steps["next_action_mask"][-1]]
                infos["action_mask"] = np.vstack(masks)
            yield EpisodeBuffer(
                observations=dataset.spaces.observation.unflatten(dataset.filled(flat)),
                actions=steps["actions"],
                rewards=steps["rewards"],
                terminations=steps["terminals"],
                truncations=truncations,
                infos=infos,
            )


WRITERS: Writers = {
    "": _write_minari,
    ".hdf5": _write_hdf5,
    ".h5": _write_hdf5,
    ".npz": _write_npz,
    ".parquet": lambda dataset, path, _: write_tables(_tables(dataset), path),
    ".csv": lambda dataset, path, _: write_tables(_numbered(dataset), path),
    ".jsonl": lambda dataset, path, _: write_tables(_tables(dataset), path),
}
