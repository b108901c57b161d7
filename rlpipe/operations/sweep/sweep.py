"""Running a sweep's members, comparing them, and sending the winner to the gate."""

import csv
import io
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import BaseModel

from rlpipe.config.load import load_pipeline
from rlpipe.errors import RlpipeError, StoppedError
from rlpipe.operations.run import turn
from rlpipe.operations.steps import recording
from rlpipe.operations.sweep.runs import SweepRun
from rlpipe.pipeline import Step, directly, judge, run_of, train
from rlpipe.progress import Progress, silent
from rlpipe.report.sweep import write_sweep_report
from rlpipe.stages.base import Run
from rlpipe.stages.ingest import ingest
from rlpipe.stages.promote import PromotionResult
from rlpipe.stages.validate import validate
from rlpipe.store.documents import Document, digest_of
from rlpipe.store.secrets import redact
from rlpipe.validation.statistics import iqm_interval

logger = logging.getLogger(__name__)

POLICIES = ("pretrained", "finetuned")


class Outcome(Document):
    """What became of one member."""

    label: str
    seed: int
    scores: dict[str, float] = {}
    weights: dict[str, str] = {}
    """The SHA-256 of each policy."""
    reused: bool = False
    error: str | None = None

    @classmethod
    def failed(cls, member: SweepRun, error: str) -> "Outcome":
        return cls(label=member.label, seed=member.seed, error=redact(error))


@dataclass(frozen=True)
class OverSeeds:
    iqm: float
    low: float
    high: float
    values: list[float]


@dataclass(frozen=True)
class Row:
    label: str
    seeds: int
    failed: int
    pretrained: OverSeeds | None
    finetuned: OverSeeds | None


class SweepResult(BaseModel):
    rows: list[Row]
    members: list[Outcome]
    winner: str | None
    promote: PromotionResult | None
    csv: str
    report: str

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.members if outcome.error]


def run_of_member(member: SweepRun, progress: Progress = silent) -> Run:
    return run_of(load_pipeline(member.pipeline, member.overrides), progress)


def check_logs(member: SweepRun, progress: Progress) -> None:
    """Ingest before any member starts, so that a wrong log is one error and not one for each."""
    run = run_of_member(member, progress)
    with recording(run, "sweep") as step:
        step("ingest", lambda: ingest(run))


def play_member(run: Run, label: str, step: Step = directly) -> Outcome:
    """Train and score one member. The champion takes no part and no verdict is recorded."""
    with recording(run, "sweep", step) as step:
        dataset = step("ingest", lambda: ingest(run)).artifact
        candidates = train(run, dataset, step).candidates
        scores = step("validate", lambda: validate(run, dataset, candidates, purpose="sweep"))
    return Outcome(
        label=label,
        seed=run.settings.seed,
        scores={name: score.mean for name, score in scores.scores.items()},
        weights={name: policy.content for name, policy in candidates.items()},
        reused=scores.reused,
    )


def attempt(member: SweepRun, progress: Progress = silent) -> Outcome:
    """A member's failure is its outcome, so that it loses no other member."""
    try:
        return play_member(run_of_member(member, progress), member.label)
    except StoppedError:
        raise
    except Exception as error:
        return Outcome.failed(member, describe(error))


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, RlpipeError) else f"{type(error).__name__}: {error}"


def conclude(
    run: Run,
    members: Sequence[SweepRun],
    outcomes: Sequence[Outcome],
    promote: bool,
    step: Step = directly,
) -> SweepResult:
    labels = dict.fromkeys(member.label for member in members)
    rows = [_row(label, [each for each in outcomes if each.label == label]) for label in labels]
    cells = [(row, name) for row in rows for name in POLICIES if getattr(row, name)]
    best = max(cells, key=lambda cell: getattr(*cell).iqm, default=None)
    winner = best[0].label if best else None
    name, store = run.settings.name, run.store
    key = f"{name}/sweeps/{digest_of([asdict(row) for row in rows])[:12]}.csv"
    store.write(key, _as_csv(rows))
    report = write_sweep_report(store, name, [asdict(row) for row in rows], winner)
    verdict = None
    if promote and best:
        policy = best[1]
        rivals = [
            (outcome.scores[policy], member)
            for member, outcome in zip(members, outcomes, strict=True)
            if outcome.label == winner and policy in outcome.scores
        ]
        verdict = _to_the_gate(run, max(rivals, key=lambda rival: rival[0])[1], policy, step)
    return SweepResult(
        rows=rows,
        members=list(outcomes),
        winner=winner,
        promote=verdict,
        csv=str(store.local(key)),
        report=str(report),
    )


def flat_rows(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return [
        {"settings": row.label, "seeds": row.seeds, "failed": row.failed}
        | {
            f"{name}_{figure}": getattr(getattr(row, name), figure, None)
            for name in POLICIES
            for figure in ("iqm", "low", "high")
        }
        for row in rows
    ]


def _row(label: str, outcomes: Sequence[Outcome]) -> Row:
    def over_seeds(name: str) -> OverSeeds | None:
        values = [outcome.scores[name] for outcome in outcomes if name in outcome.scores]
        if not values:
            return None
        interval = iqm_interval(values)
        return OverSeeds(interval.mean, interval.low, interval.high, values)

    failed = sum(outcome.error is not None for outcome in outcomes)
    return Row(label, len(outcomes), failed, *map(over_seeds, POLICIES))


def _to_the_gate(run: Run, member: SweepRun, policy: str, step: Step) -> PromotionResult:
    """The winner is measured again on fresh seeds, under the pipeline's own terms, not its own."""
    logger.info("The %s policy of %s goes before the gate.", policy, member.title)
    own = run_of_member(member, run.progress)
    terms = {key: getattr(run.settings, key) for key in ("env", "validation", "gate", "export")}
    gate = replace(own, settings=own.settings.model_copy(update=terms))
    with turn(run), recording(gate, "sweep", step) as step:
        dataset = step("ingest", lambda: ingest(own)).artifact
        candidate = train(own, dataset, step).candidates[policy]
        return judge(gate, dataset, {policy: candidate}, step)


def _as_csv(rows: Sequence[Row]) -> bytes:
    records, text = flat_rows(rows), io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    for row, record in zip(rows, records, strict=True):
        # A spreadsheet would run such a label as a formula.
        is_formula = row.label.startswith(("=", "+", "-", "@"))
        writer.writerow(record | {"settings": f"'{row.label}" if is_formula else row.label})
    return text.getvalue().encode()
