"""The command line: arguments in, text out."""

import gc
import os
import sys

from rlpipe.allocator import claim_process


def main() -> int:
    """The `rlpipe` program."""
    # Whatever a library, a simulator or a child process prints goes to standard error, until the
    # process ends. Only the command's reply reaches the real standard output.
    out = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    claim_process()
    from rlpipe.cli.app import execute

    try:
        with out:
            status = execute(sys.argv[1:], out)
    except BrokenPipeError:  # As under `| head`.
        return 1
    if status == 2:
        gc.freeze()  # The collection at exit would be a tenth of a refusal's time.
    return status
