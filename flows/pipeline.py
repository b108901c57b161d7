"""The flows `offline-to-online` and `retrain`."""

import logging
from datetime import UTC, datetime
from functools import partial

from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Cancelled

from rlpipe.operations import retrain as retraining
from rlpipe.operations.run import run_pipeline
from rlpipe.pipeline import RunResult
from rlpipe.stages.base import Run

from .context import deployed_run, flow_run_of, publisher_of
from .events import announce_alarm, announce_ends
from .parameters import Location
from .stage_task import as_tasks

logger = logging.getLogger(__name__)


@flow(name="offline-to-online", persist_result=False)
def offline_to_online(
    pipeline: Location | None = None, overrides: list[str] | None = None
) -> RunResult:
    """Ingest, pretrain, fine-tune, validate and promote.

    Args:
        pipeline: The pipeline file's absolute path or URL. Without it, the demo runs.
        overrides: Training settings to replace, each as `dotted.key=value`.
    """
    with flow_run_of(pipeline, overrides) as run:
        announce_ends(run)
        result = run_pipeline(as_tasks(run))
        _report(run, result)
    return result


@flow(name="retrain", persist_result=False)
def retrain(
    pipeline: Location | None = None, overrides: list[str] | None = None
) -> retraining.RetrainResult:
    """Run the pipeline, if there is anything new to learn from.

    Args:
        pipeline: The pipeline file's absolute path or URL. Without it, the demo runs.
        overrides: Training settings to replace, each as `dotted.key=value`.
    """
    with flow_run_of(pipeline, overrides) as run:
        _cancel_missed_ticks()
        announce_ends(run)
        alarm = partial(announce_alarm, run.settings.name)
        result = retraining.retrain(as_tasks(run), alarm)
        if not result.retrained:
            logger.info("%s", result.reason)
        _report(run, result)
    return result


def _report(run: Run, result: RunResult) -> None:
    if result.promote:
        logger.info("Report: %s", result.report)
        publisher_of(run).report(result.promote, result.report)


def _cancel_missed_ticks() -> None:
    """This run stands for every tick that fell due while no worker could take it."""
    if (this := deployed_run()) is None:
        return
    overdue = FlowRunFilter(
        deployment_id={"any_": [this.deployment_id]},
        state={"type": {"any_": ["SCHEDULED"]}},
        tags={"all_": ["auto-scheduled"]},
        expected_start_time={"before_": datetime.now(UTC)},
    )
    with get_client(sync_client=True) as client:
        for missed in client.read_flow_runs(flow_run_filter=overdue):
            if missed.parameters == this.parameters:
                why = f"Missed. The run {this.name} stands for it."
                client.set_flow_run_state(missed.id, Cancelled(message=why))
