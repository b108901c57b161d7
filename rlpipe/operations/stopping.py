"""Ending on SIGTERM as on Ctrl-C: with the clean-up done and the run's record written."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Terminated(KeyboardInterrupt):
    """SIGTERM came. No `except Exception` in a library or a simulator can swallow it."""


@contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """Training sets a handler of its own inside this one, to save a checkpoint first."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _interrupt(number: int, frame: FrameType | None) -> None:
    # Supervisors may signal both a process and its group, and a repeat must not cut the clean-up.
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise Terminated
