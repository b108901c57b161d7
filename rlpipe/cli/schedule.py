"""The commands that make many runs: `retrain`, the two that schedule it, and `sweep`."""

from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter, validators

from rlpipe.cli import summary
from rlpipe.cli.options import NOT_PROMOTED, Overrides, Pipeline, RequirePromotion, Target
from rlpipe.cli.reply import Reply
from rlpipe.config.load import locate
from rlpipe.errors import InputError
from rlpipe.operations import retrain as retraining
from rlpipe.operations.steps import retrying
from rlpipe.operations.sweep.parallel import run_in_processes
from rlpipe.operations.sweep.runs import sweep_overrides, sweep_runs_of
from rlpipe.operations.sweep.sweep import check_logs, conclude

Count = Annotated[int | None, Parameter(validator=validators.Number(gt=0))]
Repeated = Annotated[Sequence[str], Parameter(json_list=False)]
Cron = Annotated[str | None, Parameter(help='When to retrain, as in "0 3 * * *".')]
Timezone = Annotated[str, Parameter(help="The time zone of --cron, as in Europe/Paris.")]
Every = Annotated[float | None, Parameter(help="Seconds between ticks, in place of --cron.")]


def retrain(target: Target, *, require_promotion: RequirePromotion = False) -> Reply:
    run = target.open()
    result = retraining.retrain(retrying(run))
    promoted = result.retrained and result.promote and result.promote.promoted
    status = NOT_PROMOTED if require_promotion and not promoted else 0
    parts = summary.of_run(result) if result.retrained else [result.reason]
    if service := result.service:
        parts = [*parts, service.reason, f"Service report: {service.report}"]
    return Reply(result, *parts, status=status)


def serve(
    pipeline: Pipeline,
    *,
    cron: Cron = None,
    timezone: Timezone = "UTC",
    every: Every = None,
    port: Annotated[int, Parameter(help="For a server that it starts. 0 takes a free one.")] = 0,
    overrides: Overrides = (),
) -> None:
    name = Target(pipeline, overrides=overrides).open().settings.name

    from rlpipe.flows import local
    from rlpipe.flows.deploy import schedule_of

    local.serve(name, locate(pipeline), overrides, schedule_of(cron, every, timezone), port)


def deploy(
    target: Target,
    *,
    pool: Annotated[str, Parameter(help="The work pool whose workers run it.")],
    cron: Cron = None,
    timezone: Timezone = "UTC",
    every: Every = None,
) -> Reply:
    name = target.open().settings.name

    from rlpipe.flows.deploy import deploy_retraining, schedule_of

    schedule = schedule_of(cron, every, timezone)
    deployed = deploy_retraining(name, locate(target.pipeline), target.overrides, pool, schedule)
    paused = ["Its schedule was paused, and stays so."] if deployed.paused else []
    return Reply(deployed, f"Deployed {deployed.deployment} on the pool {pool}.", *paused)


def sweep(
    target: Target,
    *,
    seeds: Annotated[Count, Parameter(help="How many seeds. Default: sweep.seeds.")] = None,
    grid: Annotated[Repeated, Parameter(help="Values to try: dotted.key=a,b. Repeatable.")] = (),
    variant: Annotated[
        Repeated, Parameter(help="Settings that go together: 'name={key: value}'. Repeatable.")
    ] = (),
    jobs: Annotated[Count, Parameter(help="Runs at once. Default: one for each core.")] = None,
    pool: Annotated[str | None, Parameter(help="Send the runs to this Prefect work pool.")] = None,
    promote: Annotated[
        bool, Parameter(help="Validate the winner afresh and send it to the gate.")
    ] = False,
) -> Reply:
    if pool and jobs:
        raise InputError("--jobs is for this machine. With --pool, the workers set the limit.")
    target = target.adding(sweep_overrides(seeds, grid, variant))
    sweep_runs, run = sweep_runs_of(target.pipeline, target.overrides), target.open()
    check_logs(sweep_runs[0], run.progress)
    if pool:
        from rlpipe.flows.members import run_on_pool

        outcomes = run_on_pool(run, sweep_runs, pool)
    else:
        outcomes = run_in_processes(sweep_runs, jobs, run.progress)
    result = conclude(run, sweep_runs, outcomes, promote)
    return Reply(result, *summary.of_sweep(result), status=1 if result.failures else 0)
