"""`sweep`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators
from rich.console import RenderableType

from rlpipe.cli.options import Json, Overrides, Pipeline, open_run
from rlpipe.cli.reply import Reply, reply, table
from rlpipe.errors import InputError
from rlpipe.operations.sweep.runs import sweep_overrides, sweep_runs_of

if TYPE_CHECKING:
    from rlpipe.operations.sweep.results import OverSeeds
    from rlpipe.operations.sweep.sweep import SweepResult

Count = Annotated[int | None, Parameter(validator=validators.Number(gt=0))]
Repeated = Annotated[Sequence[str], Parameter(show_default=False, json_list=False)]


def sweep(
    pipeline: Pipeline,
    *,
    seeds: Annotated[Count, Parameter(help="How many seeds. Default: sweep.seeds.")] = None,
    grid: Annotated[Repeated, Parameter(help="Values to try: dotted.key=a,b. Repeatable.")] = (),
    variant: Annotated[
        Repeated, Parameter(help="Settings that go together: 'name={key: value}'. Repeatable.")
    ] = (),
    jobs: Annotated[Count, Parameter(help="Runs at once. Default: one for each core.")] = None,
    pool: Annotated[str | None, Parameter(help="Send the runs to this Prefect work pool.")] = None,
    promote: Annotated[
        bool,
        Parameter(help="Validate the winner afresh and send it to the gate.", show_default=False),
    ] = False,
    overrides: Overrides = (),
    json: Json = False,
) -> Reply:
    if pool and jobs:
        raise InputError("--jobs is for this machine. With --pool, the workers set the limit.")
    overrides = [*overrides, *sweep_overrides(seeds, grid, variant)]
    sweep_runs, run = sweep_runs_of(pipeline, overrides), open_run(pipeline, overrides)

    from rlpipe.operations.sweep.parallel import run_in_processes
    from rlpipe.operations.sweep.sweep import check_logs, conclude

    check_logs(sweep_runs[0], run.progress)
    if pool:
        from rlpipe.flows.members import run_on_pool

        outcomes = run_on_pool(run, sweep_runs, pool)
    else:
        outcomes = run_in_processes(sweep_runs, jobs, run.progress)
    result = conclude(run, sweep_runs, outcomes, promote)
    return reply(json, result, *_summary(result), status=1 if result.failures else 0)


def _summary(result: "SweepResult") -> list[RenderableType]:
    from rlpipe.cli import summary
    from rlpipe.operations.sweep.results import POLICIES
    from rlpipe.validation.formatting import number

    def cell(score: "OverSeeds | None") -> str | None:
        if score is None:
            return None
        interval = f" ({summary.span(score.low, score.high)})" if len(score.values) > 1 else ""
        return number(score.iqm) + interval

    names = [name for name in POLICIES if any(name in row.scores for row in result.rows)]
    rows = [
        (
            row.label,
            f"{row.seeds - row.failed} of {row.seeds}",
            *(cell(row.scores.get(name)) for name in names),
        )
        for row in result.rows
    ]
    seeds = [
        (row.label, name, "; ".join(f"{n}: {number(value)}" for n, value in score.by_seed.items()))
        for row in result.rows
        for name, score in row.scores.items()
    ]
    return [
        "Interquartile mean of the return over seeds, with its 95% interval:",
        table(["settings", "seeds", *names], rows),
        "",
        table(["settings", "policy", "each seed's score"], seeds),
        "",
        *_test(result),
        *(f"Failed: {each.label}, seed {each.seed}: {each.error}" for each in result.failures),
        result.conclusion,
        *(summary.of_promotion(result.promote) if result.promote else []),
        f"CSV: {result.csv}",
        f"Report: {result.report}",
    ]


def _test(result: "SweepResult") -> list[RenderableType]:
    from rlpipe.cli import summary
    from rlpipe.validation.formatting import number

    rows = [
        (each.label, each.policy, "too few seeds", None, None)
        if each.lead is None or each.low is None or each.high is None
        else (
            each.label,
            each.policy,
            number(each.lead),
            summary.span(each.low, each.high),
            f"{each.p_value:.2g}",
        )
        for each in result.comparisons
    ]
    title = f"The lead of {result.winner} on the same seeds, by a paired t-test:"
    return [title, table(["over", "policy", "lead", "95% interval", "p"], rows), ""] if rows else []
