"""What this machine remembers of logs, so that old files are neither hashed nor decoded again.

All of it can be made again, so a cache that cannot be written is simply done without.
"""

import json
import os
import shutil
import time
import uuid
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFile, FileInfo
from rlpipe.ingest.errors import LogChangedError
from rlpipe.ingest.sources import Source, Stamp, stamp_of
from rlpipe.store.artifact import checksum
from rlpipe.store.disk import cache_folder
from rlpipe.store.documents import digest_of

FORMAT = 2
KEPT_DAYS = 30
DECODING = {"columns", "reward", "terminal", "hold", "decimal", "time_format", "bad_rows"}
DECODING |= {"encoding"}
"""The settings that a reader may use."""


def _folder(name: str) -> Path:
    return cache_folder() / f"{name}-{FORMAT}"


def content_of(source: Source) -> str:
    """A digest of the source's bytes, whatever it is called."""
    return digest_of([_checksum(source, file, stamp) for file, stamp in source.stamps.items()])


def _checksum(source: Source, file: Path, stamp: Stamp | None) -> str:
    entry = _folder("checksums") / digest_of(str(file))[:32]
    with suppress(OSError, ValueError, TypeError):
        remembered, digest = json.loads(entry.read_bytes())
        if tuple(remembered) == stamp:
            os.utime(entry)
            return str(digest)
    started = time.time_ns()
    try:
        digest = checksum(file)
    except FileNotFoundError:
        raise LogChangedError.of(source.label) from None
    except OSError as error:
        raise InputError(f"{source.label}: cannot be read: {error.strerror}.") from None
    if stamp is None or stamp_of(file) != stamp:
        raise LogChangedError.of(source.label)
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick = 2_000_000_000 if stamp[2] % 1_000_000_000 == 0 else 20_000_000
    if started - stamp[2] > tick:
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(json.dumps([stamp, digest]))
    return digest


class DecodedFiles:
    def __init__(self, data: DataSettings) -> None:
        used = {name: value for name, value in data.for_identity().items() if name in DECODING}
        self._settings = [version("rlpipe"), used]

    def _entry(self, content: str) -> Path:
        return _folder("decoded") / digest_of([content, self._settings])[:32]

    def find(self, content: str, label: str) -> DecodedFile | None:
        entry = self._entry(content)
        with suppress(OSError, ValueError, TypeError):
            digest, header = json.loads((entry / "header.json").read_bytes())
            if checksum(entry / "records") == digest:
                os.utime(entry)
                return DecodedFile(label, FileInfo.model_validate(header), entry / "records")
        return None

    def keep(self, content: str, decoded: DecodedFile) -> None:
        entry = self._entry(content)
        aside = entry.with_name(uuid.uuid4().hex)
        with suppress(OSError):
            aside.mkdir(parents=True)
            try:
                os.link(decoded.path, aside / "records")
            except OSError:
                shutil.copyfile(decoded.path, aside / "records")
            document = [checksum(decoded.path), decoded.header.model_dump()]
            (aside / "header.json").write_text(json.dumps(document))
            if not self.find(content, decoded.label):
                shutil.rmtree(entry, ignore_errors=True)
                aside.rename(entry)
        shutil.rmtree(aside, ignore_errors=True)


def forget_unused() -> None:
    oldest = time.time() - KEPT_DAYS * 86400
    for entry in (*cache_folder().glob("checksums-*/*"), *cache_folder().glob("decoded-*/*")):
        with suppress(OSError):
            if entry.stat().st_mtime < oldest:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
