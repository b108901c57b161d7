"""A Prefect server and a worker as child processes, for their owner alone and with no telemetry."""

import errno
import logging
import os
import secrets
import shlex
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import uvicorn
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)
from prefect.workers.process import ProcessWorker

from rlpipe.errors import InputError, RlpipeError
from rlpipe.operations.stopping import until_stopped
from rlpipe.processes import MODULE, Child
from rlpipe.store.documents import digest_of

from .deploy import Schedule, connected, deploy_retraining
from .parameters import data_folder

logger = logging.getLogger(__name__)

_STOP_SECONDS = 40  # Prefect gives a flow 30 s to end.


@dataclass(frozen=True)
class Server:
    address: str
    process: Child
    environment: Mapping[str, str] = field(repr=False)
    """What a client or a worker needs, with the password."""
    password_file: Path

    @property
    def directions(self) -> str:
        return (
            f"Its UI is at {self.address}, and asks for the password in {self.password_file}. "
            "For clients:\n"
            f"  export PREFECT_API_URL={self.address}/api\n"
            f'  export PREFECT_API_AUTH_STRING="$(cat {shlex.quote(str(self.password_file))})"'
        )


@contextmanager
def server(home: Path, port: int) -> Iterator[Server]:
    """A server whose database and log lie in `home`, and this process as its client."""
    logger.info("Starting a Prefect server, with its database in %s.", home)
    try:  # Bound here and held to the end, so that nobody else can be sent the password.
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {port} cannot be used ({error}). Choose another.") from None
    port = listener.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    password = _kept_password(home / "password")
    client: dict[Any, str] = {PREFECT_API_URL: f"{address}/api", PREFECT_API_AUTH_STRING: password}
    shared = {setting.name: value for setting, value in client.items()}
    shared["PREFECT_HOME"] = str(home)
    own = shared | {
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # The default is `*`, which lets any page in the user's browser start flow runs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{address},http://localhost:{port}",
        # Else a run that dies together with the server holds its concurrency slot for ever.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
            "prefect.server.concurrency.lease_storage.filesystem"
        ),
        # Else Prefect copies its UI into its own package, which may be read-only.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
    }
    log, descriptor = home / "server.log", listener.fileno()
    with (
        listener,
        log.open("wb") as output,
        Child(
            f"{__name__}:_serve_api",
            descriptor,
            grace=_STOP_SECONDS,
            environment=own,
            output=output,
            descriptors=[descriptor],
        ) as process,
        temporary_settings(client),
    ):
        try:
            process.connection.recv()
        except (EOFError, OSError):
            raise RlpipeError(f"The Prefect server did not start. Its log is {log}.") from None
        yield Server(address, process, shared, home / "password")


def _kept_password(file: Path) -> str:
    """The user's own, else the last start's, else a new one. Only its owner can open the folder."""
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        if file.parent.stat().st_uid != os.getuid():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        file.parent.chmod(0o700)
        file.touch(0o600)
        chosen = get_current_settings().server.api.auth_string
        password = chosen and chosen.get_secret_value()
        password = password or file.read_text().strip() or f"rlpipe:{secrets.token_urlsafe()}"
        file.write_text(password)
    except OSError as error:
        raise InputError(
            f"Cannot keep the server in {file.parent}: {error.strerror}. Set PREFECT_HOME."
        ) from None
    return password


def _serve_api(connection: Connection, descriptor: int) -> None:
    from prefect.server.api.server import create_app

    class Announcing(uvicorn.Server):
        async def main_loop(self) -> None:
            connection.send("started")
            await super().main_loop()

    config = uvicorn.Config(create_app(final=True), log_level="warning")
    Announcing(config).run([socket.socket(fileno=descriptor)])


def make_process_pool(name: str) -> None:
    # Through the API, since `prefect work-pool create` makes the server ask GitHub.
    template = ProcessWorker.get_default_base_job_template()
    pool = WorkPoolCreate(name=name, type="process", base_job_template=template)
    with connected() as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(pool)


def work(pool: str, own: Server | None) -> None:
    """Run a process worker, for as long as both it and a server of our own last."""
    # A run that is fetched early holds its deployment's only slot while it waits.
    pace = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "0"}
    environment = {**pace, **os.environ, **(own.environment if own else {})}
    command = "prefect", "worker", "start", "--pool", pool, "--type", "process"
    with Child(MODULE, *command, grace=_STOP_SECONDS, environment=environment) as worker:
        ended = wait([each.connection for each in (worker, own and own.process) if each])
        name = "worker" if worker.connection in ended else "server"
        raise RlpipeError(f"The Prefect {name} ended by itself.")


def serve(
    name: str, pipeline: str, overrides: Sequence[str], schedule: Schedule, port: int
) -> None:
    """Run one pipeline's schedule from this process, until a signal stops it."""
    pool, own = f"rlpipe-serve-{name}", None
    with until_stopped(), ExitStack() as stack:
        if get_current_settings().api.url is None:
            homes = Path(os.environ.get("PREFECT_HOME") or data_folder()).expanduser()
            home = homes.absolute() / "servers" / f"{name}-{digest_of(pipeline)[:8]}"
            own = stack.enter_context(server(home, port))
            logger.info("%s", own.directions)
        make_process_pool(pool)
        deployed = deploy_retraining(name, pipeline, overrides, pool, schedule)
        logger.info("Serving %s. Ctrl-C stops it.", deployed.deployment)
        if deployed.paused:
            logger.warning("Its schedule is paused on the server, and stays so.")
        work(pool, own)
