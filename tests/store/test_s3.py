"""What only a bucket has: leases, a cache, credentials, and logs that are mirrored."""

import glob
import http.server
import itertools
import math
import os
import re
import shutil
import socket
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from aiobotocore.client import AioBaseClient
from support.proxy import Cut, proxy
from support.s3 import KEY, READER_KEY, SECRET
from support.stores import build, settings_named, writing

from rlpipe.errors import InputError, StoreError
from rlpipe.store.artifact import Recipe
from rlpipe.store.documents import Document
from rlpipe.store.remote import mirror
from rlpipe.store.runs import record_run
from rlpipe.store.s3 import Lease, S3Backend
from rlpipe.store.store import open_store

RECIPE = Recipe("finetune", {})


@contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_lease_that_is_renewed_outlasts_its_term(bucket, monkeypatch):
    monkeypatch.setenv("RLPIPE_LEASE_SECONDS", "4")
    store = open_store(bucket)
    with store.lock("work"):
        time.sleep(6)
        assert store.backend.try_lock("work") is None


@pytest.mark.parametrize("then", ["publishes", "checkpoints"])
def test_a_holder_that_lost_its_lease_stores_nothing(bucket, monkeypatch, tmp_path, then):
    monkeypatch.setenv("RLPIPE_LEASE_SECONDS", "1")
    monkeypatch.setattr(Lease, "_keep_renewing", lambda self: None)  # as if suspended
    stale = open_store(bucket)
    monkeypatch.setenv("RLPIPE_CACHE", str(tmp_path / "second"))
    successor, seen = open_store(bucket), []

    def take_over(workspace):
        seen.append(workspace.checkpoints.latest().state)
        return writing({"weights": b"successor"})(workspace)

    def stall(workspace):
        workspace.checkpoints.save(1, b"before the stall")
        other = threading.Thread(target=successor.build, args=(RECIPE, take_over))
        other.start()
        other.join()
        if then == "checkpoints":
            workspace.checkpoints.save(2, b"too late")
        return writing({"weights": b"stale"})(workspace)

    with pytest.raises(StoreError, match="another took over"):
        stale.build(RECIPE, stall)
    monkeypatch.setenv("RLPIPE_CACHE", str(tmp_path / "third"))
    assert (open_store(bucket).find(RECIPE).path / "weights").read_bytes() == b"successor"
    assert (seen, stale.keys("_work")) == ([b"before the stall"], [])


def test_a_write_whose_answer_was_lost_counts_once(bucket, monkeypatch):
    class Count(Document):
        value: int

    store = open_store(bucket)
    store.save("count", Count(value=0))
    call = store.backend._call

    def retried(method, key, **arguments):
        if method == "put_object":
            call(method, key, **arguments)
        return call(method, key, **arguments)

    monkeypatch.setattr(store.backend, "_call", retried)
    with store.lock("work"):
        store.update("count", Count, lambda old: Count(value=old.value + 1))
    assert store.load("count", Count).value == 1


def test_a_machine_cut_off_at_any_write_is_followed_by_another(bucket, monkeypatch, tmp_path):
    def make(workspace):
        saved = workspace.checkpoints.latest()
        frames = saved.frames if saved else []
        for step in range(len(frames), 2):
            frames.append(b"%d" % step)
            workspace.checkpoints.save(step, b"state", frames[-1])
        return writing({"frames/table": b"".join(frames), "weights": b"weights"})(workspace)

    def machine(name, number):
        monkeypatch.setenv("RLPIPE_CACHE", str(tmp_path / f"{name}-{number}"))
        return open_store(f"{bucket}/{number}")

    call, writes_left = AioBaseClient._make_api_call, math.inf

    async def until_cut_off(client, operation, given):
        nonlocal writes_left
        writes_left -= operation in ("PutObject", "DeleteObject") and "probe" not in given["Key"]
        if writes_left < 0:
            raise OSError("the network is down")
        return await call(client, operation, given)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", until_cut_off)
    monkeypatch.setattr(
        S3Backend, "_in_force", lambda *lease: False
    )  # spares the wait for its expiry
    for number in itertools.count():
        first, writes_left = machine("first", number), number
        with suppress(StoreError):
            first.build(RECIPE, make)
        was_cut_off, writes_left = writes_left < 0, math.inf
        machine("second", number).build(RECIPE, make)
        assert (machine("third", number).find(RECIPE).path / "frames/table").read_bytes() == b"01"
        if not was_cut_off:
            break
    assert number > 15


