"""Writing to this machine's disk so that a kill or a power cut leaves the old or the new."""

import errno
import fcntl
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlpipe.errors import StoreError

PART = re.compile(r"\.[0-9a-f]{32}\.part")
"""The name of a file that is still being written."""
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


def cache_folder() -> Path:
    """Where copies of remote things lie. All of it can be fetched again."""
    if chosen := os.environ.get("RLPIPE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlpipe"


def explain(error: OSError, folder: Path) -> StoreError:
    cause = error.strerror or str(error)
    if error.errno in NO_ROOM:
        return StoreError(
            f"There is no room to write in {folder} ({cause}). What was stored is unharmed. "
            "Free some space, for example with `rlpipe gc`, and run again."
        )
    if error.filename:
        cause += f": {error.filename}"
    if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        return StoreError(
            f"{folder} is read-only or not yours ({cause}). What was stored is unharmed. "
            "Change its permissions, or choose a folder that you can write to."
        )
    return StoreError(f"Cannot use {folder} ({cause}).")


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain(error, folder) from error


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        _flush_the_drive(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno != errno.EINVAL or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def _flush_the_drive(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's own cache."""
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, command)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as on some network file systems
                raise


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def move(source: Path, target: Path) -> None:
    make_folder(target.parent)
    source.replace(target)
    sync(target.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if the block ends well."""
    make_folder(path.parent)
    part = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield part
        sync(part)
        move(part, path)
    finally:
        with suppress(OSError):
            part.unlink()


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as part:
        part.write_bytes(content)


def is_locked(path: Path) -> bool:
    """Not through filelock, which must open the file for writing."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, BlockingIOError) as error:
        return isinstance(error, BlockingIOError)
    return False


def files_below(folder: Path) -> list[Path]:
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
