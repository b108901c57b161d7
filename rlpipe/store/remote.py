"""Reading files that fsspec URLs name."""

import glob
import json
import os
import posixpath
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from rlpipe.config.base import is_url
from rlpipe.errors import InputError, RlpipeError, StoreError, install_hint
from rlpipe.store import disk
from rlpipe.store.artifact import is_relative_key
from rlpipe.store.documents import DamagedError, Document, decode, digest_of, encode
from rlpipe.store.local import locked
from rlpipe.store.secrets import redact

_S3 = ("s3://", "s3a://")
_WEB = ("http://", "https://")
_TIMES = ("LastModified", "mtime", "last_modified", "updated", "created")
_VERSIONS = ("ETag", "etag", "generation", *_TIMES)
# s3fs moves ten parts of a file at once, and a lease must be renewed beside them.
_CONNECTIONS = 32
_PAUSES = (0.1, 0.3, 1.0)

Read = TypeVar("Read")


class _Copies(Document):
    versions: dict[str, str]
    """By path: what the server and this disk said of each file when it was copied."""


def file_system(url: str) -> tuple[Any, str]:
    """fsspec's file system for the URL, and the path in it. It remembers no listing."""
    import fsspec

    if url.startswith(_S3) and ("@" in url.split("/")[2] or ":" in url.split("/")[2]):
        raise InputError(
            f"{redact(url)} should have only a bucket's name after s3://. Give credentials in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and a server in AWS_ENDPOINT_URL."
        )
    # fsspec shares instances with equal arguments, and an instance keeps its first credentials.
    aws = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    try:
        if url.startswith(_S3):
            return _s3(os.getpid(), digest_of(aws)), url.partition("://")[2]
        fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        remedy = install_hint("s3") if url.startswith(_S3) else redact(str(error))
        raise InputError(f"{redact(url)} needs a package that is missing. {remedy}") from None
    except ValueError as error:
        raise InputError(redact(f"{url} is not a URL that fsspec knows: {error}")) from None
    return fs, path


@cache
def _s3(process: int, account: str) -> Any:
    from s3fs import S3FileSystem

    options = {"max_pool_connections": _CONNECTIONS}
    return S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=options)


def again_if_cut(read: Callable[[], Read]) -> Read:
    """s3fs repeats a failed request, but not always an answer that breaks off midway."""
    from aiohttp import ClientPayloadError
    from botocore.exceptions import IncompleteReadError, ReadTimeoutError, ResponseStreamingError

    for pause in _PAUSES:
        with suppress(
            ClientPayloadError, IncompleteReadError, ReadTimeoutError, ResponseStreamingError
        ):
            return read()
        time.sleep(pause)
    return read()


@contextmanager
def reaching(url: str) -> Iterator[None]:
    """Explain a remote failure. The cause is dropped, since it may quote credentials."""
    try:
        yield
    except (RlpipeError, NotImplementedError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in disk.NO_ROOM:
            raise disk.explain(error, disk.cache_folder()) from None
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            problem = f"Access to {url} was refused ({error}). Check the credentials and rights."
        else:
            problem = f"Cannot reach {url} ({error or type(error).__name__})."
        raise StoreError(redact(problem)) from None


def mirror(url: str) -> str:
    """Copy a remote file, folder or glob into the cache, and return its path or glob there.

    Only files that changed are fetched, and each gets its original's time of modification.
    A path on this machine stays as it is.
    """
    if not is_url(url):
        return url
    fs, path = file_system(url)
    pattern = _place(url, path)
    home = disk.cache_folder() / "logs" / digest_of(url)[:16]
    index, tree = home / "copies.json", home / "files"
    with disk.explained(disk.cache_folder()), locked(home / "lock"):
        with reaching(url):
            originals = _matching(fs, url, path)
        copies = _Copies(versions={})
        with suppress(FileNotFoundError, DamagedError):
            copies = decode(_Copies, index.read_bytes(), str(index))
        wanted = {_place(url, name): (name, info) for name, info in originals.items()}
        for copy in disk.files_below(tree):
            if copy.relative_to(tree).as_posix() not in wanted:
                copy.unlink()
        try:
            for place, (name, info) in wanted.items():
                version = _version(info, tree / place)
                if version is None or copies.versions.get(place) != version:
                    _copy(fs, url, name, info, tree / place)
                    copies.versions[place] = _version(info, tree / place) or ""
        finally:
            disk.write_whole(index, encode(copies))
    if not originals:
        raise InputError(f"There is no file at {redact(url)}")
    return f"{glob.escape(str(tree))}/{pattern}" if glob.has_magic(pattern) else str(tree / pattern)


def _place(url: str, path: str) -> str:
    """Where a remote path lies in its mirror."""
    if url.startswith(_WEB):
        path = posixpath.basename(unquote(urlsplit(path).path)) or "log"
    if not is_relative_key(place := path.strip("/")):
        raise InputError(f"{redact(url)} has a path that no file can have: {redact(path)}")
    return place


def _matching(fs: Any, url: str, path: str) -> dict[str, dict[str, Any]]:
    try:
        is_glob = glob.has_magic(path) and not url.startswith(_WEB)
        matches = fs.glob(path, detail=True) if is_glob else {path: fs.info(path)}
    except FileNotFoundError:
        return {}
    files: dict[str, dict[str, Any]] = {}
    for name, info in matches.items():
        files |= fs.find(name, detail=True) if info["type"] == "directory" else {name: info}
    # Consoles make an empty object whose name ends in a slash to stand for a folder.
    return {name: info for name, info in files.items() if not name.endswith("/")}


def _version(info: dict[str, Any], copy: Path) -> str | None:
    marks = [str(info[name]) for name in _VERSIONS if info.get(name)]
    if not marks or not copy.is_file():
        return None
    return json.dumps([*marks, info.get("size"), copy.stat().st_size, copy.stat().st_ctime_ns])


def _copy(fs: Any, url: str, name: str, info: dict[str, Any], copy: Path) -> None:
    with disk.replacing(copy) as part:
        with reaching(url):
            fetch = partial(fs.get_file, name, str(part))
            again_if_cut(fetch) if url.startswith(_S3) else fetch()
            # A large object comes in several requests, which could straddle two versions.
            if str(fs.info(name).get("ETag")).strip('"') != str(info.get("ETag")).strip('"'):
                raise StoreError(f"{redact(name)} changed while it was being fetched. Run again.")
        modified = next((info[key] for key in _TIMES if info.get(key)), None)
        if isinstance(modified, datetime):
            modified = modified.timestamp()
        if isinstance(modified, int | float):
            os.utime(part, (modified, modified))
