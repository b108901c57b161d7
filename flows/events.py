"""What a flow tells Prefect about its outcome: events for automations, artifacts for people."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.events import emit_event
from prefect.runtime import deployment

from rlpipe.operations.service import ServiceCheck
from rlpipe.operations.sweep.results import flat_rows
from rlpipe.operations.sweep.sweep import SweepResult, describe
from rlpipe.stages.promote import PromotionResult
from rlpipe.stages.report import score_rows, verdict_markdown
from rlpipe.store.secrets import redact

logger = logging.getLogger(__name__)

_LONGEST_REASON = 2000


def announce_verdict(name: str, verdict: PromotionResult | None) -> None:
    if verdict is None:
        return
    logger.info("%s", verdict.reason)
    if not verdict.reused:  # A verdict that was on record has had its event.
        scores = {policy: score.mean for policy, score in verdict.validation.scores.items()}
        kind = verdict.outcome.replace("_", "-")
        _emit(kind, name, verdict.reason, version=verdict.version, scores=scores)
    with _harmless():
        create_markdown_artifact(verdict_markdown(verdict), description=f"Verdict for {name}")
        create_table_artifact(score_rows(verdict.validation), description=f"Scores for {name}")


def announce_sweep(name: str, result: SweepResult) -> None:
    logger.info("%s Report: %s", result.conclusion, result.report)
    with _harmless():
        records = flat_rows(result.rows, result.comparisons)
        create_table_artifact(records, description=f"Sweep of {name}")
    announce_verdict(name, result.promote)


def announce_alarm(name: str, check: ServiceCheck) -> None:
    facts = check.model_dump(include={"version", "verdict", "rolled_back"})
    _emit("service-worse", name, check.reason, **facts)


def announce_failure(name: str | None, error: Exception) -> None:
    """`name` is None if the pipeline file itself was refused."""
    _emit("failed", name or deployment.name or "unknown", describe(error))


def _emit(kind: str, name: str, reason: str, **more: Any) -> None:
    resource = {"prefect.resource.id": f"rlpipe.pipeline.{name}", "prefect.resource.name": name}
    payload = {"reason": redact(reason)[:_LONGEST_REASON], **more}
    emit_event(f"rlpipe.{kind}", resource, payload=payload)


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("The result is in the store, but Prefect did not take it: %s", error)
