"""The store: artifacts by their recipe, each built once and checked whenever it is used."""

import errno
import logging
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlpipe.config.base import is_url
from rlpipe.errors import InputError, RlpipeError, StoreError
from rlpipe.store import deltas, disk
from rlpipe.store.artifact import MANIFEST, Artifact, Manifest, Recipe
from rlpipe.store.backend import Backend, Hold
from rlpipe.store.checkpoints import Checkpoints
from rlpipe.store.documents import DamagedError, NewerFormatError, decode, encode
from rlpipe.store.local import LocalBackend
from rlpipe.store.objects import Objects
from rlpipe.store.secrets import redact

logger = logging.getLogger(__name__)

ARTIFACTS = "_artifacts"
WORK = "_work"
_NEARLY_FULL_BYTES = 2**20

before_use: ContextVar[Callable[["Store", str], None] | None] = ContextVar("use", default=None)
"""Told each artifact's reference before it is looked for, so that a run can shield it from gc."""


@dataclass(frozen=True)
class Workspace:
    out: Path
    """An empty folder on this machine, whose files become the artifact."""
    checkpoints: Checkpoints
    """They outlive a failed attempt."""


class Store(Objects):
    def __init__(self, location: str) -> None:
        super().__init__(_backend_at(location))
        self.location = location
        self._reported: set[str] = set()

    def find(self, recipe: Recipe) -> Artifact | None:
        return self.get(recipe.reference)

    def get(self, reference: str) -> Artifact | None:
        """The artifact with every file checked. A damaged one is reported and counts as absent."""
        if tell := before_use.get():
            tell(self, reference)
        try:
            if (manifest := self.manifest(reference)) is None:
                return None
            return Artifact(self._fetch(manifest), manifest)
        except DamagedError as error:
            if reference not in self._reported:
                self._reported.add(reference)
                logger.warning("%s The artifact %s will not be used.", error, reference)
            return None

    def manifest(self, reference: str) -> Manifest | None:
        """An artifact's description, without fetching or checking its files."""
        key = f"{ARTIFACTS}/{reference}/{MANIFEST}"
        manifest = self.load(key, Manifest)
        if manifest and manifest.reference != reference:
            raise DamagedError(f"{self.describe(key)} belongs to {manifest.reference}.")
        return manifest

    def manifests(self, stage: str) -> Iterator[Manifest]:
        """Those of the stage's artifacts that can be read."""
        for key in self.keys(f"{ARTIFACTS}/{stage}"):
            reference, _, name = key.removeprefix(f"{ARTIFACTS}/").rpartition("/")
            with suppress(DamagedError, NewerFormatError):
                if name == MANIFEST and (manifest := self.manifest(reference)):
                    yield manifest

    def delta(self, reference: str) -> deltas.Delta | None:
        """How the artifact follows from a later one, if it is kept that way."""
        return self.load(f"{ARTIFACTS}/{reference}/{deltas.INDEX}", deltas.Delta)

    def build(
        self, recipe: Recipe, make: Callable[[Workspace], dict[str, Any]]
    ) -> tuple[Artifact, bool]:
        """The recipe's artifact, and whether it was reused. `make` returns its summary."""
        if found := self.find(recipe):
            return found, True
        key, work = f"{ARTIFACTS}/{recipe.reference}", f"{WORK}/{recipe.reference}"
        with self._lock_of(recipe) as hold:
            if found := self.find(recipe):
                return found, True
            self._make_way(key, "is not whole")
            with _empty_folder(self.backend.folder / work, self.backend.folder) as out:
                summary = make(Workspace(out, Checkpoints(self, work)))
                # Through JSON, so that the first run sees exactly what later runs will.
                manifest = decode(Manifest, encode(Manifest.of(recipe, out, summary)), MANIFEST)
                folder = self.backend.publish(key, out, manifest, hold)
            self._reported.discard(recipe.reference)
            try:
                self.clear(work)
            except StoreError as error:
                logger.warning("The finished stage's checkpoints were not removed. %s", error)
        return Artifact(folder, manifest), False

    def discard(self, recipe: Recipe) -> None:
        """Drop the recipe's artifact and checkpoints, so that the next `build` starts afresh."""
        with self._lock_of(recipe):
            for top in (WORK, ARTIFACTS):
                self._make_way(f"{top}/{recipe.reference}", "is to be made again")

    def remove(self, key: str) -> None:
        """Delete a folder, and first its manifest, so that half of one never looks damaged."""
        self.delete(f"{key}/{MANIFEST}")
        self.clear(key)

    def _fetch(self, manifest: Manifest) -> Path:
        key = f"{ARTIFACTS}/{manifest.reference}"
        try:
            return self.backend.fetch(key, manifest)
        except DamagedError:
            chain, reference = {}, manifest.reference
            while reference not in chain and (delta := self.delta(reference)):
                chain[reference] = delta, self.local(f"{ARTIFACTS}/{reference}/{deltas.FRAMES}")
                reference = delta.base
            if not chain or reference in chain:
                raise
        if (base := self.get(reference)) is None:
            raise DamagedError(f"{self.describe(key)} rests on {reference}, which is not whole.")
        with disk.explained(self.backend.folder):
            deltas.restore(manifest, list(chain.values()), base.path, self.backend.folder / key)
        return self.backend.fetch(key, manifest)

    def _lock_of(self, recipe: Recipe) -> AbstractContextManager[Hold]:
        waiting = f"Waiting for another run, which is working on the same {recipe.stage}."
        return self.lock(recipe.reference, waiting)

    def _make_way(self, key: str, why: str) -> None:
        """Deal with whatever lies at the place of an artifact that cannot be used."""
        if any(map(holds_frames, self.keys(key))):
            logger.warning(
                "%s %s. It holds online frames, which cannot be rebuilt, so it is set "
                "aside in %s. The stage runs again.",
                self.describe(key),
                why,
                self.set_aside(key),
            )
        self.remove(key)


