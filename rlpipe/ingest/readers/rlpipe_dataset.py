"""A dataset that rlpipe wrote: an ingest's artifact, or the frames of a fine-tuning."""

import json
from pathlib import Path

from rlpipe.data import image_store
from rlpipe.data.dataset import Dataset, blocks
from rlpipe.errors import InputError, as_damage
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.store.documents import checksum


def _dataset_folder(folder: Path) -> Path:
    in_artifact = (folder / "manifest.json").is_file() and (folder / "frames").is_dir()
    return folder / "frames" if in_artifact else folder


def members(folder: Path) -> list[Path]:
    files = [_dataset_folder(folder) / name for name in ("dataset.json", "table.f32")]
    images = [file for file in [_dataset_folder(folder) / image_store.FILE] if file.is_file()]
    return files + images if all(file.is_file() for file in files) else []


def _verify(files: list[Path]) -> None:
    """Against the manifest of the artifact that they belong to, if there is one."""
    folder = files[0].parent
    artifact = folder.parent if folder.name == "frames" else folder
    if not (artifact / "manifest.json").is_file():
        return
    promised = dict(json.loads((artifact / "manifest.json").read_bytes())["files"])
    for file in files:
        name = file.relative_to(artifact).as_posix()
        if name in promised and promised[name] != checksum(file):
            raise InputError(f"{name} is damaged: it does not have the checksum in its manifest.")


def opened(path: Path) -> Dataset:
    with as_damage(ValueError, KeyError, TypeError, what="the dataset"):
        _verify(members(path))
        return Dataset(_dataset_folder(path))


def read(path: Path, writer: DecodedFileWriter) -> None:
    dataset = opened(path)
    header, layout, action = writer.header, dataset.layout, dataset.spaces.action
    header.format = "rlpipe dataset"
    header.observation, header.action = dataset.spaces.observation.logged, action
    columns = header.observation.columns  # Derived ones are worked out anew.
    header.checked = True
    writer.reserve(dataset.table.nbytes)
    for block in blocks(len(dataset.table), 4 * layout.width + 2 * header.observation.pixels):
        rows = dataset.table[block]
        if dataset.images:
            images = writer.images(header.observation)
            images.load(dataset.images.dump(images.lacks(layout.image_keys(rows))))
        masks = {"mask": layout.mask, "next_mask": layout.next_mask}
        writer.add(
            observation=rows[:, layout.stored][:, :columns],
            next_observation=rows[:, layout.next_stored][:, :columns],
            action=rows[:, layout.action] + action.start,
            reward=rows[:, layout.reward],
            terminated=rows[:, layout.terminated],
            end=rows[:, layout.last],
            **{name: rows[:, columns] for name, columns in masks.items() if columns},
        )
