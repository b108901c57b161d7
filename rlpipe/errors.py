"""The failures that rlpipe can explain. Any other exception is a bug and keeps its traceback."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class RlpipeError(Exception):
    """A failure whose message names the cause and the way out."""


class InputError(RlpipeError):
    """The pipeline file, a log or an argument is wrong, so trying again cannot help."""


class StoreError(RlpipeError):
    """The store cannot be read or written, or something in it is damaged."""


class EnvError(RlpipeError):
    """The environment raised, hung or died."""


class DivergenceError(RlpipeError):
    """Training met a value that is not finite. The same run would meet it again."""


class StoppedError(RlpipeError):
    """A signal stopped a stage after its checkpoint. Running again resumes it."""


class NoLogsError(InputError):
    """Nothing to read is there, or not yet."""


class NoRewardError(InputError):
    """A log has none. It can still give a model, but no policy."""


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


def describe(error: BaseException) -> str:
    """Our own messages are whole in themselves. Any other needs its kind."""
    return str(error) if isinstance(error, RlpipeError) else f"{type(error).__name__}: {error}"


def install_hint(extra: str) -> str:
    """A sentence that names the extra's own libraries, since rlpipe is in no package index."""
    from importlib.metadata import requires

    marker = f'; extra == "{extra}"'
    listed = [line for line in requires("rlpipe") or () if line.endswith(marker)]
    libraries = [line.removesuffix(marker) for line in listed] or [f".[{extra}]"]
    return f"Install the `{extra}` extra with: pip install {shlex.join(libraries)}"
