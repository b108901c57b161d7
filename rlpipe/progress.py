"""How long work reports its advance, and where the `rlpipe` logger's messages go."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

_SECONDS_BETWEEN_LINES = 15


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, note: str = "") -> None: ...


def silent(task: str, done: int, total: int, note: str = "") -> None:
    """Report to nobody."""


@contextmanager
def routed_to(handler: logging.Handler) -> Iterator[None]:
    """Send rlpipe's messages to this handler alone."""
    logger = logging.getLogger("rlpipe")
    before = logger.level, logger.propagate, logger.handlers
    logger.setLevel(logging.INFO)
    logger.propagate, logger.handlers = False, [handler]
    try:
        yield
    finally:
        level, logger.propagate, logger.handlers = before
        logger.setLevel(level)


class ProgressLines:
    """For a log: a line when a task starts, when it ends, and at intervals between."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._written: dict[str, tuple[float, int]] = {}
        self._notes: dict[str, str] = {}

    def __call__(self, task: str, done: int, total: int, note: str = "") -> None:
        note = self._notes[task] = note or self._notes.get(task, "")
        now = time.monotonic()
        if task in self._written:
            then, before = self._written[task]
            if done == before or (done < total and now - then < _SECONDS_BETWEEN_LINES):
                return
        self._written[task] = (now, done)
        self.show(task, done, total, note)

    def show(self, task: str, done: int, total: int, note: str) -> None:
        self._write(f"{task}: {done:,} of {total:,}" + (f", {note}" if note else ""))
