"""The command line: arguments in, text out."""

import os
import sys


def main() -> int:
    """The `rlpipe` program."""
    # Whatever a library, a simulator or a child process prints goes to standard error, until the
    # process ends. Only the command's reply reaches the real standard output.
    out = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    from rlpipe.cli.app import execute

    try:
        with out:
            return execute(sys.argv[1:], out)
    except BrokenPipeError:  # As under `| head`.
        return 1
