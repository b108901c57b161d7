"""What the store needs from the place where it keeps things."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Protocol

from rlpipe.store.artifact import Manifest
from rlpipe.store.documents import digest_of


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    modified: datetime


@dataclass(frozen=True)
class Stored:
    content: bytes
    tag: str
    """Changes whenever the content does."""
    age: float = 0
    """The seconds since it was written, where a server's clock tells."""


class Hold(Protocol):
    """A lock that was taken."""

    def confirm(self) -> None:
        """Raise `StoreError` if it has since gone to somebody else."""

    def release(self) -> None: ...


class Backend(Protocol):
    """Keys are relative POSIX paths. Every failure is a `StoreError`."""

    folder: Path
    """Where its files appear on this machine: the store itself, or a cache of it."""

    def describe(self, key: str) -> str:
        """The key as a path or URL, for messages."""

    def prepare(self) -> None:
        """Before the first write: refuse a place that cannot keep the store's promises."""

    def read(self, key: str) -> Stored | None: ...

    def write(self, key: str, content: bytes) -> None:
        """Durably, and so that a reader sees the old content or the new."""

    def swap(self, key: str, content: bytes, tag: str | None) -> bool:
        """Write only if the object still has this tag or, for None, is still absent."""

    def delete(self, key: str) -> None:
        """Remove one object, if it is there."""

    def clear(self, prefix: str) -> None:
        """Remove a folder of objects, with this machine's copy of it."""

    def move(self, key: str, target: str) -> None:
        """Rename an object or a folder of objects."""

    def entries(self, prefix: str) -> list[Entry]:
        """Every object below a folder, sorted."""

    def folders(self) -> list[str]:
        """The names of the folders at the top."""

    def local(self, key: str, sha256: str | None) -> Path:
        """The object as a file on this machine, or `DamagedError`."""

    def publish(self, key: str, source: Path, manifest: Manifest, hold: Hold) -> Path:
        """Turn the folder `source` into the artifact at `key`, which appears at one stroke."""

    def fetch(self, key: str, manifest: Manifest) -> Path:
        """The artifact as a folder on this machine with every file checked, or `DamagedError`."""

    def try_lock(self, name: str) -> Hold | None: ...

    def is_locked(self, name: str) -> bool: ...


def lock_key(name: str) -> str:
    # A digest, because names may be long or differ only in case.
    return f"_locks/{digest_of(name)[:32]}"
