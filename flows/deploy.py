"""Registering deployments on a Prefect server."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import ConcurrencyLimitStrategy, ConcurrencyOptions, StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.events.actions import ChangeFlowRunState, RunDeployment
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from pydantic import BaseModel, ValidationError

from rlpipe.errors import InputError, RlpipeError
from rlpipe.store.secrets import redact

from .parameters import pin
from .pipeline import retrain

logger = logging.getLogger(__name__)

Schedule = CronSchedule | IntervalSchedule

HEARTBEAT = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "30"}  # Prefect's shortest
_SILENCE = timedelta(seconds=100)
_LONGEST_INTERVAL = timedelta(days=366)


class Deployed(BaseModel):
    deployment: str
    id: UUID
    pool: str
    pipeline: str
    paused: bool


def schedule_of(cron: str | None, every: float | None, timezone: str) -> Schedule:
    if (cron is None) == (every is None):
        raise InputError('Give one schedule: either --cron "0 3 * * *" or --every SECONDS.')
    if every is not None and not 1 <= every <= _LONGEST_INTERVAL.total_seconds():
        raise InputError(f"--every should lie between one second and a year, not {every:g}.")
    try:
        if every is not None:
            return IntervalSchedule(interval=timedelta(seconds=every), timezone=timezone)
        return CronSchedule(cron=str(cron), timezone=timezone)
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("cron",):
            problem = f'--cron {cron!r} should be minute hour day month weekday, as in "0 3 * * *".'
        else:
            problem = f"--timezone {timezone!r} should be an IANA name, such as Europe/Paris."
        raise InputError(problem) from None


@contextmanager
def connected() -> Iterator[SyncPrefectClient]:
    """A client of the configured server, with its authentication. Never a temporary server."""
    if not (url := get_current_settings().api.url):
        raise InputError(
            "No Prefect server is configured. Set PREFECT_API_URL, or use `rlpipe serve`, "
            "which starts one."
        )
    try:
        with get_client(sync_client=True) as client:
            yield client
    except httpx.HTTPStatusError as error:
        if error.response.status_code in (401, 403):
            raise InputError(
                f"The Prefect server at {redact(url)} refused the credentials. Set "
                "PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Prefect Cloud. A server that "
                "rlpipe started keeps it in the file `password`, beside its database."
            ) from None
        raise RlpipeError(redact(f"The Prefect server refused a request: {error}")) from None
    except httpx.TransportError as error:
        raise RlpipeError(redact(f"Cannot reach the Prefect server at {url}: {error}")) from None


def deploy_retraining(
    name: str, pipeline: str, overrides: Sequence[str], pool: str, schedule: Schedule
) -> Deployed:
    """One deployment for one pipeline. Deploying again keeps what an operator set on the server."""
    environment = HEARTBEAT | pin(pipeline, overrides)
    with connected() as client:
        before = existing(client, f"{retrain.name}/{name}")
        paused = bool(before and before.paused)
        inactive = bool(before and before.schedules and not any(s.active for s in before.schedules))
        if before and before.parameters.get("pipeline") not in (None, pipeline):
            logger.warning("It replaces the deployment of %s.", before.parameters["pipeline"])
        if isinstance(schedule, IntervalSchedule) and before:
            schedule = _in_step(schedule, before)
        variables = dict(before.job_variables or {}) if before else {}
        variables["env"] = variables.get("env", {}) | environment
        schema = retrain.parameters.model_dump_for_openapi()
        schema["properties"] = schema["properties"] | {
            "pipeline": {"title": "pipeline", "position": 0, "type": "string", "enum": [pipeline]}
        }
        deployment = register(
            client,
            retrain,
            name,
            pool,
            parameters={"pipeline": pipeline},
            parameter_openapi_schema=schema,
            job_variables=variables,
            schedules=[DeploymentScheduleCreate(schedule=schedule, active=not inactive)],
            paused=paused,
            concurrency_limit=1,
            concurrency_options=ConcurrencyOptions(
                collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
            ),
        )
        detect_crashes(client, f"{retrain.name}/{name}", deployment, restart=True)
    return Deployed(
        deployment=f"{retrain.name}/{name}",
        id=deployment,
        pool=pool,
        pipeline=pipeline,
        paused=paused or inactive,
    )


def existing(client: SyncPrefectClient, name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(name)
    except ObjectNotFound:
        return None


def register(
    client: SyncPrefectClient, flow: Flow[Any, Any], name: str, pool: str, **fields: Any
) -> UUID:
    """A deployment that runs from the installed package, with nothing to pull."""
    try:
        client.read_work_pool(pool)
    except ObjectNotFound:
        raise InputError(
            f"The server has no work pool {pool!r}. "
            "`prefect worker start --type process --pool NAME` makes one."
        ) from None
    return client.create_deployment(
        client.create_flow_from_name(flow.name),
        name,
        entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",
        pull_steps=[],
        work_pool_name=pool,
        enforce_parameter_schema=True,
        **{"parameter_openapi_schema": flow.parameters.model_dump_for_openapi(), **fields},
    )


def detect_crashes(client: SyncPrefectClient, name: str, deployment: UUID, restart: bool) -> None:
    """A run whose worker was killed would stay Running, and keep its slot, without this."""
    crash = ChangeFlowRunState(state=StateType.CRASHED, message="Its heartbeats stopped.")
    again = RunDeployment(source="selected", deployment_id=deployment, schedule_after=_SILENCE / 10)
    automation = AutomationCore(
        name=f"rlpipe: detect crashes of {name}",
        trigger=EventTrigger(
            after={"prefect.flow-run.heartbeat"},
            expect={"prefect.flow-run.*"},
            match={"prefect.resource.id": "prefect.flow-run.*"},
            match_related={
                "prefect.resource.id": f"prefect.deployment.{deployment}",
                "prefect.resource.role": "deployment",
            },
            for_each={"prefect.resource.id"},
            posture=Posture.Proactive,
            within=_SILENCE,
        ),
        actions=[crash, again] if restart else [crash],
    )
    if not (earlier := client.read_automations_by_name(automation.name)):
        client.create_automation(automation)
    elif earlier[0].trigger.model_dump(exclude={"id"}) != automation.trigger.model_dump():
        # Not otherwise: an update forgets the runs that it was watching.
        client.update_automation(earlier[0].id, automation)


def _in_step(schedule: IntervalSchedule, before: DeploymentResponse) -> IntervalSchedule:
    """A restart must not put the next tick off by a whole interval."""
    for earlier in (each.schedule for each in before.schedules):
        if isinstance(earlier, IntervalSchedule) and earlier.interval == schedule.interval:
            return schedule.model_copy(update={"anchor_date": earlier.anchor_date})
    return schedule
