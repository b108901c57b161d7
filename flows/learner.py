"""A Prefect job's command for several learners: `torchrun ... -m rlpipe.flows.learner`."""

import os
import runpy
from uuid import UUID

from prefect import get_client

from rlpipe.config.load import load_pipeline
from rlpipe.operations.learner import join_torchrun
from rlpipe.pipeline import run_of

from .parameters import resolve


def main() -> None:
    """Rank 0 carries out the flow run. The others only read its parameters."""
    with get_client(sync_client=True) as client:
        given = client.read_flow_run(UUID(os.environ["PREFECT__FLOW_RUN_ID"])).parameters
    location, overrides = resolve(given.get("pipeline"), given.get("overrides"), deployed=True)
    join_torchrun(run_of(load_pipeline(location, overrides)))
    if os.environ.get("RANK", "0") == "0":
        runpy.run_module("prefect.engine", run_name="__main__")


if __name__ == "__main__":
    main()
