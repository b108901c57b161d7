"""A store in an S3 bucket: a manifest written last, conditional writes, leases and a cache."""

import logging
import math
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from fsspec.asyn import sync

from rlpipe.errors import InputError, StoreError
from rlpipe.store import disk
from rlpipe.store.artifact import MANIFEST, Manifest, check_file, is_relative_key
from rlpipe.store.backend import Entry, Hold, Stored, lock_key
from rlpipe.store.documents import DamagedError, Document, checksum, decode, digest_of, encode
from rlpipe.store.remote import again_if_cut, file_system, reaching

# 409 is S3's answer to the loser of two simultaneous conditional writes.
_LOST_THE_RACE = ("PreconditionFailed", "412", "ConditionalRequestConflict", "409", "NoSuchKey")
logger = logging.getLogger(__name__)

_DEFAULT_SECONDS = 60.0
_CLOCK_TICK = 1  # the server gives its times in whole seconds


def _code(error: BaseException) -> str:
    """S3's own name for a failure, which s3fs has turned into an OSError."""
    return str(getattr(error.__cause__, "response", {}).get("Error", {}).get("Code"))


class S3Backend:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._fs, path = file_system(self._url)
        self._bucket, _, prefix = path.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self.folder = disk.cache_folder() / "stores" / digest_of([endpoint, path])[:16]

    def describe(self, key: str) -> str:
        return f"{self._url}/{key}"

    def prepare(self) -> None:
        # Some servers accept the conditions and ignore them, so only trying shows.
        key = f"_locks/probe-{uuid.uuid4().hex}"
        try:
            first = self.put_if(key, b"1", None)
            honoured = (
                first is not None
                and self.put_if(key, b"2", None) is None
                and self.put_if(key, b"3", first) is not None
                and self.put_if(key, b"4", first) is None
            )
        except NotImplementedError:
            honoured = False
        self.delete(key)
        if not honoured:
            raise InputError(
                f"The server of {self._url} does not honour conditional writes (If-None-Match and "
                "If-Match), so two runs could overwrite each other. Set `store` to a folder, or "
                "to a bucket on a server that does."
            )

    def read(self, key: str) -> Stored | None:
        # One request, so that the content, the tag and the time belong together.
        def get() -> tuple[Any, bytes]:
            answer = self._call("get_object", key)
            return answer, sync(self._fs.loop, _read_body, answer["Body"])

        with self._reaching():
            try:
                answer, content = again_if_cut(get)
            except FileNotFoundError as error:
                if _code(error) == "NoSuchBucket":
                    raise
                return None
        now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        return Stored(content, answer["ETag"], (now - answer["LastModified"]).total_seconds())

    def write(self, key: str, content: bytes) -> None:
        with self._reaching():
            self._fs.pipe_file(self._path(key), content)

    def swap(self, key: str, content: bytes, tag: str | None) -> bool:
        return self.put_if(key, content, tag) is not None

    def put_if(self, key: str, content: bytes, tag: str | None) -> str | None:
        """`swap`, which returns the new tag."""
        condition = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}
        with self._reaching():
            try:
                return str(self._call("put_object", key, Body=content, **condition)["ETag"])
            except OSError as error:
                if _code(error) == "NotImplemented":
                    raise NotImplementedError from None
                if _code(error) not in _LOST_THE_RACE:
                    raise
        # If an answer was lost, the client's retry has just lost the race to its own first try.
        stored = self.read(key)
        return stored.tag if stored and stored.content == content else None

    def delete(self, key: str) -> None:
        with self._reaching():
            self._call("delete_object", key)

    def clear(self, prefix: str) -> None:
        for entry in self.entries(prefix):
            self.delete(entry.key)
        shutil.rmtree(self.folder / prefix, ignore_errors=True)

    def move(self, key: str, target: str) -> None:
        keys = [entry.key for entry in self.entries(key)] or [key]
        for source in keys:
            with self._reaching(), suppress(FileNotFoundError):
                self._fs.cp_file(self._path(source), self._path(target + source.removeprefix(key)))
        for source in keys:
            self.delete(source)

    def entries(self, prefix: str) -> list[Entry]:
        entries = [
            Entry(item["Key"].removeprefix(self._prefix), item["Size"], item["LastModified"])
            for item in self._list("Contents", Prefix=f"{self._prefix}{prefix}/")
        ]
        return sorted((e for e in entries if is_relative_key(e.key)), key=lambda e: e.key)

    def folders(self) -> list[str]:
        found = self._list("CommonPrefixes", Prefix=self._prefix, Delimiter="/")
        names = (item["Prefix"].removeprefix(self._prefix).rstrip("/") for item in found)
        return sorted(filter(None, names))

    def local(self, key: str, sha256: str | None) -> Path:
        return self._download(key, self.folder / key, sha256)

    def publish(self, key: str, source: Path, manifest: Manifest, hold: Hold) -> Path:
        files = _files_key(key, manifest)
        for name in manifest.files:
            with self._reaching():
                self._fs.put_file(str(source / name), self._path(f"{files}/{name}"))
        hold.confirm()
        if not self.swap(f"{key}/{MANIFEST}", encode(manifest), None):
            raise StoreError(
                f"Another run stored {self.describe(key)} first. Run again to use its result."
            )
        with disk.explained(self.folder):
            for name in manifest.files:
                disk.move(source / name, self.folder / key / name)
        return self.fetch(key, manifest)

    def fetch(self, key: str, manifest: Manifest) -> Path:
        files = _files_key(key, manifest)
        folder = self.folder / key
        for name, sha256 in manifest.files.items():
            try:
                self._download(f"{files}/{name}", folder / name, sha256)
            except DamagedError as error:
                # A folder store that was copied into the bucket has its files beside the manifest.
                try:
                    self._download(f"{key}/{name}", folder / name, sha256)
                except DamagedError:
                    raise error from None
        copy, content = folder / MANIFEST, encode(manifest)
        with disk.explained(self.folder):
            if not copy.is_file() or copy.read_bytes() != content:
                disk.write_whole(copy, content)
        return folder

    def try_lock(self, name: str) -> Hold | None:
        found = self.read(key := lock_key(name))
        if self._in_force(key, found):
            return None
        terms = _Terms(holder=uuid.uuid4().hex, seconds=lease_seconds())
        tag = self.put_if(key, encode(terms), found.tag if found else None)
        return None if tag is None else Lease(self, key, terms, tag)

    def is_locked(self, name: str) -> bool:
        return self._in_force(key := lock_key(name), self.read(key))

    def _in_force(self, key: str, lease: Stored | None) -> bool:
        return bool(lease and lease.age < _terms(lease, self.describe(key)).seconds + _CLOCK_TICK)

    def _download(self, key: str, path: Path, sha256: str | None) -> Path:
        with disk.explained(self.folder):
            if sha256 is None or not path.is_file() or checksum(path) != sha256:
                with disk.replacing(path) as part:
                    with self._reaching(), suppress(FileNotFoundError):
                        again_if_cut(lambda: self._fs.get_file(self._path(key), str(part)))
                    check_file(part, sha256, self.describe(key))
        return path

    def _path(self, key: str) -> str:
        return f"{self._bucket}/{self._prefix}{key}"

    def _call(self, method: str, key: str, **arguments: Any) -> Any:
        return self._fs.call_s3(method, Bucket=self._bucket, Key=self._prefix + key, **arguments)

    def _list(self, field: str, **arguments: str) -> list[dict[str, Any]]:
        items = []
        with self._reaching():
            while True:
                page = self._fs.call_s3("list_objects_v2", Bucket=self._bucket, **arguments)
                items += page.get(field, [])
                if not page.get("IsTruncated"):
                    return items
                arguments["ContinuationToken"] = page["NextContinuationToken"]

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        with reaching(self._url):
            try:
                yield
            except FileNotFoundError as error:
                if _code(error) != "NoSuchBucket":
                    raise
                raise InputError(
                    f"The bucket of {self._url} does not exist. Create it, or correct `store`."
                ) from None


