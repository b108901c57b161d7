"""Breaking a run at each of its writes, and saying what it has to recover to."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from rlpipe.store.disk import files_below
from rlpipe.store.registry import Registry
from rlpipe.store.store import open_store

_CHANGES = {"os.rename": "rename", "os.remove": "remove", "os.mkdir": "mkdir", "os.rmdir": "rmdir"}
_listeners = []


def artifacts(store_folder):
    """Every artifact's checked files."""
    store = open_store(str(store_folder))
    references = {"/".join(key.split("/")[1:3]) for key in store.keys("_artifacts")}
    return {reference: store.get(reference).manifest.files for reference in references}


def outcome(store_folder, name="toy"):
    """The artifacts, and the registry without its times."""
    store = open_store(str(store_folder))
    registry = Registry(store, name)
    timeless = {"__all__": {"at"}}
    return {
        "artifacts": artifacts(store_folder),
        "registry": registry.read().model_dump(exclude={"versions": timeless, "history": timeless}),
        "champion": registry.champion().policy.read_bytes(),
        "pointer": store.read(f"{name}/champion.json"),
    }


def _audit(event, arguments):
    if not _listeners:
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _listeners[-1]("write", arguments[0])
    elif event in _CHANGES:
        path, folder = arguments[0], arguments[2 if event == "os.rename" else -1]
        _listeners[-1](_CHANGES[event], path if folder == -1 else f"{_path_of(folder)}/{path}")


def _path_of(descriptor):
    return Path(f"/proc/self/fd/{descriptor}").readlink()


sys.addaudithook(_audit)


@contextmanager
def before_each_change(folder, listener):
    """Call `listener(kind, path)` before each write, sync, rename and removal below `folder`.

    It hears what any Python code does, and not only the store. What it raises, the change raises.
    """
    fsync, busy = os.fsync, []

    def notice(kind, path):
        if (
            not busy
            and not isinstance(path, int)
            and Path(os.fsdecode(path)).is_relative_to(folder)
        ):
            busy.append(True)
            try:
                listener(kind, Path(path))
            finally:
                busy.clear()

    def noticed_fsync(descriptor):
        notice("sync", _path_of(descriptor))
        fsync(descriptor)

    _listeners.append(notice)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", noticed_fsync)
            yield
    finally:
        _listeners.pop()


class PowerCuts:
    """A listener that copies the store as a power cut at that moment could have left it."""

    def __init__(self, store_folder, into, random):
        self.moments = 0
        self.wrecks = {}
        """Each different wreck's folder, and the change that it came before."""
        self._store, self._into, self._random = store_folder, into, random
        self._synced, self._last = set(), None

    def __call__(self, kind, path):
        self.moments += 1
        files = {file: _version(file) for file in files_below(self._store)}
        state = {(file, version, version in self._synced) for file, version in files.items()}
        if state != self._last:
            self._last = state
            wreck = self._into / str(len(self.wrecks))
            self.wrecks[wreck] = f"{kind} {path}"
            shutil.copytree(self._store, wreck)
            for file, version in files.items():
                if version not in self._synced:
                    kept = self._random.randrange(file.stat().st_size or 1)
                    os.truncate(wreck / file.relative_to(self._store), kept)
        if kind == "sync":
            self._synced.add(_version(path))


def _version(path):
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
