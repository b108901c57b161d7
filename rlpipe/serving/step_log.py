"""Writing every step to CSV files, from a thread, so that no disk can delay an action."""

import fcntl
import glob
import gzip
import logging
import math
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from rlpipe.config.base import is_url
from rlpipe.config.control import ControlPipeline
from rlpipe.data.service_log import SUFFIX, Tags, being_written
from rlpipe.errors import InputError
from rlpipe.store import disk
from rlpipe.store.objects import unique_name
from rlpipe.text import Cell, as_csv

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 0.1
MOST_WAITING = 50_000
"""Rows that are kept in memory while the disk takes none. Later ones are counted and lost."""
_MOST_BYTES = 2**26
_BLOCK_ROWS = 256
_LONGEST_TEXT = 200
_PLAIN_FILES = 24
"""A file is compressed once it is so many times `service.new_file_after` old."""
_TIDY_SECONDS = 60
_WARNED_DAYS = 7


def log_folder(settings: ControlPipeline) -> Path | None:
    """None where nothing is logged, or where the pipeline file's URL leaves no local folder."""
    if settings.service.log is None:
        return None
    folder = settings.resolve(settings.service.log.replace("{name}", settings.name))
    return None if is_url(folder) else Path(folder)


class StepLog:
    """Rows are written inside its `with` block."""

    def __init__(self, settings: ControlPipeline) -> None:
        self.folder = log_folder(settings)
        if self.folder is None and settings.service.log is not None:
            raise InputError(
                "The pipeline file is at a URL, so `service.log` must be an absolute path, or null."
            )
        self.written = self.lost = 0
        self.seconds_left = math.inf
        """Until the disk is full, at the rate of this service's log."""
        self._seconds = settings.service.new_file_after
        # A file that `data.path` finds only by its ending would be lost to it under another.
        paths = settings.data.locations if settings.data else []
        self._by_ending = [settings.resolve(path) for path in paths if path.endswith(".csv")]
        self._began, self._bytes = time.monotonic(), 0
        self._waiting: deque[tuple[Tags, float, Sequence[Cell]]] = deque()
        self._file: _File | None = None
        self._failing = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._work, name="step log", daemon=True)
        self._tidier = threading.Thread(target=self._tidy, name="old logs", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._tidier.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()
        self._tidier.join()
        self.lost += len(self._waiting)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, tags: Tags, when: float, cells: Sequence[Cell]) -> None:
        """`cells` are the header's columns after the time."""
        if len(self._waiting) >= MOST_WAITING:
            if not self.lost:
                logger.warning("%d steps wait to be logged, and later ones are lost.", MOST_WAITING)
            self.lost += 1
        elif self.folder:
            self._waiting.append((tags, when, cells))

    def _work(self) -> None:
        while not self._stop.wait(FLUSH_SECONDS):
            self._flush()
        self._flush()
        self._finish_file()

    def _flush(self) -> None:
        if self._file and time.monotonic() - self._file.opened > self._seconds:
            self._finish_file()
        try:
            while self._waiting:
                self._write_block()
                if self._failing:
                    logger.info("Steps are logged again. %d were lost so far.", self.lost)
                    self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning(
                    "Steps cannot be logged in %s (%s). Control goes on.", self.folder, error
                )
            self._failing = True

    def _write_block(self) -> None:
        assert self.folder is not None
        tags, rows = self._waiting[0][0], []
        for place in range(min(len(self._waiting), _BLOCK_ROWS)):
            own, when, cells = self._waiting[place]
            if own != tags:
                break
            stamp = datetime.fromtimestamp(when, UTC).isoformat(timespec="milliseconds")
            rows.append([stamp, *(c[:_LONGEST_TEXT] if isinstance(c, str) else c for c in cells)])
        if self._file and (self._file.tags != tags or not self._file.usable()):
            self._finish_file()
        self._file = self._file or _File(self.folder, tags)
        self._file.append(content := as_csv(rows))
        self._bytes += len(content)
        for _ in rows:
            self._waiting.popleft()
        self.written += len(rows)

    def _finish_file(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()

    def _tidy(self) -> None:
        while self.folder and not self._stop.wait(min(self._seconds, _TIDY_SECONDS)):
            with suppress(OSError):  # `_flush` says what is wrong with the folder.
                self._foresee(shutil.disk_usage(self.folder).free)
                named = {Path(f) for p in self._by_ending for f in glob.iglob(p, recursive=True)}  # noqa: PTH207
                for path in sorted(self.folder.glob(f"*{SUFFIX}")):
                    old = time.time() - path.stat().st_mtime > _PLAIN_FILES * self._seconds
                    if old and not (path in named or being_written(path) or self._stop.is_set()):
                        _compress(path)

    def _foresee(self, free: int) -> None:
        rate, before = self._bytes / (time.monotonic() - self._began), self.seconds_left
        self.seconds_left = free / rate if rate else math.inf
        if self.seconds_left < _WARNED_DAYS * 86400 <= before:
            days = self.seconds_left / 86400
            logger.warning("At this rate the disk of %s is full in %.1f days.", self.folder, days)


def _compress(path: Path) -> None:
    """In place and then renamed, so that a kill never leaves its rows twice."""
    content, status = path.read_bytes(), path.stat()
    with disk.replacing(path) as part:
        part.write_bytes(content if content.startswith(b"\x1f\x8b") else gzip.compress(content, 6))
        os.utime(part, ns=(status.st_atime_ns, status.st_mtime_ns))  # `data.window` goes by it.
    path.rename(f"{path}.gz")


class _File:
    """It is locked while it is open, which tells ingest to leave it for later."""

    def __init__(self, folder: Path, tags: Tags) -> None:
        self.tags, self.opened, self._size = tags, time.monotonic(), 0
        folder.mkdir(parents=True, exist_ok=True)
        name = unique_name()
        self._path = folder / f".{name}.part"
        self._final = folder / f"{name}{tags.suffix}"
        self._file = self._path.open("xb", buffering=0)
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def usable(self) -> bool:
        return self._size < _MOST_BYTES and self._path.exists()

    def append(self, rows: bytes) -> None:
        """All of them or none. The file gets its name with its first rows."""
        content = rows if self._size else as_csv([self.tags.header]) + rows
        try:
            done = 0
            while done < len(content):
                done += os.pwrite(self._file.fileno(), content[done:], self._size + done)
            if not self._size:
                self._path = self._path.rename(self._final)
        except OSError:
            self._file.truncate(self._size)
            raise
        self._size += len(content)

    def close(self) -> None:
        with self._file:
            if not self._size:
                self._path.unlink()
            os.fsync(self._file)
