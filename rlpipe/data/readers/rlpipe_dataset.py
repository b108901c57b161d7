"""A dataset that rlpipe wrote: an ingest's artifact, or the frames of a fine-tuning."""

from pathlib import Path

from rlpipe.data.dataset import Dataset, blocks
from rlpipe.data.errors import IncompleteLogError
from rlpipe.data.part import PartWriter


def _dataset_folder(folder: Path) -> Path:
    in_artifact = (folder / "manifest.json").is_file() and (folder / "frames").is_dir()
    return folder / "frames" if in_artifact else folder


def members(folder: Path) -> list[Path]:
    files = [_dataset_folder(folder) / name for name in ("dataset.json", "table.f32")]
    return files if all(file.is_file() for file in files) else []


def read(path: Path, part: PartWriter) -> None:
    try:
        dataset = Dataset(_dataset_folder(path))
    except (ValueError, KeyError, TypeError) as error:
        raise IncompleteLogError(f"the dataset is damaged: {error}") from None
    header, layout, action = part.header, dataset.layout, dataset.spaces.action
    header.format = "rlpipe dataset"
    header.observation, header.action = dataset.spaces.observation, action
    header.checked = True
    part.reserve(dataset.table.nbytes)
    for block in blocks(len(dataset.table), 4 * layout.width):
        rows = dataset.table[block]
        masks = {"mask": layout.mask, "next_mask": layout.next_mask}
        part.add(
            observation=rows[:, layout.observation],
            next_observation=rows[:, layout.next_observation],
            action=rows[:, layout.action] + action.start,
            reward=rows[:, layout.reward],
            terminated=rows[:, layout.terminated],
            end=rows[:, layout.last],
            **{name: rows[:, columns] for name, columns in masks.items() if columns},
        )
