"""The flow `sweep`."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.exceptions import Pause
from prefect.states import Scheduled

from rlpipe.errors import RlpipeError
from rlpipe.operations.sweep.parallel import run_in_processes
from rlpipe.operations.sweep.results import Outcome, flat_rows
from rlpipe.operations.sweep.runs import SweepRun, sweep_overrides, sweep_runs_of
from rlpipe.operations.sweep.sweep import SweepResult, conclude
from rlpipe.stages.base import Run

from .context import deployed_run, flow_run_of, publisher_of
from .deploy import connected
from .members import Dispatcher
from .parameters import Location, resolve
from .stage_task import as_tasks

logger = logging.getLogger(__name__)

_SOONEST, _LATEST = timedelta(seconds=10), timedelta(minutes=5)
_NO_PROCESS = {"infrastructure_pid": None}


@flow(name="sweep", persist_result=False)
def sweep(
    pipeline: Location | None = None,
    seeds: int | None = None,
    grid: list[str] | None = None,
    overrides: list[str] | None = None,
    promote: bool = False,
) -> SweepResult:
    """Compare settings over several seeds, with a flow run for each setting and seed.

    Args:
        pipeline: The pipeline file's absolute path or URL. Without it, the demo runs.
        seeds: How many seeds, in place of the file's `sweep.seeds`.
        grid: Values to try, each as `dotted.key=a,b`, in place of the file's `sweep.grid`.
        overrides: Training settings to replace, each as `dotted.key=value`.
        promote: Validate the winner on fresh seeds, and send it to the gate.
    """
    with flow_run_of(pipeline, overrides) as run:
        location, own = resolve(pipeline, overrides, deployed := bool(deployed_run()))
        own += sweep_overrides(seeds, grid or (), trusted=not deployed)
        sweep_runs = sweep_runs_of(location, own)
        result = conclude(as_tasks(run), sweep_runs, _outcomes(run, sweep_runs), promote)
        logger.info("%s Report: %s", result.conclusion, result.report)
        publisher_of(run).table(flat_rows(result.rows, result.comparisons), "sweep")
        if result.promote:
            publisher_of(run).report(result.promote, result.report)
        if result.failures:
            raise RlpipeError(
                f"{len(result.failures)} of {len(sweep_runs)} runs failed, and the report has "
                f"the others. The first error: {result.failures[0].error}"
            )
    return result


def _outcomes(run: Run, sweep_runs: Sequence[SweepRun]) -> list[Outcome]:
    this = deployed_run()
    if this is None or this.deployment_id is None or this.work_pool_name is None:
        return run_in_processes(sweep_runs, 1, run.progress)
    with connected() as client:
        shared = client.read_deployment(this.deployment_id).job_variables or {}
        variables = shared | (this.job_variables or {})
        pool = this.work_pool_name
        dispatcher = Dispatcher(client, run, sweep_runs, pool, variables, parent=this.id)
        if (outcomes := dispatcher.advance()) is not None:
            return outcomes
        # A parent that waited would keep a worker from its runs, and die with that worker. So
        # it goes back into the queue, and looks again after a tenth of the time spent so far.
        now = datetime.now(UTC)
        pause = min(max((now - (this.start_time or now)) / 10, _SOONEST), _LATEST)
        later: State[None] = Scheduled(name="AwaitingMembers", scheduled_time=now + pause)
        # With a process on record, a cancellation would wait minutes for that process to answer.
        client.request("PATCH", "/flow_runs/{id}", path_params={"id": this.id}, json=_NO_PROCESS)
        raise Pause(state=client.set_flow_run_state(this.id, later).state)
