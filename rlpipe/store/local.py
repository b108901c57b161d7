"""A store in a folder: renames make things appear, and the system's file locks keep one writer."""

import errno
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from rlpipe.errors import InputError
from rlpipe.store import disk
from rlpipe.store.artifact import MANIFEST, Manifest, check_file
from rlpipe.store.backend import Entry, Hold, Stored, lock_key
from rlpipe.store.documents import encode


class FileHold:
    """The system drops the lock when the process ends, however it ends, and not before."""

    def __init__(self, path: Path, wait: bool) -> None:
        self._path = path
        # The soft fallback is a marker file, which a killed run would leave behind.
        self._lock = FileLock(path, thread_local=False, fallback_to_soft=False)
        try:
            self._lock.acquire(blocking=wait, poll_interval=0.01)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise InputError(
                f"The file system of {path.parent} has no file locks, so two runs could write "
                "at once. Choose a folder on another file system."
            ) from None

    def confirm(self) -> None:
        pass

    def release(self) -> None:
        # Safe while it is held: filelock tries again if the file that it won has lost its name.
        with suppress(OSError):
            self._path.unlink()
        self._lock.release()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    hold = FileHold(path, wait=True)
    try:
        yield
    finally:
        hold.release()


class LocalBackend:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"`store` should be a folder, but {folder} is a file.")
        self.folder = folder

    def describe(self, key: str) -> str:
        return str(self.folder / key)

    def prepare(self) -> None:
        with disk.explained(self.folder):
            disk.make_folder(self.folder / "_locks")

    def read(self, key: str) -> Stored | None:
        with disk.explained(self.folder), suppress(FileNotFoundError, NotADirectoryError):
            content = (self.folder / key).read_bytes()
            return Stored(content, hashlib.sha256(content).hexdigest())
        return None

    def write(self, key: str, content: bytes) -> None:
        with disk.explained(self.folder):
            disk.write_whole(self.folder / key, content)

    def swap(self, key: str, content: bytes, tag: str | None) -> bool:
        with disk.explained(self.folder), locked(self.folder / lock_key(f"swap {key}")):
            stored = self.read(key)
            if unchanged := (stored.tag if stored else None) == tag:
                self.write(key, content)
            return unchanged

    def delete(self, key: str) -> None:
        with disk.explained(self.folder):
            (self.folder / key).unlink(missing_ok=True)

    def clear(self, prefix: str) -> None:
        with disk.explained(self.folder), suppress(FileNotFoundError):
            shutil.rmtree(self.folder / prefix)

    def move(self, key: str, target: str) -> None:
        with disk.explained(self.folder), suppress(FileNotFoundError):
            disk.move(self.folder / key, self.folder / target)

    def entries(self, prefix: str) -> list[Entry]:
        entries = []
        for path in disk.files_below(self.folder / prefix):
            with disk.explained(self.folder), suppress(FileNotFoundError):
                status = path.stat()
                key = path.relative_to(self.folder).as_posix()
                modified = datetime.fromtimestamp(status.st_mtime, UTC)
                entries.append(Entry(key, status.st_size, modified))
        return sorted(entries, key=lambda entry: entry.key)

    def folders(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("*") if path.is_dir())

    def local(self, key: str, sha256: str | None) -> Path:
        with disk.explained(self.folder):
            check_file(self.folder / key, sha256, self.describe(key))
        return self.folder / key

    def publish(self, key: str, source: Path, manifest: Manifest, hold: Hold) -> Path:
        with disk.explained(self.folder):
            (source / MANIFEST).write_bytes(encode(manifest))
            for path in [*source.rglob("*"), source]:
                disk.sync(path)
            disk.move(source, self.folder / key)
        return self.folder / key

    def fetch(self, key: str, manifest: Manifest) -> Path:
        for name, sha256 in manifest.files.items():
            self.local(f"{key}/{name}", sha256)
        return self.folder / key

    def try_lock(self, name: str) -> Hold | None:
        with disk.explained(self.folder), suppress(Timeout):
            return FileHold(self.folder / lock_key(name), wait=False)
        return None

    def is_locked(self, name: str) -> bool:
        with disk.explained(self.folder):
            return disk.is_locked(self.folder / lock_key(name))
