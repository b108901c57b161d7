"""`make up`: a Prefect server on loopback, the deployments in prefect.yaml, and a worker."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from rlpipe.errors import InputError, RlpipeError
from rlpipe.operations.stopping import until_stopped
from rlpipe.processes import run_module
from rlpipe.progress import routed_to

from . import local
from .deploy import connected, detect_crashes

POOL = "rlpipe"


def deploy_project(server: local.Server) -> None:
    """Register what the prefect.yaml in this folder lists."""
    local.make_process_pool(POOL)
    said = run_module("prefect", "--no-prompt", "deploy", "--all", environment=server.environment)
    if said is not None:
        raise RlpipeError(f"`prefect deploy` failed:\n{said}")
    listed = yaml.safe_load(Path("prefect.yaml").read_text())["deployments"]
    entrypoints = {each["entrypoint"] for each in listed}
    with connected() as client:
        for deployment in client.read_deployments():
            if deployment.name == "default" and deployment.entrypoint in entrypoints:
                name = f"{client.read_flow(deployment.flow_id).name}/{deployment.name}"
                detect_crashes(client, name, deployment.id, restart=False)


@contextmanager
def _signed_in(server: local.Server) -> Iterator[None]:
    """Prefect's commands find the password by themselves in this folder, unless it has settings."""
    link, file = Path("prefect.toml"), server.password_file.with_name("client.toml")
    password = json.dumps(server.password_file.read_text(), ensure_ascii=False)
    file.write_text(f"api.auth_string = {password}\n")
    with suppress(FileExistsError):
        link.symlink_to(file)
    try:
        yield
    finally:
        if link.is_symlink() and link.readlink() == file:
            link.unlink()


def up() -> None:
    if not Path("prefect.yaml").is_file():
        raise InputError("There is no prefect.yaml here. Run `make up` in rlpipe's checkout.")
    home = Path(os.environ.get("PREFECT_HOME") or ".prefect").expanduser().absolute()
    port = os.environ.get("PREFECT_SERVER_API_PORT", "4200")
    if not port.isdecimal():
        raise InputError(f"PREFECT_SERVER_API_PORT should be a number, not {port!r}.")
    with until_stopped(), local.server(home, int(port)) as server, _signed_in(server):
        deploy_project(server)
        print(
            f"Prefect is up, until Ctrl-C. {server.directions}\n"
            f"  {Path(sys.executable).with_name('prefect')} "
            "deployment run offline-to-online/default --watch",
            flush=True,
        )
        local.work(POOL, server)


if __name__ == "__main__":
    try:
        with routed_to(logging.StreamHandler(sys.stdout)):
            up()
    except RlpipeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
