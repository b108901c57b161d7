"""Messages and progress, on standard error."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich import progress as bars
from rich.console import Console

from rlpipe.progress import ProgressLines, routed_to

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a log or a file must not steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def console_on(file: TextIO, piped_width: int = 200) -> Console:
    width = None if file.isatty() else piped_width
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width)


_console = Console(stderr=True, markup=False, emoji=False, highlight=False)


def say(message: str, style: str | None = None) -> None:
    _console.print(printable(message), style=style, soft_wrap=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", style="yellow")
        else:
            say(record.getMessage())


class _Bars:
    """A bar for each task on a terminal, and a line now and then anywhere else."""

    def __init__(self) -> None:
        self._lines = ProgressLines(say)
        self._tasks: dict[str, bars.TaskID] = {}
        self.display = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[note]}", markup=False),
            console=_console,
            refresh_per_second=4,
        )

    def __call__(self, task: str, done: int, total: int, note: str = "") -> None:
        if not sys.stderr.isatty():
            self._lines(task, done, total, note)
            return
        if task not in self._tasks:
            self.display.start()
            self._tasks[task] = self.display.add_task(printable(task), completed=done, note="")
        self.display.update(self._tasks[task], completed=done, total=total)
        if note:
            self.display.update(self._tasks[task], note=printable(note))


progress = _Bars()


@contextmanager
def reporting() -> Iterator[None]:
    """Show rlpipe's messages and progress while a command runs."""
    global progress
    progress = _Bars()
    try:
        with routed_to(_Messages()):
            yield
    finally:
        progress.display.live.stop()