def _files_key(key: str, manifest: Manifest) -> str:
    # Named by content, so that a holder that lost its lease cannot overwrite its successor's files.
    return f"{key}/{manifest.content[:16]}"


async def _read_body(body: Any) -> bytes:
    try:
        return bytes(await body.read())
    finally:
        body.close()


class _Terms(Document):
    holder: str
    seconds: float
    renewals: int = 0
    """Makes each version's content, and so its tag, differ."""


def lease_seconds() -> float:
    text = os.environ.get("RLPIPE_LEASE_SECONDS") or _DEFAULT_SECONDS
    with suppress(ValueError):
        if 1 <= float(text) < math.inf:
            return float(text)
    raise InputError(f"RLPIPE_LEASE_SECONDS should be a number of at least 1, not {text!r}.")


def _terms(stored: Stored, where: str) -> _Terms:
    try:
        return decode(_Terms, stored.content, where)
    except DamagedError:
        return _Terms(holder="", seconds=lease_seconds())


class Lease:
    """A lock, as an object that its holder keeps rewriting.

    The server's clock alone says when one has expired, so the machines' clocks need not agree.
    """

    def __init__(self, bucket: S3Backend, key: str, terms: _Terms, tag: str) -> None:
        self._bucket, self._key, self._terms, self._tag = bucket, key, terms, tag
        self._lost = False
        self._turn = threading.Lock()
        self._released = threading.Event()
        threading.Thread(target=self._keep_renewing, name="rlpipe-lease", daemon=True).start()

    def confirm(self) -> None:
        with self._turn:
            if not self._released.is_set() and not self._renew():
                raise StoreError(
                    f"This run was out of touch with the store for over {self._terms.seconds:g} "
                    "seconds and another took over its work, so it stores nothing more. "
                    "Run it again."
                )

    def release(self) -> None:
        # If the store cannot be reached, the lease runs out by itself.
        with self._turn, suppress(StoreError):
            self._released.set()
            if self._renew():
                self._bucket.delete(self._key)

    def _renew(self) -> bool:
        while not self._lost:
            self._terms.renewals += 1
            if tag := self._bucket.put_if(self._key, encode(self._terms), self._tag):
                self._tag = tag
                return True
            # An earlier renewal may have gone through although its answer never came.
            found, where = self._bucket.read(self._key), self._bucket.describe(self._key)
            if found and _terms(found, where).holder == self._terms.holder:
                self._tag = found.tag
            else:
                self._lost = True
        return False

    def _keep_renewing(self) -> None:
        while not self._lost and not self._released.wait(self._terms.seconds / 4):
            with self._turn:
                try:
                    if not self._released.is_set():
                        self._renew()
                except StoreError as error:
                    logger.debug("A lease was not renewed: %s", error)
