"""A dataset holds all the logs so far, so one for each night would grow with their square.

Earlier datasets are therefore kept as their difference from a later one.
"""

from collections.abc import Collection
from contextlib import suppress

from rlpipe.store import deltas, disk
from rlpipe.store.artifact import MANIFEST, Artifact
from rlpipe.store.documents import DamagedError, NewerFormatError
from rlpipe.store.store import ARTIFACTS, Store

_SMALLEST_BYTES = 2**16
_MOST_AT_ONCE = 8
_ALWAYS_KEPT = (MANIFEST, deltas.INDEX, deltas.FRAMES)


def shrink_superseded(store: Store, newest: Artifact, in_use: Collection[str]) -> None:
    """Shrink the datasets that had the same settings as `newest`, except the one before it."""
    earlier = []
    for key, entries in store.grouped(f"{ARTIFACTS}/{newest.manifest.stage}", 3).items():
        reference = key.removeprefix(f"{ARTIFACTS}/")
        files = [entry for entry in entries if entry.key.split("/")[3] not in _ALWAYS_KEPT]
        if not files and reference not in in_use:
            _drop_local_copy(store, reference)
        elif sum(file.size for file in files) >= _SMALLEST_BYTES and reference != newest.reference:
            with suppress(DamagedError, NewerFormatError):
                manifest = store.manifest(reference)
                if manifest and manifest.settings == newest.manifest.settings:
                    earlier.append((manifest, files))
    earlier.sort(key=lambda each: each[0].created, reverse=True)
    idle = [each for each in earlier[1:] if each[0].reference not in in_use]
    for manifest, files in idle[:_MOST_AT_ONCE]:
        key = f"{ARTIFACTS}/{manifest.reference}"
        with suppress(DamagedError), disk.explained(store.backend.folder):
            old = Artifact(store.backend.fetch(key, manifest), manifest)
            if made := deltas.difference(old, newest):
                store.write(f"{key}/{deltas.FRAMES}", made[1])
                store.save(f"{key}/{deltas.INDEX}", made[0])
                for file in files:
                    store.delete(file.key)
                _drop_local_copy(store, manifest.reference)


def _drop_local_copy(store: Store, reference: str) -> None:
    """What the cache of a remote store still has of a shrunk artifact."""
    with disk.explained(store.backend.folder):
        for path in disk.files_below(store.backend.folder / ARTIFACTS / reference):
            if path.name not in _ALWAYS_KEPT:
                path.unlink(missing_ok=True)
