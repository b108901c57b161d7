"""`make up`: a Prefect server on loopback, the deployments in prefect.yaml, and a worker."""

import os
import subprocess
import sys
from pathlib import Path

import yaml
from prefect.settings import PREFECT_API_URL, temporary_settings

from rlpipe.errors import InputError, RlpipeError
from rlpipe.operations import local_prefect as services

from .deploy import connected, detect_crashes
from .serve import make_process_pool

POOL = "rlpipe"


def deploy_project(server: services.Server) -> None:
    """Register what the prefect.yaml in this folder lists."""
    with temporary_settings({PREFECT_API_URL: server.api}):
        make_process_pool(POOL)
        command = services.prefect_command("--no-prompt", "deploy", "--all")
        done = subprocess.run(
            command, env=os.environ | server.environment, capture_output=True, text=True
        )
        if done.returncode:
            raise RlpipeError(f"`prefect deploy` failed:\n{done.stdout}{done.stderr}")
        listed = yaml.safe_load(Path("prefect.yaml").read_text())["deployments"]
        entrypoints = {each["entrypoint"] for each in listed}
        with connected() as client:
            for deployment in client.read_deployments():
                if deployment.name == "default" and deployment.entrypoint in entrypoints:
                    name = f"{client.read_flow(deployment.flow_id).name}/{deployment.name}"
                    detect_crashes(client, name, deployment.id, restart=False)


def up() -> None:
    if not Path("prefect.yaml").is_file():
        raise InputError("There is no prefect.yaml here. Run `make up` in rlpipe's checkout.")
    home = Path(os.environ.get("PREFECT_HOME") or ".prefect").expanduser().absolute()
    port = os.environ.get("PREFECT_SERVER_API_PORT", "4200")
    if not port.isdecimal():
        raise InputError(f"PREFECT_SERVER_API_PORT should be a number, not {port!r}.")
    print(f"Starting a Prefect server, with its database in {home}.", flush=True)
    with services.until_stopped(), services.server(home, int(port)) as server:
        deploy_project(server)
        with services.worker(POOL, server.environment) as worker:
            print(
                f"Prefect is up at {server.address}. Ctrl-C stops it. In another terminal:\n"
                f"  export PREFECT_API_URL={server.api}\n"
                f"  {Path(sys.executable).with_name('prefect')} "
                "deployment run offline-to-online/default --watch",
                flush=True,
            )
            services.watch({"server": server.process, "worker": worker})


if __name__ == "__main__":
    try:
        up()
    except RlpipeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
