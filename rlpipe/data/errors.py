"""Failures to read logs that a caller may want to tell apart."""

from rlpipe.errors import InputError, RlpipeError


class NoLogsError(InputError):
    """Nothing to read is there, or not yet."""


class NotALogError(InputError):
    """A file is something else. Among a folder's files it is passed over, with a finding."""


class IncompleteLogError(InputError):
    """A file is cut short or damaged, perhaps because it is still being written."""


class LogChangedError(RlpipeError):
    """A file changed while it was being read. Trying again may help."""
