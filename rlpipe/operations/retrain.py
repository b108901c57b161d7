"""One tick of a schedule: a run, if there is anything new to learn from."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rlpipe.errors import NoLogsError, StoppedError
from rlpipe.ingest.sources import find_sources
from rlpipe.operations.retrain_state import (
    RetrainInputs,
    RetrainState,
    keep,
    new_transitions,
    recall,
    remember,
    terms_of,
)
from rlpipe.operations.run import lock_of
from rlpipe.operations.service import ServiceCheck, check_service
from rlpipe.operations.single import promote_winner
from rlpipe.operations.steps import may_pass, recording
from rlpipe.pipeline import STAGES, RunResult, after_ingest
from rlpipe.stages.base import Run
from rlpipe.stages.ingest import IngestResult, ingest

logger = logging.getLogger(__name__)

MOST_ATTEMPTS = 3
"""At one retraining. After that, newer logs get their turn."""


@dataclass(frozen=True)
class RetrainResult(RunResult):
    retrained: bool = False
    reason: str = ""
    service: ServiceCheck | None = None


def retrain(run: Run, on_alarm: Callable[[ServiceCheck], None] | None = None) -> RetrainResult:
    """`on_alarm` hears of a champion that does badly in service before training can fail."""
    with run.store.try_lock(lock_of(run)) as ours:
        if not ours:
            return RetrainResult(
                reason=f"Skipped: another run of {run.settings.name} is under way."
            )
        with recording(run, "retrain") as run:
            run.registry.repair()
            promote_winner(run)
            service = check_service(run)
            if service and service.alarm and on_alarm:
                on_alarm(service)
            return replace(_tick(run), service=service)


def _tick(run: Run) -> RetrainResult:
    state, terms = recall(run), terms_of(run)
    if state.begun and (dataset := _interrupted(run, state, terms)):
        inputs, reason = state.begun, "An interrupted run goes on from its checkpoint."
    else:
        state.attempts = 0
        logs = run.step("ingest", _settled_logs)
        if logs is None:
            return RetrainResult(reason="Nothing new: no finished log is there yet.")
        due, reason = _is_due(run, state, terms, logs)
        if not due:
            return RetrainResult(ingest=logs, reason=reason)
        dataset = _with_experience(run, state, logs)
        inputs = RetrainInputs(
            logs=logs.artifact.reference, dataset=dataset.artifact.reference, terms=terms
        )
    logger.info("%s", reason)
    state.begun, state.attempts = inputs, state.attempts + 1
    keep(run, state)
    try:
        result = after_ingest(run, dataset)
    except Exception as error:
        if not (isinstance(error, StoppedError) or may_pass(error, run.settings)):
            state.begun = None
            keep(run, state)
        raise
    remember(run, inputs, result)
    stages = [*(getattr(result, stage.name) for stage in STAGES), result.promote]
    if all(stage.reused for stage in stages if stage):
        return RetrainResult(**vars(result), reason="Nothing new: every stage was in the store.")
    return RetrainResult(**vars(result), retrained=True, reason=reason)


def _interrupted(run: Run, state: RetrainState, terms: str) -> IngestResult | None:
    """The dataset of a retraining that was cut short. Its checkpoints fit no newer one."""
    if state.begun is None or state.begun.terms != terms or state.attempts >= MOST_ATTEMPTS:
        return None
    artifact = run.store.get(state.begun.dataset)
    return IngestResult.of(artifact) if artifact else None


def _settled_logs(run: Run) -> IngestResult | None:
    try:
        return ingest(run, settled_only=True)
    except NoLogsError as error:
        # This raises if there is no log at all: a typo or a lost mount must not pass as quiet.
        find_sources(run.settings.log, Path(run.store.location))
        logger.info("%s", error)
        return None


def _is_due(run: Run, state: RetrainState, terms: str, logs: IngestResult) -> tuple[bool, str]:
    last, least = state.finished, run.settings.retrain.min_new_transitions
    if last is None and run.settings.data is None:
        return True, "Nothing has been learned yet."
    if last and last.terms != terms:
        return True, "The settings changed since the last run."
    new = new_transitions(run, logs.artifact, run.store.get(last.logs) if last else None)
    if new == 0:
        return False, "Nothing new: no new data and no changed setting since the last run."
    if new < least:
        return False, f"Too little is new: {new:,} transitions, and {least:,} are asked for."
    return True, f"{new:,} transitions are new." if new > 1 else "1 transition is new."


def _with_experience(run: Run, state: RetrainState, logs: IngestResult) -> IngestResult:
    wanted = run.settings.retrain.keep_experience
    folders: list[Path] = []
    for reference in state.experience[-wanted:] if wanted else []:
        if artifact := run.store.get(reference):
            folders.append(artifact.path / run.kind.frames_log)
        else:
            logger.warning("The experience in %s is gone from the store.", reference)
    if not folders:
        return logs
    return run.step("ingest", partial(ingest, settled_only=True, experience=folders))
