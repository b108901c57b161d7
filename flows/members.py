"""A sweep's runs as flow runs, which any worker of a pool can take."""

import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from prefect import Task, flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelling, Crashed

from rlpipe.operations.sweep.results import Outcome
from rlpipe.operations.sweep.runs import SweepRun
from rlpipe.operations.sweep.sweep import train_and_score
from rlpipe.stages.base import Run

from .context import flow_run_of
from .deploy import connected, existing, register
from .parameters import pin
from .stage_task import as_tasks

logger = logging.getLogger(__name__)

MOST_ATTEMPTS = 3
_TO_TAKE_THE_LOCK = timedelta(seconds=30)
_TO_START = timedelta(minutes=5)
_POLL_SECONDS = 2


@flow(name="sweep-member", persist_result=False)
def sweep_member(sweep: uuid.UUID, number: int, label: str) -> None:
    """Train and score one run of a sweep. The sweep starts it, with its settings pinned."""
    with flow_run_of(None, None, "member") as run, run.store.lock(key := _key(run, sweep, number)):
        run.store.save(key, train_and_score(as_tasks(run), label))


def _key(run: Run, sweep: uuid.UUID, number: int) -> str:
    """Names both the run's outcome and the lock that shows it to be alive."""
    return f"{run.settings.name}/sweeps/{sweep}/{number}.json"


class Dispatcher:
    """Keeps a sweep's runs going. All that it knows lies in the store and on the server."""

    def __init__(
        self,
        client: SyncPrefectClient,
        run: Run,
        sweep_runs: Sequence[SweepRun],
        pool: str,
        job_variables: Mapping[str, Any],
        parent: uuid.UUID | None = None,
    ) -> None:
        """`parent` is the sweep's own flow run, if it has one."""
        self._client, self._run, self._sweep_runs = client, run, sweep_runs
        self._parent, self._sweep = parent, parent or uuid.uuid4()
        self._variables = job_variables
        known = existing(client, f"{sweep_member.name}/{pool}")
        self._deployment = known.id if known else register(client, sweep_member, pool, pool)
        self._outcomes: dict[int, Outcome] = {}
        self._latest: dict[int, FlowRun] = {}

    def advance(self) -> list[Outcome] | None:
        """Start what has not started and what has died. The outcomes, once all are in."""
        for number in range(len(self._sweep_runs)):
            if number not in self._outcomes and (outcome := self._advance(number)):
                self._outcomes[number] = outcome
        self._run.progress("sweep", len(self._outcomes), len(self._sweep_runs))
        if len(self._outcomes) < len(self._sweep_runs):
            return None
        return [outcome for _, outcome in sorted(self._outcomes.items())]

    def withdraw(self) -> None:
        """Cancel the runs that have not ended."""
        for number, started in self._latest.items():
            if number not in self._outcomes:
                state = self._client.read_flow_run(started.id).state
                if state and not state.is_final():
                    why = "The sweep stopped."
                    self._client.set_flow_run_state(started.id, Cancelling(message=why))

    def _advance(self, number: int) -> Outcome | None:
        sweep_run, key = self._sweep_runs[number], _key(self._run, self._sweep, number)
        for attempt in range(MOST_ATTEMPTS):
            started = self._latest[number] = self._start(number, attempt)
            state = started.state
            assert state is not None
            age = datetime.now(UTC) - state.timestamp
            is_lost = (state.is_pending() and age > _TO_START) or (
                state.is_running()
                and age > _TO_TAKE_THE_LOCK
                and not self._run.store.backend.is_locked(key)
            )
            # Read last: a run stores its outcome before it lets go of its lock or ends.
            if outcome := self._run.store.load(key, Outcome):
                return outcome
            if is_lost:
                logger.warning("The worker of %s was lost. It goes on elsewhere.", sweep_run.title)
                self._client.set_flow_run_state(started.id, Crashed(message="Its worker was lost."))
            elif not state.is_final():
                return None
            elif state.is_completed():
                return Outcome.failed(sweep_run, "Its worker does not share this pipeline's store.")
            elif not state.is_crashed():
                return Outcome.failed(sweep_run, state.message or f"It ended as {state.name}.")
        return Outcome.failed(sweep_run, f"It crashed {MOST_ATTEMPTS} times.")

    def _start(self, number: int, attempt: int) -> FlowRun:
        """The server answers a key that it has seen with the run that it made then."""
        sweep_run = self._sweep_runs[number]
        environment = self._variables.get("env", {}) | pin(sweep_run.pipeline, sweep_run.overrides)
        return self._client.create_flow_run_from_deployment(
            self._deployment,
            parameters={"sweep": str(self._sweep), "number": number, "label": sweep_run.label},
            name=f"{self._run.settings.name} run {number + 1}",
            tags=[f"sweep-{self._sweep}"],
            idempotency_key=f"{self._sweep}-{number}-{attempt}",
            job_variables={**self._variables, "env": environment},
            parent_task_run_id=self._link(f"{number}-{attempt}"),
        )

    def _link(self, key: str) -> uuid.UUID | None:
        """A task run that makes a run a subflow, which the server cancels with its parent."""
        if self._parent is None:
            return None
        task = Task(lambda: None, name=sweep_member.name)
        task.task_key = sweep_member.name  # With `key`, it finds the same task run again.
        return self._client.create_task_run(task, self._parent, key).id


def run_on_pool(run: Run, sweep_runs: Sequence[SweepRun], pool: str) -> list[Outcome]:
    """From a process that is no flow run, and so holds no worker while it waits."""
    with connected() as client:
        dispatcher = Dispatcher(client, run, sweep_runs, pool, {})
        try:
            while (outcomes := dispatcher.advance()) is None:
                time.sleep(_POLL_SECONDS + len(sweep_runs) / 10)
        finally:
            dispatcher.withdraw()
    return outcomes
