"""Running a pipeline's schedule from this process: a worker, and a server if there is none."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.workers.process import ProcessWorker

from rlpipe.operations import local_prefect as services
from rlpipe.operations.paths import data_folder
from rlpipe.store.documents import digest_of

from .deploy import Schedule, configured_server, connected, deploy_retraining

logger = logging.getLogger(__name__)


def serve(
    name: str, pipeline: str, overrides: Sequence[str], schedule: Schedule, port: int
) -> None:
    """Returns once a signal has stopped it."""
    pool = f"rlpipe-serve-{name}"
    with services.until_stopped(), ExitStack() as stack:
        processes, environment = {}, {}
        if configured_server() is None:
            homes = Path(os.environ.get("PREFECT_HOME") or data_folder()).expanduser()
            home = homes.absolute() / "servers" / f"{name}-{digest_of(pipeline)[:8]}"
            logger.info("Starting a Prefect server, with its database in %s.", home)
            server = stack.enter_context(services.server(home, port))
            stack.enter_context(temporary_settings({PREFECT_API_URL: server.api}))
            processes["server"], environment = server.process, server.environment
            logger.info(
                "Its UI is at %s. For clients: PREFECT_API_URL=%s", server.address, server.api
            )
        make_process_pool(pool)
        deployed = deploy_retraining(name, pipeline, overrides, pool, schedule)
        processes["worker"] = stack.enter_context(services.worker(pool, environment))
        logger.info("Serving %s. Ctrl-C stops it.", deployed.deployment)
        if deployed.paused:
            logger.warning("Its schedule is paused on the server, and stays so.")
        services.watch(processes)


def make_process_pool(name: str) -> None:
    # Through the API, since `prefect work-pool create` makes the server ask GitHub.
    template = ProcessWorker.get_default_base_job_template()
    pool = WorkPoolCreate(name=name, type="process", base_job_template=template)
    with connected() as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(pool)