def test_a_server_that_does_not_answer_is_explained(bucket, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        with pytest.raises(StoreError, match=f"Cannot reach {bucket}"):
            open_store(bucket)


def test_a_damaged_cache_is_fetched_again(bucket):
    store = open_store(bucket)
    built = build(store, "content")
    (built.path / "weights").write_bytes(b"rotten!")
    assert (store.get(built.reference).path / "weights").read_bytes() == b"content"


def test_a_folder_store_can_be_copied_into_a_bucket(bucket, s3_server, tmp_path):
    built = build(open_store(str(tmp_path / "runs")), "content")
    s3_server.files().put(f"{tmp_path}/runs/", bucket, recursive=True)
    assert (open_store(bucket).get(built.reference).path / "weights").read_bytes() == b"content"


@pytest.mark.parametrize("ignored", ["If-Match", "If-None-Match"])
def test_a_server_that_ignores_a_condition_is_refused(bucket, monkeypatch, ignored):
    store = open_store(bucket)
    call = store.backend._call

    def without_it(method, key, **arguments):
        arguments.pop(ignored.replace("-", ""), None)
        return call(method, key, **arguments)

    monkeypatch.setattr(store.backend, "_call", without_it)
    with pytest.raises(InputError, match="does not honour conditional writes"):
        build(store, "content")
    assert store.keys("_artifacts") == store.keys("_locks") == []


def test_a_read_only_bucket_is_read_and_refuses_writes_clearly(bucket, monkeypatch):
    built = build(open_store(bucket), "content")
    shutil.rmtree(os.environ["RLPIPE_CACHE"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER_KEY)
    store = open_store(bucket)
    assert build(store, "content").content == built.content
    with pytest.raises(StoreError, match=f"Access to {bucket} was refused"):
        build(store, "more")


def test_mistakes_are_explained_without_credentials(bucket, monkeypatch):
    with pytest.raises(InputError, match="bucket of s3://absent/runs does not exist"):
        open_store("s3://absent/runs")
    with pytest.raises(InputError, match="AWS_ACCESS_KEY_ID") as in_url:
        open_store("s3://me:pass/word@tests/runs")
    assert "word" not in str(in_url.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-wrong-secret")
    with pytest.raises(StoreError, match="Check the credentials") as refused:
        open_store(bucket)
    assert KEY not in str(refused.value)
    assert refused.value.__cause__ is None


def test_no_credential_is_stored(bucket, s3_server):
    store = open_store(bucket)
    env = {"id": "Plant-v0", "kwargs": {"password": "sesame", "url": "opc://me:sesame@plant/1"}}

    def run():
        with record_run(store, settings_named("p", env=env)):
            store.build(Recipe("finetune", {"env": env}), writing({}))
            raise ValueError(f"{KEY} and {SECRET}")

    with pytest.raises(ValueError, match=KEY):
        run()
    stored = b"".join(s3_server.files().cat(bucket, recursive=True, on_error="omit").values())
    assert stored.count(b"opc://***@plant/1") == 2
    assert not any(secret.encode() in stored for secret in (KEY, SECRET, "sesame"))


def test_a_mirror_follows_the_bucket_and_fetches_only_what_changed(bucket, s3_server):
    files = s3_server.files()
    files.pipe({f"{bucket}/logs/{name}": b"old" for name in ("a.csv", "b.csv", "c.csv", "d.txt")})

    def mirrored():
        paths = map(Path, glob.glob(mirror(f"{bucket}/logs/*.csv")))  # noqa: PTH207
        return {path.name: (path.read_bytes(), path.stat().st_ino) for path in paths}

    first = mirrored()
    assert sorted(first) == ["a.csv", "b.csv", "c.csv"]
    files.pipe({f"{bucket}/logs/b.csv": b"new"})
    files.rm_file(f"{bucket}/logs/c.csv")
    second = mirrored()
    assert second == {"a.csv": first["a.csv"], "b.csv": (b"new", second["b.csv"][1])}
    folder = Path(mirror(f"{bucket}/logs/"))
    assert sorted(path.name for path in folder.iterdir()) == ["a.csv", "b.csv", "d.txt"]
    single = Path(mirror(f"{bucket}/logs/d.txt"))
    assert single.stat().st_mtime == files.modified(f"{bucket}/logs/d.txt").timestamp()
    assert single.read_bytes() == b"old"


def test_a_url_that_names_nothing_is_wrong_input(bucket):
    with pytest.raises(InputError, match=f"no file at {bucket}/absent"):
        mirror(f"{bucket}/absent")
    with pytest.raises(InputError, match="not a URL that fsspec knows"):
        mirror("s4://tests/absent")


def test_a_signed_web_address_is_one_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RLPIPE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "log.csv").write_bytes(b"a,b\n")
    monkeypatch.chdir(tmp_path)
    with serving(http.server.SimpleHTTPRequestHandler) as address:
        copy = Path(mirror(f"{address}/log.csv?signature=sesame"))
    assert (copy.name, copy.read_bytes()) == ("log.csv", b"a,b\n")
    assert "sesame" not in str(copy)


def test_a_lease_is_renewed_while_an_upload_is_slow(bucket, s3_server, monkeypatch):
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda *_, **__: 5 * 2**20)
    parts, renewed = [], threading.Event()

    def hold_the_parts(chunk):
        if b"partNumber=" in chunk[:500]:
            parts.append("held")
            parts.append("let go" if renewed.wait(12) else "no renewal came")
        elif len(parts) >= 10 and re.match(rb"PUT \S*/_locks/", chunk):
            renewed.set()

    with proxy(s3_server.endpoint, hold_the_parts) as slow:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", slow)
        monkeypatch.setenv("RLPIPE_LEASE_SECONDS", "4")
        build(open_store(bucket), "large", files={"weights": bytes(50 * 2**20)})
    assert parts == ["held"] * 10 + ["let go"] * 10


@pytest.mark.parametrize("way", ["object", "file", "file in parts", "log in parts"])
def test_an_answer_that_breaks_off_is_read_again(bucket, s3_server, monkeypatch, way):
    content, answering, cuts = b"payload " * 50_000, set(), []
    open_store(bucket).write("thing", content)

    def cut_once(chunk):
        if chunk.startswith(b"HTTP/1.1 206" if "parts" in way else b"HTTP/1.1 200"):
            answering.add(threading.current_thread())
        if threading.current_thread() in answering and b"payload" in chunk and not cuts:
            cuts.append("cut")
            raise Cut(chunk[:-10])

    with proxy(s3_server.endpoint, on_answer=cut_once) as flaky:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", flaky)
        store = open_store(bucket)
        if "parts" in way:
            store.backend._fs.default_block_size = 300_000
        if way == "object":
            assert store.read("thing") == content
        else:
            copy = Path(mirror(f"{bucket}/thing")) if "log" in way else store.local("thing")
            assert copy.read_bytes() == content
    assert cuts == ["cut"]
