"""The few lines that close a command."""

from collections.abc import Mapping

from rich.console import RenderableType

from rlpipe.cli.reply import table
from rlpipe.operations.run import Planned
from rlpipe.operations.sweep.results import OverSeeds, PairedTest
from rlpipe.operations.sweep.sweep import SweepResult
from rlpipe.pipeline import POLICIES, RunResult
from rlpipe.stages.base import StageResult, TrainingResult
from rlpipe.stages.fit import FitResult
from rlpipe.stages.ingest import IngestResult
from rlpipe.stages.promote import PromotionResult
from rlpipe.stages.validate import ValidationResult
from rlpipe.text import change, count, number


def of_run(result: RunResult) -> list[RenderableType]:
    stages = [
        f"{name} {_spent(stage)}"
        for name, stage in vars(result).items()
        if isinstance(stage, StageResult) and name != "promote"
    ]
    parts: list[RenderableType] = [f"Stages: {', '.join(stages)}", ""]
    if result.validate:
        parts += [*of_validation(result.validate, result.ingest), ""]
    if result.promote:
        parts += of_promotion(result.promote)
    elif result.validate:
        parts += ["These are the selection round's cases. The gate would test on others."]
    elif trained := result.finetune or result.rehearse or result.pretrain:
        parts += of_training(trained)
    return [*parts, f"Report: {result.report}"] if result.report else parts


def of_ingest(result: IngestResult) -> list[RenderableType]:
    mean = "unknown" if result.mean_return is None else number(result.mean_return)
    return [
        f"{result.episodes:,} episodes, {result.transitions:,} transitions, mean return {mean} "
        f"({_spent(result)})",
        f"Dataset: {result.path}",
    ]


def of_fit(result: FitResult) -> list[RenderableType]:
    header, *rows = result.table()
    seen = f"The policy will see {count(result.history, 'step')} ({_spent(result)})"
    return [table(header, rows), seen, f"Simulator: {result.path}"]


def of_training(result: TrainingResult) -> list[RenderableType]:
    last = f", last return {number(result.curve[-1][1])}" if result.curve else ""
    chosen = [f"Chose {result.choice}."] if result.choice else []
    spent = f"{result.updates:,} updates{last} ({_spent(result)})"
    return [*chosen, spent, f"Policy: {result.policy}"]


def of_validation(
    result: ValidationResult, log: IngestResult | None = None
) -> list[RenderableType]:
    rows = [
        (name, number(score.mean), span(score.low, score.high))
        for name, score in result.scores.items()
    ]
    if own := result.compared:
        over = f"first {result.compared_steps:,} steps"
        rows[-1] = (f"baseline, {over}", *rows[-1][1:])
        rows.append((f"{result.candidate}, {over}", number(own.mean), span(own.low, own.high)))
    if "baseline" not in result.scores:
        if result.log:  # Estimates are discounted, so the log's plain return would mislead.
            rows.insert(0, ("log", number(result.log.mean), span(result.log.low, result.log.high)))
        elif log and log.mean_return is not None and result.method == "rollout":
            rows.insert(0, ("log", number(log.mean_return), ""))
    measures = {"rollout": "mean return", "fqe": "estimated discounted return"}
    parts: list[RenderableType] = [
        table(["policy", measures.get(result.method, "estimated return"), "95% interval"], rows)
    ]
    if (gain := result.improvement) is None:
        return parts
    trust = "" if result.trusted else ", which is not trusted"
    interval = f"{change(gain.low)} to {change(gain.high)}"
    parts.append(f"Against the baseline: {change(gain.mean)} ({interval}){trust}")
    if borne := result.margins:
        parts.append(
            f"It bears {borne.gain:g} times the gain and {borne.delay:g} times the dead time."
        )
    return parts + [
        f"PID for {loop.action}: gain {number(loop.ideal.gain)}, integral time "
        f"{number(loop.ideal.integral_time)} and derivative time "
        f"{number(loop.ideal.derivative_time)} {loop.time_unit}"
        + "".join(f", {number(gain)} times {load}" for load, gain in loop.feed_forward.items())
        for loop in (result.pid.loops if result.pid else ())
    ]


def of_promotion(result: PromotionResult) -> list[RenderableType]:
    verdict = f"On record: {result.reason}" if result.reused else result.reason
    if result.policy is None:
        return [verdict, "There is no champion."]
    return [verdict, f"Champion: version {result.version}, {result.policy}"]


def of_sweep(result: SweepResult) -> list[RenderableType]:
    def cell(score: OverSeeds) -> str:
        interval = f" ({span(score.low, score.high)})" if len(score.values) > 1 else ""
        return number(score.iqm) + interval

    def test(each: PairedTest) -> list[str]:
        if each.lead is None or each.low is None or each.high is None:
            return ["too few seeds"]
        return [number(each.lead), span(each.low, each.high), f"{each.p_value:.2g}"]

    names = [name for name in POLICIES if any(name in row.scores for row in result.rows)]
    rows, seeds = [], []
    for row in result.rows:
        cells = [cell(row.scores[name]) if name in row.scores else None for name in names]
        rows.append([row.label, f"{row.seeds - row.failed} of {row.seeds}", *cells])
        for name, score in row.scores.items():
            scores = (f"{seed}: {number(value)}" for seed, value in score.by_seed.items())
            seeds.append([row.label, name, "; ".join(scores)])
    parts: list[RenderableType] = [
        "Interquartile mean of the return over seeds, with its 95% interval:",
        table(["settings", "seeds", *names], rows),
        "",
        table(["settings", "policy", "each seed's score"], seeds),
        "",
    ]
    if tests := [[each.label, each.policy, *test(each)] for each in result.comparisons]:
        parts.append(f"The improvement of {result.winner} on the same seeds, by a paired t-test:")
        parts += [table(["over", "policy", "improvement", "95% interval", "p"], tests), ""]
    parts += [f"Failed: {each.label}, seed {each.seed}: {each.error}" for each in result.failures]
    parts += [result.conclusion, *(of_promotion(result.promote) if result.promote else [])]
    return [*parts, f"CSV: {result.csv}", f"Report: {result.report}"]


def of_plan(stages: Mapping[str, Planned | None], total: int | None) -> list[RenderableType]:
    def steps(count: int | None) -> str:
        return "unknown, as episodes have no limit" if count is None else f"{count:,}"

    rows = [
        (name, "reused" if stage.reused else "would run", steps(stage.simulator_steps))
        if stage
        else (name, "skipped", "0")
        for name, stage in stages.items()
    ]
    return [table(["stage", "", "simulator steps, at most"], [*rows, ("total", "", steps(total))])]


def span(low: float, high: float) -> str:
    return f"{number(low)} to {number(high)}"


def _spent(stage: StageResult) -> str:
    return "reused" if stage.reused else f"{stage.seconds:.1f} s"
