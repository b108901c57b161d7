"""A finished run as people see it: the HTML report, and plain data for other displays."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlpipe.data.drift import Drift
from rlpipe.policy.header import Label, read_header
from rlpipe.report.charts import Point
from rlpipe.report.page import FORMAT, kept
from rlpipe.report.run import HEADLINES, POLICY_OF, RunReport, Training
from rlpipe.serving.review import service_record
from rlpipe.stages.base import Run, TrainingResult
from rlpipe.stages.ingest import IngestResult
from rlpipe.stages.promote import PromotionResult
from rlpipe.stages.validate import ValidationResult
from rlpipe.store.documents import digest_of
from rlpipe.store.secrets import redact
from rlpipe.training.metrics import read_points


def write_report(run: Run, promotion: PromotionResult) -> Path:
    """The report as a file on this machine. The same run and verdict get the same file.

    It shows the trainings of those candidates that this store has.
    """
    validation = promotion.validation
    ingest, trained = IngestResult.of(validation.dataset), {}
    for stage, name in POLICY_OF.items():
        policy = validation.candidates.get(name)
        artifact = run.store.get(policy.origin) if policy and policy.origin else None
        # A policy that was given to start from counts as pretrained, whatever made it.
        if artifact and (artifact.manifest.stage == "pretrain") == (stage == "pretrain"):
            trained[stage] = TrainingResult.of(artifact)
    settings = redact(run.settings.as_json("store", "runtime", "loggers", "retrain", "sweep"))
    results = {"ingest": ingest, **trained, "validate": validation}
    lineage = [(stage, result.artifact.reference) for stage, result in results.items()]
    lineage += [(f"{name} sha256", each.content) for name, each in validation.candidates.items()]
    if simulator := validation.artifact.manifest.parents.get("simulator"):
        lineage.insert(1, ("fit", simulator))
    if rival := validation.artifact.manifest.inputs.get("champion"):
        lineage.append(("champion sha256", rival))
    record = service_record(run.settings, run.store)

    def write() -> str:
        return RunReport(
            name=run.settings.name,
            entry=promotion.entry,
            summary=validation,
            evidence=validation.evidence(),
            log=ingest,
            drift=_drift(run, validation),
            trainings=[_training(*each) for each in trained.items()],
            settings=settings,
            lineage=lineage,
            service=record,
        ).html()

    served = record and record.model_dump(mode="json")
    identity = digest_of([FORMAT, lineage, settings, promotion.reason, served])[:20]
    return kept(run.store, run.settings.name, f"run-{identity}", write)


def verdict_markdown(promotion: PromotionResult) -> str:
    checks = [
        f"- {'Passed' if check.passed else '**Failed**'}: {_inert(check.finding)}."
        for check in promotion.checks
    ]
    champion = "none" if promotion.version is None else f"version {promotion.version}"
    heading = f"## {HEADLINES[promotion.outcome]}"
    return "\n".join(
        [heading, "", _inert(promotion.reason), "", *checks, "", f"Champion: {champion}."]
    )


def score_rows(validation: ValidationResult) -> list[dict[str, Any]]:
    return [
        {
            "policy": name,
            "method": validation.method,
            "mean": score.mean,
            "low": score.low,
            "high": score.high,
            "iqm": score.iqm.mean,
            "worst_tenth": score.worst_tenth,
        }
        for name, score in validation.scores.items()
    ]


def _inert(text: str) -> str:
    """Markdown that shows as this very text, on one line."""
    return re.sub(r"([\\`*_\[\]<>&~|:@])", r"\\\1", " ".join(text.split()))


def _training(stage: str, result: TrainingResult) -> Training:
    manifest, metrics = result.artifact.manifest, read_points(result.artifact.path / "metrics.csv")
    named = manifest.settings[manifest.stage]["algorithm"]
    series: list[Sequence[Point]] = [result.curve, *metrics.values()]
    return Training(
        stage=stage,
        algorithm=read_header(result.policy, Label).algorithm if result.choice else named,
        choice=result.choice,
        steps=int(max((step for points in series for step, _ in points), default=0)),
        curve=result.curve,
        metrics=metrics,
        warnings=result.warnings,
        overrides=result.overrides,
    )


def _drift(run: Run, validation: ValidationResult) -> Drift | None:
    """From the data of the champion that was compared, if that is other data and still stored."""
    if validation.champion_version is None:
        return None
    reference = run.registry.read().version(validation.champion_version).dataset
    if reference == validation.dataset.reference or not (earlier := run.store.get(reference)):
        return None
    return run.kind.drift(validation.dataset.path, earlier.path)
