"""A sweep's members as flow runs, which any worker of a pool can take."""

import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from prefect import flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelled, Crashed

from rlpipe.operations.sweep.runs import SweepRun
from rlpipe.operations.sweep.sweep import Outcome, play_member
from rlpipe.stages.base import Run

from .deploy import connected, existing, register
from .parameters import pin
from .tasks import AsTasks, flow_run_of

logger = logging.getLogger(__name__)

MOST_ATTEMPTS = 3
_TO_TAKE_THE_LOCK = timedelta(seconds=30)
_TO_START = timedelta(minutes=5)
_POLL_SECONDS = 2


@flow(name="sweep-member", persist_result=False)
def sweep_member(sweep: uuid.UUID, number: int, label: str) -> None:
    """Train and score one member of a sweep. The sweep starts it, with its settings pinned."""
    with flow_run_of(None, None) as run, run.store.lock(key := _key(run, sweep, number)):
        run.store.save(key, play_member(run, label, AsTasks(run.settings)))


def _key(run: Run, sweep: uuid.UUID, number: int) -> str:
    """Names both the member's outcome and the lock that shows it to be alive."""
    return f"{run.settings.name}/sweeps/{sweep}/{number}.json"


class Dispatcher:
    """Keeps a sweep's members going. All that it knows lies in the store and on the server."""

    def __init__(
        self,
        client: SyncPrefectClient,
        run: Run,
        members: Sequence[SweepRun],
        sweep: uuid.UUID,
        pool: str,
        job_variables: Mapping[str, Any],
    ) -> None:
        self._client, self._run, self._members, self._sweep = client, run, members, sweep
        self._variables = job_variables
        known = existing(client, f"{sweep_member.name}/{pool}")
        self._deployment = known.id if known else register(client, sweep_member, pool, pool)
        self._outcomes: dict[int, Outcome] = {}
        self._latest: dict[int, FlowRun] = {}

    def advance(self) -> list[Outcome] | None:
        """Start what has not started and what has died. The outcomes, once all are in."""
        for number in range(len(self._members)):
            if number not in self._outcomes and (outcome := self._advance(number)):
                self._outcomes[number] = outcome
        self._run.progress("sweep", len(self._outcomes), len(self._members))
        if len(self._outcomes) < len(self._members):
            return None
        return [outcome for _, outcome in sorted(self._outcomes.items())]

    def withdraw(self) -> None:
        """Cancel the members that no worker has taken."""
        for number, started in self._latest.items():
            if number not in self._outcomes and started.state and started.state.is_scheduled():
                self._client.set_flow_run_state(started.id, Cancelled(message="The sweep stopped."))

    def _advance(self, number: int) -> Outcome | None:
        member, key = self._members[number], _key(self._run, self._sweep, number)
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
            # Read last: a member stores its outcome before it lets go of its lock or ends.
            if outcome := self._run.store.load(key, Outcome):
                return outcome
            if is_lost:
                logger.warning("The worker of %s was lost. It goes on elsewhere.", member.title)
                self._client.set_flow_run_state(started.id, Crashed(message="Its worker was lost."))
            elif not state.is_final():
                return None
            elif state.is_completed():
                return Outcome.failed(member, "Its worker does not share this pipeline's store.")
            elif not state.is_crashed():
                return Outcome.failed(member, state.message or f"It ended as {state.name}.")
        return Outcome.failed(member, f"It crashed {MOST_ATTEMPTS} times.")

    def _start(self, number: int, attempt: int) -> FlowRun:
        """The server answers a key that it has seen with the run that it made then."""
        member = self._members[number]
        environment = self._variables.get("env", {}) | pin(member.pipeline, member.overrides)
        return self._client.create_flow_run_from_deployment(
            self._deployment,
            parameters={"sweep": str(self._sweep), "number": number, "label": member.label},
            name=f"{self._run.settings.name} member {number + 1}",
            tags=[f"sweep-{self._sweep}"],
            idempotency_key=f"{self._sweep}-{number}-{attempt}",
            job_variables={**self._variables, "env": environment},
        )


def run_on_pool(run: Run, members: Sequence[SweepRun], pool: str) -> list[Outcome]:
    """From a process that is no flow run, and so holds no worker while it waits."""
    with connected() as client:
        dispatcher = Dispatcher(client, run, members, uuid.uuid4(), pool, {})
        try:
            while (outcomes := dispatcher.advance()) is None:
                time.sleep(_POLL_SECONDS + len(members) / 10)
        finally:
            dispatcher.withdraw()
    return outcomes
