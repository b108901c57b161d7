"""What TorchRL's `ReplayBuffer.dumps` and a TensorDict's `memmap` write, read without torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.data.arrays import Array, Indices
from rlpipe.errors import InputError, as_damage
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.arrays import read_arrays
from rlpipe.spaces.action import Action
from rlpipe.text import some

OUTCOMES = ("reward", "terminated", "truncated", "done")
"""They are read under `next`. At the root they describe the state before the step."""
BOOKKEEPING = (*OUTCOMES, "action", "action_mask", "step_count", "is_init", "episode_reward")
SAMPLE_ROWS = 100


def _storage(folder: Path) -> Path:
    return folder / "storage" if (folder / "storage/storage_metadata.json").is_file() else folder


def members(folder: Path) -> list[Path]:
    storage = _storage(folder)
    mapped = (storage / "meta.json").is_file() and any(storage.glob("*.memmap"))
    if not (mapped or (storage / "storage_metadata.json").is_file()):
        return []
    files = [*storage.rglob("*.json"), *storage.rglob("*.memmap")]
    return sorted([*files, *storage.parent.glob("writer/metadata.json")])


class _Rows:
    """An array's rows in another order."""

    def __init__(self, array: Array, order: Indices) -> None:
        self.array, self.order = array, order
        self.dtype, self.shape = array.dtype, (len(order), *array.shape[1:])

    def __getitem__(self, rows: Any) -> Array:
        return np.asarray(self.array[self.order[rows]])


def _json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _arrays(folder: Path, batch: int, prefix: str = "") -> Iterator[tuple[str, Array]]:
    """With the first `batch` dimensions as one. Names are those of files that are in the folder."""
    meta = _json(folder / "meta.json")
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from _arrays(path, batch, f"{prefix}{path.name}/")
        elif path.suffix == ".memmap" and (about := meta.get(path.stem)) and path.stat().st_size:
            dtype = np.dtype(about["dtype"].removeprefix("torch."))
            if not dtype.hasobject and not about.get("is_nested"):
                array = np.asarray(np.memmap(path, dtype, "r", shape=tuple(about["shape"])))
                yield prefix + path.stem, array.reshape(-1, *array.shape[batch:])


def read(path: Path, writer: DecodedFileWriter) -> None:
    writer.header.format, storage = "TorchRL replay buffer", _storage(path)
    with as_damage(ValueError, TypeError, KeyError, AttributeError, what="the replay buffer"):
        shape = _json(storage / "meta.json").get("shape") or [0]
        arrays = dict(_arrays(storage, len(shape)))
        filled = int(_json(storage / "storage_metadata.json").get("len", shape[0]))
        state = _json(storage.parent / "writer/metadata.json")
        # With `ndim=2`, `len` counts every environment's steps, and the writer only the rows.
        filled = min(filled, int(state.get("write_count") or filled))
        cursor = int(state.get("cursor", 0))
    seen = [name for name in arrays if f"next/{name}" in arrays and name not in BOOKKEEPING]
    seen = [name for name in seen if name in ("observation", "pixels")] * (
        "observation" in seen
    ) or seen
    if not (seen and "action" in arrays):
        raise InputError(
            "it is a TorchRL replay buffer, but not one of TensorDicts with an action and a next "
            f"observation: it has {some(list(arrays)) or 'none'}. Load it, and write its steps "
            "with rlpipe.save_log."
        )
    # Once the buffer is full, its oldest row is the one that is written next.
    places = np.arange(len(arrays["action"])).reshape(shape[0], -1)[:filled]
    order = _in_time(np.roll(places, -cursor, 0), arrays[seen[0]], arrays[f"next/{seen[0]}"])
    rows = {name: _Rows(array, order) for name, array in arrays.items()}
    steps: dict[str, Any] = {"action": rows["action"]}
    for prefix in ("", "next/"):
        own = {name.replace("/", "."): rows[prefix + name] for name in seen}
        steps[f"{prefix}observation"] = own if len(own) > 1 else rows[prefix + seen[0]]
    wanted = [*(f"next/{name}" for name in OUTCOMES), "action_mask", "next/action_mask"]
    steps |= {name: rows[name] for name in wanted if name in rows}
    first = rows["action"][:SAMPLE_ROWS]
    if first.dtype.kind != "f" and first.shape[1:] > (1,) and (first.sum(1) == 1).all():
        writer.header.action = Action.choice(first.shape[1])  # TorchRL's are one-hot by default.
    read_arrays(steps, writer)


def _in_time(places: Indices, seen: Array, after: Array) -> Indices:
    """Time runs along the second dimension of whole rollouts, and the first of batched steps."""

    def continuity(order: Indices) -> int:
        first = order[:SAMPLE_ROWS]
        return sum(map(np.array_equal, after[first[:-1]], seen[first[1:]]))

    return max(places.ravel(), places.T.ravel(), key=continuity)
