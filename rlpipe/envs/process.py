"""One instance of an environment, in a process of its own."""

from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from rlpipe.config.env import EnvSettings
from rlpipe.envs.worker import LocalWorker, Step
from rlpipe.errors import EnvError, RlpipeError
from rlpipe.processes import Child
from rlpipe.spaces.specs import ObservationSpec

_START_SECONDS = 600
_CLOSE_SECONDS = 5


class ProcessWorker:
    def __init__(
        self, settings: EnvSettings, observation: ObservationSpec, info_keys: Sequence[str] | None
    ) -> None:
        self._settings = settings
        arguments = settings, observation, info_keys
        self._process = Child(f"{__name__}:_serve", *arguments, grace=_CLOSE_SECONDS)
        self._started = False
        self._waiting_for = ""

    def ask(self, method: str, argument: Any) -> None:
        self._waiting_for = method
        self._process.send((method, argument))

    def answer(self) -> Step:
        if not self._started:
            self._receive(_START_SECONDS)
            self._started = True
        step: Step = self._receive(self._settings.step_timeout)
        return step

    def _receive(self, seconds: float | None) -> Any:
        label, method, child = self._settings.label, self._waiting_for, self._process
        try:
            if not child.connection.poll(seconds):
                child.close(at_once=True)
                raise EnvError(f"{label} hung: its {method} took more than {seconds:g} s")
            reply = child.connection.recv()
        except (EOFError, OSError):
            child.close()
            status = child.returncode
            raise EnvError(f"The process of {label} died in {method} (status {status})") from None
        if isinstance(reply, RlpipeError):
            raise reply
        return reply

    def close(self) -> None:
        self._process.close()


def _serve(connection: Connection, *arguments: Any) -> None:
    with suppress(EOFError, OSError):
        try:
            worker = LocalWorker(*arguments)
        except RlpipeError as error:
            connection.send(error)
            return
        connection.send(None)
        with closing(worker):
            while True:
                worker.ask(*connection.recv())
                try:
                    connection.send(worker.answer())
                except RlpipeError as error:
                    connection.send(error)
