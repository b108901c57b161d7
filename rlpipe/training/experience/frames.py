"""Collected frames as a checkpoint holds them, and as a log. Needs no torch.

A frame is a dataset's row, perhaps with notes after it. The copies of the environment take turns.
"""

from pathlib import Path

import numpy as np

from rlpipe.data.dataset import Layout, write_dataset
from rlpipe.data.image_store import ImageStore
from rlpipe.spaces.specs import Floats, Spaces


def layout_of(spaces: Spaces) -> Layout:
    return Layout.of(spaces, masked=spaces.action.kind == "discrete")


def encode(rows: Floats, layout: Layout, images: ImageStore | None) -> bytes:
    """With images, the rows' size comes first and the images last."""
    content = rows.astype("<f4").tobytes()
    if images is None:
        return content
    pixels = images.dump(np.unique(layout.image_keys(rows), axis=0))
    return len(content).to_bytes(8) + content + pixels


def decode(content: bytes, images: ImageStore | None) -> Floats:
    """The rows' values, flat. Their images join `images`."""
    if images:
        end = 8 + int.from_bytes(content[:8])
        images.load(content[end:])
        content = content[8:end]
    return np.frombuffer(content, "<f4").copy()


def has_masks(rows: Floats, layout: Layout) -> bool:
    """Whether any choice has been forbidden."""
    return not rows[:, layout.last + 1 : layout.width].all()


def write_frames(
    folder: Path, spaces: Spaces, rows: Floats, copies: int, images: ImageStore | None
) -> None:
    """As a dataset, in which each episode's rows follow each other."""
    layout, runs = layout_of(spaces), [rows[copy::copies].copy() for copy in range(copies)]
    for run in runs:
        # A restart of the environment may have ended an episode after its rows were saved.
        restarted = (run[:-1, layout.next_stored] != run[1:, layout.stored]).any(1)
        run[:-1][restarted, layout.last] = run[-1:, layout.last] = 1
    width = layout.width if has_masks(rows, layout) else layout.last + 1
    write_dataset(folder, spaces, np.concatenate(runs)[:, :width], images)
