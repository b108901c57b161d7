"""A Prefect server and workers as child processes, on loopback and with telemetry off."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from types import FrameType
from typing import IO

from rlpipe.errors import InputError, RlpipeError

LOOPBACK = "127.0.0.1"
_START_SECONDS = 600
_STOP_SECONDS = 40  # Prefect gives a flow 30 s to end.
_PR_SET_PDEATHSIG = 1
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}

Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Server:
    address: str
    home: Path
    process: Process

    @property
    def api(self) -> str:
        return f"{self.address}/api"

    @property
    def environment(self) -> dict[str, str]:
        """What a client or a worker needs."""
        return {**_NO_TELEMETRY, "PREFECT_API_URL": self.api, "PREFECT_HOME": str(self.home)}


def prefect_command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "prefect", *arguments]


@contextmanager
def server(home: Path, port: int = 0) -> Iterator[Server]:
    """A server whose database and log lie in `home`. Port 0 takes a free one."""
    port = _claim(port)
    address = f"http://{LOOPBACK}:{port}"
    home.mkdir(parents=True, exist_ok=True)
    environment = {
        **_NO_TELEMETRY,
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": f"{address}/api",
        # The default is `*`, which lets any page in the user's browser start flow runs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{address},http://localhost:{port}",
        # Else a run that dies together with the server holds its concurrency slot for ever.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
            "prefect.server.concurrency.lease_storage.filesystem"
        ),
        # Else Prefect copies its UI into its own package, which may be read-only.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
    }
    command = prefect_command("server", "start", "--host", LOOPBACK, "--port", str(port))
    log = home / "server.log"
    with log.open("wb") as output, _child(command, environment, output) as process:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RlpipeError(f"The Prefect server did not start. Its log is {log}.")
            time.sleep(0.2)
        yield Server(address, home, process)


@contextmanager
def worker(
    pool: str,
    environment: Mapping[str, str],
    options: Sequence[str] = (),
    output: IO[bytes] | None = None,
) -> Iterator[Process]:
    """A process worker, which makes its pool if there is none."""
    command = prefect_command("worker", "start", "--pool", pool, "--type", "process", *options)
    # A run that is fetched early holds its deployment's only slot while it waits.
    pace = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "0"}
    unset = {name: value for name, value in pace.items() if name not in os.environ}
    with _child(command, {**unset, **environment}, output) as process:
        yield process


@contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C, SIGTERM or a closed terminal ends the block quietly, with its clean-up whole."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)

    def stop(number: int, frame: FrameType | None) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def watch(processes: Mapping[str, Process]) -> None:
    """Block for as long as all of them run."""
    while True:
        for name, process in processes.items():
            if (status := process.poll()) is not None:
                raise RlpipeError(f"The Prefect {name} ended by itself, with status {status}.")
        time.sleep(0.5)


@contextmanager
def _child(
    command: list[str], environment: Mapping[str, str], output: IO[bytes] | None
) -> Iterator[Process]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    process = subprocess.Popen(
        command,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        # Ctrl-C must not reach it: the worker has to end before the server that it reports to.
        start_new_session=True,
        # If this process is killed outright, the kernel stops the child.
        preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)) if prctl else None,
    )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _claim(port: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except (OSError, OverflowError) as error:
            raise InputError(f"Port {port} cannot be used ({error}). Choose another.") from None
        return int(probe.getsockname()[1])


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection(LOOPBACK, port, timeout=10)
    try:
        connection.request("GET", "/api/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
