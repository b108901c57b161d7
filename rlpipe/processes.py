"""Child processes that cannot outlive the one that started them.

Not multiprocessing's: `spawn` runs the user's main script again, and `fork` is unsafe after torch.
"""

import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

_BOOT = "import sys; sys.path = sys.argv[3:]; from rlpipe.processes import _main; _main()"
MODULE = f"{__name__}:_as_main"
"""The target that does what `python -m` does with the child's arguments."""


class Child(subprocess.Popen[bytes]):
    """Calls `target`, a `module:function`, with the other end of `connection` and `arguments`.

    The arguments travel on the connection, so other users cannot read them as they can a command.
    The child has `grace` seconds to end by itself, once it is closed or its parent is gone.
    """

    def __init__(
        self,
        target: str,
        *arguments: Any,
        grace: float = 0,
        environment: Mapping[str, str] = {},
        output: IO[bytes] | int = 2,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._grace = grace
        self.connection, theirs = Pipe()
        with theirs:
            super().__init__(
                [sys.executable, "-c", _BOOT, target, str(theirs.fileno()), *sys.path],
                env={**os.environ, **environment},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno(), *descriptors],
                start_new_session=True,  # Ctrl-C is for the parent, which saves first.
            )
        self.send((grace, arguments))

    def send(self, message: Any) -> None:
        with suppress(OSError):  # Whoever waits for the answer reports a dead child.
            self.connection.send(message)

    def close(self, at_once: bool = False) -> None:
        """End it, with whatever it started."""
        assert self.stdin is not None
        if self.stdin.closed:
            return
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.wait(0 if at_once else self._grace)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.stdin.close()
        self.wait()

    def __exit__(self, *error: object) -> None:
        self.terminate()
        self.close()


def run_module(*command: str, environment: Mapping[str, str] = {}) -> str | None:
    """Run `python -m` to its end. What it printed if it failed, and otherwise None."""
    with tempfile.TemporaryFile() as output:
        with Child(MODULE, *command, environment=environment, output=output) as child:
            status = child.wait(600)
        output.seek(0)
        return output.read().decode(errors="replace") if status else None


def _main() -> None:
    target, connection = sys.argv[1], Connection(int(sys.argv[2]))
    # A shell's `&` has it ignored, and a Prefect worker stops by sending it to itself.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.set_inheritable(connection.fileno(), False)
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    grace, arguments = connection.recv()
    threading.Thread(target=_follow_parent, args=(lifeline, grace), daemon=True).start()
    pkgutil.resolve_name(target)(connection, *arguments)


def _follow_parent(lifeline: int, grace: float) -> None:
    os.read(lifeline, 1)  # returns once the parent's end is closed, however it ended
    if grace and callable(signal.getsignal(signal.SIGTERM)):  # It has something to save.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace)
    os.killpg(0, signal.SIGKILL)


def _as_main(connection: Connection, module: str, *arguments: str) -> None:
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