def holds_frames(key: str) -> bool:
    """Whether an object of an artifact or a checkpoint is experience collected online."""
    return "frames" in key.split("/")[:-1]


@contextmanager
def _empty_folder(work: Path, root: Path) -> Iterator[Path]:
    # Named afresh, since a holder that lost its lease may still be writing into an earlier one.
    out = work / f"out-{uuid.uuid4().hex[:8]}"
    with disk.explained(root):
        for earlier in work.glob("out-*"):
            shutil.rmtree(earlier, ignore_errors=True)
        disk.make_folder(work)
        out.mkdir()
    try:
        yield out
    except RlpipeError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and _is_the_disks_fault(error, out):
            raise disk.explain(error, root) from error
        # NumPy and safetensors report a full disk without its error number.
        if shutil.disk_usage(root).free < _NEARLY_FULL_BYTES:
            raise disk.explain(OSError(errno.ENOSPC, str(error)), root) from error
        raise
    finally:
        shutil.rmtree(out, ignore_errors=True)


def _is_the_disks_fault(error: OSError, out: Path) -> bool:
    if error.filename is None:
        return error.errno in disk.NO_ROOM
    return error.errno != errno.ENOENT and Path(str(error.filename)).is_relative_to(out)


def _backend_at(location: str) -> Backend:
    if not is_url(location):
        return LocalBackend(Path(location).absolute())
    scheme, _, rest = location.partition("://")
    if scheme in ("file", "local"):
        return LocalBackend(Path(rest).absolute())
    if scheme in ("s3", "s3a"):
        from rlpipe.store.s3 import S3Backend

        return S3Backend(location)
    raise InputError(
        f"`store` cannot be {redact(location)}: rlpipe needs file locks or conditional writes to "
        "keep one writer, and has them only for a folder or an s3:// URL."
    )


def open_store(location: str) -> Store:
    """Opening writes nothing. A store that is not there yet is made by the first write."""
    return Store(location)
