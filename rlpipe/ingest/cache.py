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
from rlpipe.errors import InputError, LogChangedError
from rlpipe.ingest.decoded import DecodedFile, FileInfo
from rlpipe.ingest.sources import Source, Stamp, stamp_of
from rlpipe.store.disk import cache_folder
from rlpipe.store.documents import checksum, digest_of

FORMAT = 4
KEPT_DAYS = 30
DECODING = {"columns", "reward", "terminal", "keep", "missing_values", "hold", "bad_rows"}
DECODING |= {"decimal", "time_format", "encoding", "sheet"}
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
    def __init__(self, data: DataSettings, scratch: Path) -> None:
        used = {name: value for name, value in data.for_identity().items() if name in DECODING}
        self._settings = [version("rlpipe"), used]
        self._folder, self._scratch = _folder("decoded"), scratch

    def _entry(self, content: str) -> Path:
        return self._folder / digest_of([content, self._settings])[:32]

    def _origin(self, source: Source) -> str:
        return digest_of([str(source.path), self._settings])

    def find(self, content: str, source: Source) -> DecodedFile | None:
        entry = self._entry(content)
        with suppress(OSError, ValueError, TypeError):
            digest, header = json.loads((entry / "header.json").read_bytes())
            records = entry / "records"
            with suppress(OSError):  # Another run may find it superseded, and remove it.
                os.link(records, own := self._scratch / f"{uuid.uuid4().hex}.records")
                records = own
            if checksum(records) == digest:
                with suppress(OSError):
                    (entry / "origin").write_text(self._origin(source))
                    os.utime(entry)
                return DecodedFile(source.label, FileInfo.model_validate(header), records)
        return None

    def keep(self, content: str, source: Source, decoded: DecodedFile) -> None:
        entry = self._entry(content)
        aside = entry.with_name(uuid.uuid4().hex)
        try:
            aside.mkdir(parents=True)
            try:
                os.link(decoded.path, aside / "records")
            except OSError:
                shutil.copyfile(decoded.path, aside / "records")
            document = [checksum(decoded.path), decoded.header.model_dump()]
            (aside / "header.json").write_text(json.dumps(document))
            (aside / "origin").write_text(self._origin(source))
            if entry.exists() and not self.find(content, source):
                shutil.rmtree(entry, ignore_errors=True)
            aside.rename(entry)
        except OSError:
            shutil.rmtree(aside, ignore_errors=True)


def forget_unused(dry_run: bool = False) -> int:
    """Remove old entries, and the copies of a file's earlier contents. It returns their bytes."""
    oldest = time.time() - KEPT_DAYS * 86400
    entries = []
    for entry in (*cache_folder().glob("checksums-*/*"), *cache_folder().glob("decoded-*/*")):
        with suppress(OSError):
            entries.append((entry.stat().st_mtime_ns, entry))
    origins, freed = set(), 0
    for used, entry in sorted(entries, reverse=True):
        origin = str(entry)
        with suppress(OSError):
            origin = (entry / "origin").read_text(errors="replace")
        outdated = not entry.parent.name.endswith(f"-{FORMAT}")
        if used / 1e9 < oldest or origin in origins or outdated:
            with suppress(OSError):
                files = list(entry.iterdir()) if entry.is_dir() else [entry]
                freed += sum(file.stat().st_size for file in files)
                if not dry_run:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        origins.add(origin)
    return freed
