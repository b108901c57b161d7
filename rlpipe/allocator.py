"""Tuning how memory is freed, which only rlpipe's own processes may do."""

import contextlib
import gc

_is_own_process = False


def claim_process() -> None:
    """Say that this process only runs rlpipe. In a user's, freed memory must go back as usual."""
    global _is_own_process
    _is_own_process = True
    gc.set_threshold(20_000)  # Imports make many lasting objects and little garbage.


def keep_freed_memory() -> None:
    """Stop glibc from unmapping an update's large temporaries, only to map them again."""
    if not _is_own_process:
        return
    import ctypes

    trim_threshold, most_mappings = -1, -4
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(most_mappings, 0)  # a threshold cannot exceed 32 MB, and CQL's buffers do
