"""A stage as a Prefect task: its messages, its artifacts, and the state in which it ends."""

import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec
from uuid import UUID

from prefect import Task, get_client
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import Abort, TerminationSignal
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed

from rlpipe.errors import StoppedError
from rlpipe.operations.steps import may_pass, waits
from rlpipe.stages.base import Result, Run
from rlpipe.stages.promote import PromotionResult

from .context import publisher_of
from .events import announce_verdict

Arguments = ParamSpec("Arguments")

_MAY_PASS = "rlpipe_may_pass"


class _StageTask(Task[Any, Any]):
    """Its function ends in a state of its own. The caller gets that state's result."""

    def __call__(self, *arguments: Any, return_state: Any = False, **options: Any) -> Any:
        state = super().__call__(*arguments, return_state=True, **options)
        try:
            return state if return_state and not state.is_cancelled() else state.result()
        except StoppedError:
            _pass_the_signal_on()
            raise

    def with_options(self, **options: Any) -> Any:
        copy = super().with_options(**options)
        copy.__class__ = _StageTask  # Prefect makes a plain task.
        return copy


def stage_task(function: Callable[Arguments, Result]) -> Task[Arguments, Result]:
    @wraps(function)
    def ending_in_a_state(*arguments: Arguments.args, **options: Arguments.kwargs) -> Any:
        try:
            result = function(*arguments, **options)
        except (StoppedError, TerminationSignal) as stop:
            return Cancelled(message=str(stop) if isinstance(stop, StoppedError) else "", data=stop)
        return Completed(name="Reused", data=result) if getattr(result, "reused", 0) else result

    return _StageTask(
        ending_in_a_state,
        task_run_name=function.__name__,
        cache_policy=NO_CACHE,  # The store decides what is reused.
        persist_result=False,
        retry_condition_fn=lambda task, run, state: getattr(state.data, _MAY_PASS, False),
    )


def publishing(run: Run) -> Run:
    """For inside a task: the same run, which tells Prefect what came of each stage."""

    def carry_out(name: str, work: Callable[..., Result], *inputs: Any) -> Result:
        try:
            result = work(*inputs)
        except Exception as error:
            setattr(error, _MAY_PASS, may_pass(error, run.settings))
            raise
        # A task also looks up the stages that it needs, which have had their artifacts.
        if task_run.task_name == name or not getattr(result, "reused", False):
            publisher_of(run).stage(name, result)
        if isinstance(result, PromotionResult):
            announce_verdict(run.settings.name, result)
        return result

    return replace(run, runner=carry_out)


def as_tasks(run: Run) -> Run:
    """The same run with each stage as such a task, with the pipeline's retries."""
    delays, before = waits(run.settings), list[State[Any]]()

    def as_task(name: str, work: Callable[..., Result], *inputs: Any) -> Result:
        def stage(references: Sequence[Any]) -> Result:
            return publishing(run).runner(name, work, *references)

        stage.__name__ = name
        task = stage_task(stage).with_options(retries=len(delays), retry_delay_seconds=delays or 0)
        before[:] = [task(inputs, return_state=True, wait_for=[*before])]
        result: Result = before[0].result()
        return result

    return replace(run, runner=as_task)


def _pass_the_signal_on() -> None:
    """Training took the signal to save a checkpoint, so Prefect has not heard why the run ends."""
    if not (job := os.environ.get("PREFECT__FLOW_RUN_ID")):
        return
    with get_client(sync_client=True) as client:
        this = client.read_flow_run(UUID(job))
        if this.state and (this.state.is_cancelling() or this.state.is_cancelled()):
            why = "It stopped after saving a checkpoint."
            client.set_flow_run_state(this.id, Cancelled(message=why))
            raise Abort("The run was cancelled.")
    if callable(signal.getsignal(signal.SIGTERM)):
        signal.raise_signal(signal.SIGTERM)
