"""What a flow tells Prefect about its outcome, as events for automations."""

import logging
from typing import Any

from prefect.events import emit_event
from prefect.runtime import deployment

from rlpipe.errors import describe
from rlpipe.operations.experiments import newly_ended
from rlpipe.operations.service import ServiceCheck
from rlpipe.stages.base import Run
from rlpipe.stages.promote import PromotionResult
from rlpipe.store.secrets import redact

logger = logging.getLogger(__name__)

_LONGEST_REASON = 2000


def announce_verdict(name: str, verdict: PromotionResult) -> None:
    logger.info("%s", verdict.reason)
    if not verdict.reused:  # A verdict that was on record has had its event.
        scores = {policy: score.mean for policy, score in verdict.validation.scores.items()}
        kind = verdict.outcome.replace("_", "-")
        _emit(kind, name, verdict.reason, version=verdict.version, scores=scores)


def announce_alarm(name: str, check: ServiceCheck) -> None:
    facts = check.model_dump(include={"version", "verdict", "rolled_back"})
    _emit("service-worse", name, check.reason, **facts)


def announce_ends(run: Run) -> None:
    """Of probes and trials. The service never talks to Prefect, so the next flow run says so."""
    for ended in newly_ended(run):
        facts = ended.model_dump(include={"number", "verdict"})
        _emit(f"{ended.kind}-ended", run.settings.name, ended.reason, **facts)


def announce_failure(name: str | None, error: Exception) -> None:
    """`name` is None if the pipeline file itself was refused."""
    _emit("failed", name or deployment.name or "unknown", describe(error))


def _emit(kind: str, name: str, reason: str, **more: Any) -> None:
    resource = {"prefect.resource.id": f"rlpipe.pipeline.{name}", "prefect.resource.name": name}
    payload = {"reason": redact(reason)[:_LONGEST_REASON], **more}
    emit_event(f"rlpipe.{kind}", resource, payload=payload)
