"""Stages as Prefect tasks, and rlpipe's messages as Prefect's logs."""

import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from prefect import Task, flow_engine, get_client, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, MissingContextError
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled

from rlpipe.allocator import claim_process
from rlpipe.config.load import load_pipeline
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.errors import StoppedError
from rlpipe.operations.steps import may_pass, waits
from rlpipe.pipeline import Result, run_of
from rlpipe.progress import ProgressLines, routed_to
from rlpipe.stages.base import Run

from .events import announce_failure
from .parameters import resolve

_maintain_lease = getattr(flow_engine, "maintain_concurrency_lease", None)


def _maintain_leniently(*arguments: Any, **options: Any) -> Any:
    """A lost concurrency slot is a warning for rlpipe's flows, whose store keeps runs apart.

    Prefect would end the run at once, as in any outage of the server, and has no setting for it.
    """
    context = FlowRunContext.get()
    if context and context.flow and context.flow.fn.__module__.startswith(f"{__package__}."):
        options["raise_on_lease_renewal_failure"] = False
    return _maintain_lease(*arguments, **options)  # type: ignore[misc]


flow_engine.maintain_concurrency_lease = _maintain_leniently  # type: ignore[attr-defined]


class AsTasks:
    """Each stage as a task, called in the flow's own thread so that it hears a cancellation."""

    def __init__(self, settings: PipelineSettings) -> None:
        self._settings = settings
        self._before: list[State[Any]] = []

    def __call__(self, name: str, work: Callable[..., Result], *inputs: Any) -> Result:
        def stage(references: Sequence[Any]) -> Result:
            return work(*references)

        delays = waits(self._settings)
        task = Task(
            stage,
            name=name,
            task_run_name=name,
            cache_policy=NO_CACHE,  # The store decides what is reused.
            persist_result=False,
            retries=len(delays),
            retry_delay_seconds=delays or None,
            retry_condition_fn=self._may_pass,
        )
        state = task(inputs, return_state=True, wait_for=self._before)
        self._before = [state]
        result: Result = state.result()
        return result

    def _may_pass(self, task: object, task_run: object, state: State[Any]) -> bool:
        error = state.data
        return isinstance(error, Exception) and may_pass(error, self._settings)


class _ToPrefect(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._flow = get_run_logger()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            target = get_run_logger()
        except MissingContextError:  # on a thread of rlpipe's own
            target = self._flow
        target.log(record.levelno, "%s", record.getMessage())


@contextmanager
def flow_run_of(pipeline: str | None, overrides: Sequence[str] | None) -> Iterator[Run]:
    """The run that a flow carries out. Its messages reach Prefect, and its failure is an event."""
    name = None
    if deployment.id:  # which has a process of its own
        claim_process()
    with routed_to(_ToPrefect()):
        try:
            settings = load_pipeline(*resolve(pipeline, overrides))
            name = settings.name
            yield run_of(settings, ProgressLines(logging.getLogger("rlpipe").info))
        except StoppedError:
            _pass_the_signal_on()
            raise
        except Exception as error:
            announce_failure(name, error)
            raise


def _pass_the_signal_on() -> None:
    """Training took the signal to save a checkpoint, so Prefect has not heard why the run ends."""
    with get_client(sync_client=True) as client:
        this = client.read_flow_run(UUID(flow_run.id))
        if this.state and (this.state.is_cancelling() or this.state.is_cancelled()):
            cancelled: State[None] = Cancelled(message="It stopped after saving a checkpoint.")
            client.set_flow_run_state(this.id, cancelled)
            raise Abort("The run was cancelled.")
    if callable(signal.getsignal(signal.SIGTERM)):
        signal.raise_signal(signal.SIGTERM)
