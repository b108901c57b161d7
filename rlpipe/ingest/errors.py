"""Failures to read logs that a caller may want to tell apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlpipe.errors import InputError, RlpipeError


class NoLogsError(InputError):
    """Nothing to read is there, or not yet."""


class NotALogError(InputError):
    """A file is something else. Among a folder's files it is passed over, with a finding."""


class IncompleteLogError(InputError):
    """A file is cut short or damaged, perhaps because it is still being written."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class LogChangedError(RlpipeError):
    """A file changed while it was being read. Trying again may help."""

    @classmethod
    def of(cls, label: str) -> "LogChangedError":
        return cls(f"{label} changed while it was being read. Run again once it is complete.")


@contextmanager
def as_damage(*errors: type[Exception], what: str = "the file") -> Iterator[None]:
    """A library's failure to read a file. The operating system's own errors pass."""
    try:
        yield
    except errors as error:
        if getattr(error, "errno", None) and not isinstance(error, BlockingIOError):
            raise
        raise IncompleteLogError(f"{what} is cut short or damaged ({error}).") from None
