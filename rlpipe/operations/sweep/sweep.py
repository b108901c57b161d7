"""Carrying out a sweep's runs, reporting on them, and sending the winner to the gate."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from pydantic import BaseModel

from rlpipe.config.load import load_pipeline
from rlpipe.operations.run import turn
from rlpipe.operations.steps import recording
from rlpipe.operations.sweep import results
from rlpipe.operations.sweep.results import Outcome, PairedTest, Row
from rlpipe.operations.sweep.runs import SweepRun
from rlpipe.pipeline import judge, run_of, train
from rlpipe.progress import Progress, silent
from rlpipe.report.sweep import write_sweep_report
from rlpipe.stages.base import Run
from rlpipe.stages.ingest import ingest
from rlpipe.stages.promote import PromotionResult
from rlpipe.stages.validate import validate
from rlpipe.store.documents import digest_of
from rlpipe.text import as_csv

logger = logging.getLogger(__name__)


class SweepResult(BaseModel):
    rows: list[Row]
    members: list[Outcome]
    """Each run."""
    winner: str | None
    """The row with the highest interquartile mean, whether or not it wins clearly."""
    significant: bool
    """Whether it beats every other row in the test."""
    comparisons: list[PairedTest]
    conclusion: str
    promote: PromotionResult | None
    csv: str
    report: str

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.members if outcome.error]


def opened(sweep_run: SweepRun, progress: Progress = silent) -> Run:
    return run_of(load_pipeline(sweep_run.pipeline, sweep_run.overrides), progress)


def check_logs(sweep_run: SweepRun, progress: Progress) -> None:
    """Ingest before any run starts, so that a wrong log is one error and not one for each."""
    with recording(opened(sweep_run, progress), "sweep") as run:
        run.step("ingest", ingest)


def train_and_score(run: Run, label: str) -> Outcome:
    """One run of a sweep. The champion takes no part and no verdict is recorded."""
    with recording(run, "sweep") as run:
        dataset = run.step("ingest", ingest).artifact
        chain = train(run, dataset)
        scores = run.step("validate", partial(validate, purpose="sweep"), dataset, chain.candidates)
    return Outcome(
        label=label,
        seed=run.settings.seed,
        scores={name: score.mean for name, score in scores.scores.items()},
        weights={name: policy.content for name, policy in chain.candidates.items()},
        curves={name: stage.curve for name, stage in chain.trained.items() if stage.curve},
        reused=scores.reused,
    )


def conclude(
    run: Run, sweep_runs: Sequence[SweepRun], outcomes: Sequence[Outcome], promote: bool
) -> SweepResult:
    name, store = run.settings.name, run.store
    rows = results.rows_of(outcomes)
    winner = results.winner_of(rows)
    comparisons = results.compare(winner, rows) if winner else []
    conclusion = results.conclusion_of(winner, comparisons)
    records = results.flat_rows(rows, comparisons)
    key = f"{name}/sweeps/{digest_of(records)[:12]}.csv"
    store.write(key, as_csv([[*records[0]], *([*each.values()] for each in records)]))
    report = write_sweep_report(
        store,
        name,
        [asdict(row) for row in rows],
        winner.label if winner else None,
        conclusion,
        [asdict(comparison) for comparison in comparisons],
        [outcome.model_dump(exclude={"reused"}) for outcome in outcomes],
    )
    verdict = None
    if promote and winner:
        scores = winner.scores[winner.best].by_seed
        wanted = winner.label, max(scores, key=scores.__getitem__)
        (best,) = (each for each in sweep_runs if (each.label, each.seed) == wanted)
        verdict = _to_the_gate(run, best, winner.best)
    return SweepResult(
        rows=rows,
        members=list(outcomes),
        winner=winner.label if winner else None,
        significant=bool(comparisons) and all(each.significant for each in comparisons),
        comparisons=comparisons,
        conclusion=conclusion,
        promote=verdict,
        csv=str(store.local(key)),
        report=str(report),
    )


def _to_the_gate(run: Run, sweep_run: SweepRun, policy: str) -> PromotionResult:
    """The winner is judged afresh by the pipeline as it stands, whatever its variant set."""
    logger.info("The %s policy of %s goes before the gate.", policy, sweep_run.title)
    with turn(run), recording(run, "sweep") as run:
        own = replace(opened(sweep_run, run.progress), runner=run.runner)
        candidate = train(own, ingest(own).artifact).candidates[policy]
        dataset = run.step("ingest", ingest).artifact
        return judge(run, dataset, {policy: candidate})
