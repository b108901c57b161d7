"""Ending on SIGTERM as on Ctrl-C: with the clean-up done and the run's record written."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any


class Terminated(KeyboardInterrupt):
    """SIGTERM came. No `except Exception` in a library or a simulator can swallow it."""


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as restoring:
        for number in numbers if is_main else ():
            restoring.callback(signal.signal, number, signal.signal(number, handler))
        yield


def interrupted_by_sigterm() -> AbstractContextManager[None]:
    """Training sets a handler of its own inside this one, to save a checkpoint first."""
    return _handling([signal.SIGTERM], _interrupt)


@contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C, SIGTERM or a closed terminal ends the block quietly, with its clean-up whole."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)

    def stop(number: int, frame: FrameType | None) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    with _handling(numbers, stop), suppress(KeyboardInterrupt):
        yield


def _interrupt(number: int, frame: FrameType | None) -> None:
    # Supervisors may signal both a process and its group, and a repeat must not cut the clean-up.
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise Terminated
