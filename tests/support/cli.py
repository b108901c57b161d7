"""Running the command line, in this process or in a new one."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass

from rlpipe.cli.app import execute


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 3), self.err
        return json.loads(self.out)


def rlpipe(*arguments):
    """In this process, which spares each call the import of torch."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stderr(err):
        status = execute([str(argument) for argument in arguments], out)
    return Outcome(status, out.getvalue(), err.getvalue())


def rlpipe_process(*arguments, python_options=(), **options):
    command = [sys.executable, *python_options, "-m", "rlpipe", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)
