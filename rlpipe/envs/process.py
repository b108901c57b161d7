"""One instance of an environment, in a process of its own that cannot outlive this one."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

from rlpipe.config.env import EnvSettings
from rlpipe.envs.worker import LocalWorker, Step
from rlpipe.errors import EnvError, RlpipeError
from rlpipe.spaces.specs import ObservationSpec

_START_SECONDS = 600
_CLOSE_SECONDS = 5
# Not multiprocessing's spawn, which would run the user's main script again.
_CHILD = "import sys; sys.path = sys.argv[2:]; from rlpipe.envs.process import serve; serve()"


class ProcessWorker:
    def __init__(
        self, settings: EnvSettings, observation: ObservationSpec, info_keys: Sequence[str]
    ) -> None:
        self._settings = settings
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which saves first
            )
        self._connection.send((settings, observation, info_keys))
        self._started = False
        self._waiting_for = ""

    def ask(self, method: str, argument: Any) -> None:
        self._waiting_for = method
        with contextlib.suppress(OSError):  # a dead child is reported by `answer`
            self._connection.send((method, argument))

    def answer(self) -> Step:
        if not self._started:
            self._receive(_START_SECONDS)
            self._started = True
        step: Step = self._receive(self._settings.step_timeout)
        return step

    def _receive(self, seconds: float | None) -> Any:
        label, method = self._settings.label, self._waiting_for
        try:
            if not self._connection.poll(seconds):
                self._kill()
                raise EnvError(f"{label} hung: its {method} took more than {seconds:g} s")
            reply = self._connection.recv()
        except (EOFError, OSError):
            self._kill()
            status = self._process.returncode
            raise EnvError(f"The process of {label} died in {method} (status {status})") from None
        if isinstance(reply, RlpipeError):
            raise reply
        return reply

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        self._kill()

    def _kill(self) -> None:
        if self._process.stdin and not self._process.stdin.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever it started
            self._process.stdin.close()
        self._process.wait()


def serve() -> None:
    """The child's side."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(int(sys.orig_argv[3]))
    with contextlib.suppress(EOFError, OSError):
        try:
            worker = LocalWorker(*connection.recv())
        except RlpipeError as error:
            connection.send(error)
            return
        connection.send(None)
        with contextlib.closing(worker):
            while True:
                worker.ask(*connection.recv())
                try:
                    connection.send(worker.answer())
                except RlpipeError as error:
                    connection.send(error)


def _die_with_parent() -> None:
    os.read(0, 1)  # returns once the parent's end is closed, however it ended
    os.killpg(0, signal.SIGKILL)
