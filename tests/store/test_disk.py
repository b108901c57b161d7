"""A folder store when the disk fills up, refuses writes, or loses power."""

import errno
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.stores import build, settings_named

from rlpipe.errors import StoreError
from rlpipe.store.artifact import Recipe
from rlpipe.store.checkpoints import Checkpoints
from rlpipe.store.disk import files_below
from rlpipe.store.runs import list_runs, record_run
from rlpipe.store.store import open_store

NOBODY = 65534


def everything(folder):
    return {path: path.read_bytes() for path in files_below(folder)}


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def read_only(folder):
    modes = {path: path.stat().st_mode for path in [folder, *folder.rglob("*")]}
    for path in modes:
        path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # permissions do not bind root
    try:
        yield
    finally:
        os.seteuid(user)
        for path, mode in modes.items():
            path.chmod(mode)


def test_running_out_of_room_is_explained_and_harms_nothing(tmp_path):
    store, too_much = open_store(str(tmp_path)), bytes(2**24 + 1)
    build(store, "earlier")
    store.write("p/object", b"old")
    Checkpoints(store, "work").save(1, b"state", b"frames")
    before = everything(tmp_path)
    for write in (
        lambda: build(store, "later", files={"weights": too_much}),
        lambda: store.write("p/object", too_much),
        lambda: Checkpoints(store, "work").save(2, b"state", too_much),
    ):
        with files_limited_to(2**24), pytest.raises(StoreError, match="no room to write in"):
            write()
        assert everything(tmp_path) == before


def test_a_read_only_store_is_read_and_refuses_writes_clearly():
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        folder = Path(name)
        with record_run(open_store(name), settings_named("p")):
            built = build(open_store(name), "earlier")
            with read_only(folder):
                assert [run.state for run in list_runs(open_store(name))] == ["running"]
        before = everything(folder)
        with read_only(folder):
            assert build(open_store(name), "earlier") == built
            with pytest.raises(StoreError, match="read-only or not yours"):
                build(open_store(name), "later")
        assert everything(folder) == before


def test_nothing_gets_its_name_before_it_is_on_the_disk(tmp_path, monkeypatch):
    synced, unsynced_folders, renames = set(), set(), []
    fsync, replace = os.fsync, os.replace

    def noting_fsync(descriptor):
        fsync(descriptor)
        synced.add(os.fstat(descriptor).st_ino)
        unsynced_folders.discard(os.fstat(descriptor).st_ino)

    def noting_replace(source, target):
        assert {path.stat().st_ino for path in [source, *source.rglob("*")]} <= synced
        assert not unsynced_folders
        replace(source, target)
        synced.clear()
        unsynced_folders.add(target.parent.stat().st_ino)
        renames.append(target.relative_to(tmp_path).parts[0])

    def make(workspace):
        workspace.checkpoints.save(1, b"state", b"frames")
        (workspace.out / "inner").mkdir()
        (workspace.out / "inner" / "weights").write_bytes(b"weights")
        return {}

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "replace", noting_replace)
    open_store(str(tmp_path)).build(Recipe("finetune", {}), make)
    assert renames == ["_store.json", "_work", "_work", "_artifacts"]
    assert not unsynced_folders


HOLDER = """
import os, sys
from rlpipe.store.store import open_store
with open_store(sys.argv[1]).lock("work"):
    if os.fork():
        print("held", flush=True)
    sys.stdin.read()
"""


def test_a_killed_holder_frees_its_lock_even_if_its_child_lives_on(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    store = open_store(str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert store.backend.is_locked("work")
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        with store.lock("work"):
            assert store.backend.is_locked("work")


@pytest.mark.parametrize("code", [None, errno.ENOTSUP, errno.EIO])
def test_the_drives_cache_is_flushed_where_that_takes_a_call_of_its_own(
    tmp_path, monkeypatch, code
):
    store, flushed = open_store(str(tmp_path)), []

    def as_on_macos(descriptor, command):
        flushed.append((os.fstat(descriptor).st_ino, command))
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", as_on_macos)
    if code == errno.EIO:
        with pytest.raises(StoreError, match="Input/output error"):
            store.write("thing", b"content")
    else:
        store.write("thing", b"content")
        assert flushed[-2:] == [(path.stat().st_ino, 51) for path in (tmp_path / "thing", tmp_path)]
