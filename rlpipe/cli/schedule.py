"""`retrain`, and the two commands that put it on a schedule."""

from typing import Annotated

from cyclopts import Parameter

from rlpipe.cli.options import NOT_PROMOTED, Json, Overrides, Pipeline, RequirePromotion, open_run
from rlpipe.cli.reply import Reply, reply
from rlpipe.config.load import locate

Cron = Annotated[str | None, Parameter(help='When to retrain, as in "0 3 * * *".')]
Timezone = Annotated[str, Parameter(help="The time zone of --cron, as in Europe/Paris.")]
Every = Annotated[float | None, Parameter(help="Seconds between ticks, in place of --cron.")]


def retrain(
    pipeline: Pipeline,
    *,
    overrides: Overrides = (),
    require_promotion: RequirePromotion = False,
    json: Json = False,
) -> Reply:
    run = open_run(pipeline, overrides)

    from rlpipe.cli import summary
    from rlpipe.operations import retrain as retraining
    from rlpipe.operations.steps import retrying

    result = retraining.retrain(run, retrying(run.settings))
    promoted = result.retrained and result.promote and result.promote.promoted
    status = NOT_PROMOTED if require_promotion and not promoted else 0
    parts = summary.of_run(result) if result.retrained else [result.reason]
    if service := result.service:
        parts = [*parts, service.reason, f"Service report: {service.report}"]
    return reply(json, result, *parts, status=status)


def serve(
    pipeline: Pipeline,
    *,
    cron: Cron = None,
    timezone: Timezone = "UTC",
    every: Every = None,
    port: Annotated[int, Parameter(help="For a server that it starts. 0 takes a free one.")] = 0,
    overrides: Overrides = (),
) -> Reply:
    name = open_run(pipeline, overrides).settings.name

    from rlpipe.flows import local
    from rlpipe.flows.deploy import schedule_of

    local.serve(name, locate(pipeline), overrides, schedule_of(cron, every, timezone), port)
    return Reply()


def deploy(
    pipeline: Pipeline,
    *,
    pool: Annotated[str, Parameter(help="The work pool whose workers run it.")],
    cron: Cron = None,
    timezone: Timezone = "UTC",
    every: Every = None,
    overrides: Overrides = (),
    json: Json = False,
) -> Reply:
    name = open_run(pipeline, overrides).settings.name

    from rlpipe.flows.deploy import deploy_retraining, schedule_of

    schedule = schedule_of(cron, every, timezone)
    deployed = deploy_retraining(name, locate(pipeline), overrides, pool, schedule)
    paused = ["Its schedule was paused, and stays so."] if deployed.paused else []
    return reply(json, deployed, f"Deployed {deployed.deployment} on the pool {pool}.", *paused)
