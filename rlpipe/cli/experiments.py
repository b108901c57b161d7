"""The commands that go online on the real plant: `probe` and `trial`."""

from datetime import timedelta
from typing import Annotated, Any

from cyclopts import Parameter

from rlpipe.cli.options import Target
from rlpipe.cli.reply import Reply, table
from rlpipe.errors import InputError
from rlpipe.operations import experiments
from rlpipe.operations.steps import recording
from rlpipe.serving.experiments.probe import ProbePlan
from rlpipe.serving.review import probe_record
from rlpipe.stages.base import Run
from rlpipe.text import as_csv, duration, number, percent

Start = Annotated[bool, Parameter(help="Have the service carry it out.")]
Stop = Annotated[bool, Parameter(help="End it now.")]
_ROWS_SHOWN = 8
_SERVICE = "`rlpipe host` or `rlpipe connect --write` carries it out."


def probe(target: Target, *, start: Start = False, stop: Stop = False) -> Reply:
    if start and stop:
        raise InputError("Give either --start or --stop.")
    run = target.open()
    if stop:
        reason = experiments.stop(run, "probe").reason
        return Reply({"running": False, "reason": reason}, reason)
    with recording(run, "probe") as run:
        plan = experiments.start_probe(run)[1] if start else experiments.plan_probe(run)
    last = probe_record(run.registry, run.registry.read())
    running = bool(last and last.running)
    reason = last.reason if last else "No probe has run yet."
    data, parts = _described(run, plan)
    following = _SERVICE if running else "`rlpipe probe PIPELINE --start` starts this one."
    return Reply({"running": running, "reason": reason, **data}, *parts, reason, following)


def _described(run: "Run", plan: "ProbePlan") -> tuple[dict[str, Any], list[Any]]:
    header = ["step", "after", "action", "move by", "offset"]
    rows: list[list[Any]] = [
        [step, str(timedelta(seconds=step * plan.period)) if plan.period else None, *move]
        for step, *move in plan.moves()
    ]
    run.store.write(key := f"{run.settings.name}/reports/probe.csv", as_csv([header, *rows]))
    sheet, money = run.store.local(key), getattr(run.settings, "service").money  # noqa: B009
    actions = {n: {"size": t.size, "moves": len(t.starts)} for n, t in plan.actions.items()}
    data = plan.model_dump(include={"steps", "period", "excursions", "cost"})
    cost = "The reward formula cannot tell its cost."
    if plan.cost is not None:
        amount = f"{plan.cost * (money.per_reward if money else 1):.2g}"
        cost = f"It costs about {number(float(amount))} {money.currency if money else 'in reward'}"
        share = plan.usual_reward and percent(round(plan.cost / abs(plan.usual_reward), 2))
        cost += f", or {share} of the usual for that time." if share else "."
    parts = [
        f"Test steps on top of the controller in charge, for {duration(plan.steps, plan.period)}:",
        table(
            ["action", "size", "moves"],
            [(name, f"±{number(each['size'])}", each["moves"]) for name, each in actions.items()],
        ),
        "",
        table(
            ["reading", "usual", "expected excursion"],
            [
                (name, f"{number(usual.low)} to {number(usual.high)}", f"±{excursion:.2g}")
                for name, usual in plan.readings.items()
                if (excursion := plan.excursions[name])
            ],
        ),
        cost,
        "",
        "By hand, move the output at these times, and leave the controller in automatic:",
        table(header, rows[:_ROWS_SHOWN]),
        f"All {len(rows):,} moves: {sheet}",
        "",
    ]
    return data | {"actions": actions, "sheet": sheet}, parts


def trial(
    target: Target,
    *,
    start: Start = False,
    stop: Stop = False,
    candidate: Annotated[
        str | None, Parameter(help="Its ID. Default: the newest that waits for approval.")
    ] = None,
) -> Reply:
    if start == stop:
        raise InputError("Give either --start or --stop. `rlpipe review` says how a trial stands.")
    run = target.open()
    if stop:
        record = experiments.stop(run, "trial")
        return Reply(record.model_dump(include={"running", "verdict", "reason"}), record.reason)
    record, plan = experiments.start_trial(run, candidate)
    data = plan.model_dump(include={"steps", "period", "block", "washout", "promised"})
    data |= {"running": True, "candidate_id": (record.weights or "")[:12], "reason": record.reason}
    return Reply(data, record.reason, _SERVICE)
