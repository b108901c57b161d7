"""The flows `offline-to-online` and `retrain`."""

import logging
from datetime import UTC, datetime
from functools import partial

from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.states import Cancelled

from rlpipe.operations import retrain as retraining
from rlpipe.operations.run import run_pipeline
from rlpipe.pipeline import RunResult

from .events import announce_alarm, announce_verdict
from .tasks import AsTasks, flow_run_of

logger = logging.getLogger(__name__)


@flow(name="offline-to-online", persist_result=False)
def offline_to_online(pipeline: str | None = None, overrides: list[str] | None = None) -> RunResult:
    """Ingest, pretrain, fine-tune, validate and promote.

    Args:
        pipeline: The pipeline file's absolute path or URL. Without it, the demo runs.
        overrides: Training settings to replace, each as `dotted.key=value`.
    """
    with flow_run_of(pipeline, overrides) as run:
        result = run_pipeline(run, AsTasks(run.settings))
        announce_verdict(run.settings.name, result.promote)
        logger.info("Report: %s", result.report)
    return result


@flow(name="retrain", persist_result=False)
def retrain(
    pipeline: str | None = None, overrides: list[str] | None = None
) -> retraining.RetrainResult:
    """Run the pipeline, if there is anything new to learn from.

    Args:
        pipeline: The pipeline file's absolute path or URL. Without it, the demo runs.
        overrides: Training settings to replace, each as `dotted.key=value`.
    """
    with flow_run_of(pipeline, overrides) as run:
        _cancel_missed_ticks()
        alarm = partial(announce_alarm, run.settings.name)
        result = retraining.retrain(run, AsTasks(run.settings), alarm)
        announce_verdict(run.settings.name, result.promote)
        logger.info("%s", f"Report: {result.report}" if result.retrained else result.reason)
    return result


def _cancel_missed_ticks() -> None:
    """This run stands for every tick that fell due while no worker could take it."""
    context = FlowRunContext.get()
    this = context.flow_run if context else None
    if this is None or this.deployment_id is None:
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
                state: State[None] = Cancelled(
                    message=f"Missed. The run {this.name} stands for it."
                )
                client.set_flow_run_state(missed.id, state)
