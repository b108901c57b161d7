"""The second pass over a log: its chosen rows, packed as the dataset holds them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlpipe.data.arrays import Array
from rlpipe.data.dataset import TEST_STEPS, Layout, blocks
from rlpipe.data.image_store import ImageStore
from rlpipe.ingest.checks.profile import Profile
from rlpipe.ingest.checks.scan import choices_of, masks_of
from rlpipe.ingest.checks.selection import Selection
from rlpipe.ingest.checks.task import Task
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import Floats, ObservationSpec


def pack(chosen: Selection, layout: Layout, task: Task, profile: Profile) -> Iterator[Floats]:
    normalized = bool(chosen.log.data.normalized_actions) and not chosen.log.header.checked
    for block, rows, following in chosen.log.blocks():
        used, terminal = chosen.used[block], chosen.terminal[block]
        if not used.any():
            continue
        table = np.empty((len(used), layout.width), np.float32)
        table[:, layout.stored] = rows["observation"]
        after = table[:, layout.next_stored]
        after[:] = rows.get("next_observation", following["observation"])
        # What follows a true end has no value, but it must be finite and of this episode.
        unknown = np.flatnonzero(terminal)
        stored = "next_observation" in rows
        closed = following["idle"][unknown] if "idle" in rows else False
        unknown = unknown[~((stored | closed) & np.isfinite(after[unknown]).all(1))]
        after[unknown] = rows["observation"][unknown]
        table[:, layout.action] = _actions(rows["action"], normalized, task)
        with np.errstate(over="ignore"):  # Only in bad rows, which are not used.
            table[:, layout.reward] = rows.get("reward", 0.0)
        table[:, layout.terminated] = terminal
        table[:, layout.last] = chosen.last[block]
        if layout.mask and layout.next_mask:
            masks = _masks(rows, following, terminal, task)
            table[:, layout.mask], table[:, layout.next_mask] = masks
        if not used.all():
            table = table[used]
        numbers = np.flatnonzero(used) + block.start
        profile.add(numbers, table[:, layout.observation], table[:, layout.action])
        if task.action.kind != "discrete":
            actions = table[:, layout.action]
            np.clip(actions, task.action.low, task.action.high, out=actions)
        yield table


def keep_test_steps(chosen: list[Selection], action: Action, out: Path) -> None:
    """Beside the table, where a probe wrote any of its rows."""
    if not any("probe" in each.log and each.log.column("probe").any() for each in chosen):
        return
    places = np.argsort(np.argsort(action.labels))
    steps = [
        each.log.column("probe")[each.used][:, places]
        if "probe" in each.log
        else np.zeros((each.used.sum(), action.columns), np.float32)
        for each in chosen
    ]
    np.save(out / TEST_STEPS, np.concatenate(steps))


def copy_images(
    keys: Floats, source: ImageStore, own: ObservationSpec, out: ImageStore, spec: ObservationSpec
) -> None:
    """Those that `out` lacks, shrunk from the log's size to the dataset's."""
    keys, edges = out.lacks(keys), np.cumsum([image.size for image in own.images])
    shrinking = [a.to(b.longest) for a, b in zip(own.images, spec.images, strict=True)]
    for block in blocks(len(keys), 4 * own.pixels):
        parts = zip(shrinking, np.split(source[keys[block]], edges[:-1], axis=1), strict=True)
        small = [image.flatten(part.reshape(-1, *image.shape)) for image, part in parts]
        out.add(np.hstack(small).astype(np.uint8), keys[block])


def _actions(actions: Array, normalized: bool, task: Task) -> Array:
    if task.action.kind == "discrete":
        return choices_of(actions, task)[:, None]
    if normalized:
        low, high = np.array([task.action.low, task.action.high])
        chooses = [bool(part.values) for part in task.action.parts]
        return np.where(chooses, actions, (low + high) / 2 + actions * (high - low) / 2)
    return actions


def _masks(
    rows: dict[str, Array], following: dict[str, Array], terminal: Array, task: Task
) -> tuple[Array, Array]:
    everything = np.ones((len(terminal), task.action.size), bool)
    now, after = masks_of(rows, task), masks_of(rows, task, "next_")
    if after is None:
        after = masks_of(following, task)
    if now is None or after is None:
        return everything, everything
    return now, after | (terminal | ~after.any(1))[:, None]
