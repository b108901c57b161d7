"""Clearing out what no promoted version, recent run or live run of any pipeline needs."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from rlpipe.store.backend import Entry
from rlpipe.store.disk import PART
from rlpipe.store.documents import DamagedError, Document
from rlpipe.store.objects import ASIDE
from rlpipe.store.registry import needed_artifacts
from rlpipe.store.runs import GC_LOCK, RUNS, RunRecord, read_run, run_keys
from rlpipe.store.store import ARTIFACTS, WORK, Store, holds_frames

logger = logging.getLogger(__name__)

Kind = Literal["artifact", "checkpoints", "set aside", "run record", "unfinished write"]
_NO_WRITE_TAKES = timedelta(days=1)


class Pins(Document):
    """Saved as `<name>/pins/<anything>.json`, it keeps these artifacts and their parents."""

    artifacts: list[str]


class Item(BaseModel):
    key: str
    kind: Kind
    bytes: int


class Collection(BaseModel):
    dry_run: bool
    removed: list[Item]
    frames_kept: list[Item]
    """What would have gone too, had it not held online frames."""


@dataclass(frozen=True)
class _Garbage:
    key: str
    kind: Kind
    entries: list[Entry]
    lock: str
    """Whoever writes it holds this lock."""

    @property
    def item(self) -> Item:
        return Item(key=self.key, kind=self.kind, bytes=sum(entry.size for entry in self.entries))

    @property
    def irreplaceable(self) -> bool:
        is_folder = self.kind in ("artifact", "checkpoints")
        has_frames = is_folder and any(holds_frames(entry.key) for entry in self.entries)
        return has_frames or self.kind == "set aside"


def collect(
    store: Store, *, keep_days: float, keep_runs: int, frames: bool = False, dry_run: bool = False
) -> Collection:
    """A run is recent if it ended within `keep_days`, or is among its pipeline's `keep_runs`."""
    collection = Collection(dry_run=dry_run, removed=[], frames_kept=[])
    if not store.backend.folders():
        return collection
    since = datetime.now(UTC) - timedelta(days=keep_days)
    with nullcontext() if dry_run else store.lock(GC_LOCK, "Waiting for another `rlpipe gc`."):
        # All is decided before anything goes, so that a damaged registry stops it in time.
        for garbage in _find_garbage(store, since, keep_runs):
            if garbage.irreplaceable and not frames:
                collection.frames_kept.append(garbage.item)
            elif not store.backend.is_locked(garbage.lock) if dry_run else _remove(store, garbage):
                collection.removed.append(garbage.item)
    collection.removed = [item for item in collection.removed if item.bytes]
    return collection


def _find_garbage(store: Store, since: datetime, keep_runs: int) -> list[_Garbage]:
    # Runs before registries: a run that promotes meanwhile is then seen in one or the other.
    recent, old_records = _sort_runs(store, since, keep_runs)
    folders = [*_folders(store, ARTIFACTS, "artifact"), *_folders(store, WORK, "checkpoints")]
    used = {reference for record in recent for reference in record.uses}
    used |= _promoted_and_pinned(store)
    used |= {folder.lock for folder in folders if _touched_since(folder, since)}
    needed = _with_ancestors(store, used, [f.lock for f in folders if f.kind == "artifact"])
    aside = [_Garbage(key, "set aside", held, key) for key, held in store.grouped(ASIDE, 2).items()]
    return [
        *(folder for folder in folders if folder.lock not in needed),
        *(folder for folder in aside if not _touched_since(folder, since)),
        *old_records,
        *_unfinished_writes(store),
    ]


def _sort_runs(
    store: Store, since: datetime, keep_runs: int
) -> tuple[list[RunRecord], list[_Garbage]]:
    entries = {entry.key: entry for entry in store.backend.entries(RUNS)}
    records: list[RunRecord] = []
    old = []
    for key in run_keys(store):
        try:
            records += filter(None, [read_run(store, key)])
        except DamagedError:
            if store.backend.is_locked(key):
                raise  # there is no telling what that live run needs
            if key in entries and entries[key].modified < since:
                old.append(key)
    recent, seen = [], Counter[str]()
    for record in records:
        seen[record.pipeline] += 1
        is_new = seen[record.pipeline] <= keep_runs or (record.ended or record.started) >= since
        if is_new or record.state == "running":
            recent.append(record)
        elif not record.promoted_version and record.key in entries:
            old.append(record.key)
    return recent, [_Garbage(key, "run record", [entries[key]], key) for key in old]


def _promoted_and_pinned(store: Store) -> set[str]:
    needed = needed_artifacts(store)
    for name in store.pipelines():
        for key in store.keys(f"{name}/pins"):
            if pins := store.load(key, Pins):
                needed.update(pins.artifacts)
    return needed


def _with_ancestors(store: Store, references: set[str], stored: Iterable[str]) -> set[str]:
    parents = {}
    # Every manifest is read, needed or not, so that one of a newer format is refused.
    for reference in stored:
        try:
            if manifest := store.manifest(reference):
                parents[reference] = set(manifest.parents.values())
                if delta := store.delta(reference):
                    parents[reference].add(delta.base)
        except DamagedError as error:
            logger.warning("%s", error)
    needed, waiting = set(references), list(references)
    while waiting:
        new = parents.get(waiting.pop(), set()) - needed
        needed |= new
        waiting += new
    return needed


def _folders(store: Store, top: str, kind: Kind) -> Iterator[_Garbage]:
    """Each `top/stage/identity`, with those that are left only in this machine's cache."""
    grouped = store.grouped(top, depth=3)
    for path in (store.backend.folder / top).glob("*/*/"):
        grouped.setdefault(path.relative_to(store.backend.folder).as_posix(), [])
    for key, entries in grouped.items():
        yield _Garbage(key, kind, entries, key.removeprefix(f"{top}/"))


def _unfinished_writes(store: Store) -> Iterator[_Garbage]:
    for top in (RUNS, *store.pipelines()):
        for entry in store.backend.entries(top):
            abandoned = entry.modified < datetime.now(UTC) - _NO_WRITE_TAKES
            if abandoned and PART.fullmatch(entry.key.rpartition("/")[2]):
                yield _Garbage(entry.key, "unfinished write", [entry], entry.key)


def _touched_since(garbage: _Garbage, since: datetime) -> bool:
    return any(entry.modified >= since for entry in garbage.entries)


def _remove(store: Store, garbage: _Garbage) -> bool:
    with store.try_lock(garbage.lock) as ours:
        if not ours:
            return False
        if garbage.kind in ("run record", "unfinished write"):
            store.delete(garbage.key)
        elif store.backend.entries(garbage.key) == garbage.entries:
            store.remove(garbage.key)
        else:
            return False
    return True
