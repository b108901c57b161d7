"""Telling which files are still being written."""

import time
from contextlib import suppress
from pathlib import Path

from rlpipe.ingest.sources import Source


def still_being_written(sources: list[Source], seconds: float) -> list[Source]:
    """Those that change before they are `seconds` old, or that a process here is writing to."""
    newest = max(source.modified for source in sources)
    time.sleep(min(seconds, max(0.0, newest + seconds - time.time())))
    written = _open_for_writing({file.resolve() for each in sources for file in each.stamps})
    return [
        source
        for source in sources
        if source.changed() or any(file.resolve() in written for file in source.stamps)
    ]


def _open_for_writing(files: set[Path]) -> set[Path]:
    """It finds a writer that has paused, on Linux and among the processes that we may see."""
    found = set()
    for descriptors in Path("/proc").glob("[0-9]*/fd"):
        with suppress(OSError):
            for descriptor in descriptors.iterdir():
                with suppress(OSError):
                    target = descriptor.readlink()
                    if target in files and descriptor.lstat().st_mode & 0o200:
                        found.add(target)
    return found
