"""The promote stage: a transaction on the registry that records a verdict and acts on it."""

import logging
import time
from contextlib import suppress

from pydantic import Field

from rlpipe.errors import InputError
from rlpipe.stages.base import Run, StageResult
from rlpipe.stages.contest import Contest, has_own_networks
from rlpipe.stages.validate import ValidationResult, validate_against
from rlpipe.store.documents import DamagedError
from rlpipe.store.registry import Registry
from rlpipe.store.registry_records import Check, Entry, Event, Experiment, Ledger, Verdict, Version
from rlpipe.text import change
from rlpipe.validation.gate.verdict import after_trial, judge

logger = logging.getLogger(__name__)


class PromotionResult(StageResult):
    """`path` is the pipeline's folder in the store. `reused`: the verdict was on record."""

    promoted: bool
    outcome: Event
    """`promoted`, `refused`, `held` or `awaiting_approval`."""
    reason: str
    version: int | None
    policy: str | None
    candidate: str
    candidate_id: str
    """What `promote --approve --candidate` takes."""
    checks: list[Check]
    unseen_failure_rate: float | None
    entry: Entry = Field(exclude=True, repr=False)
    validation: ValidationResult = Field(exclude=True, repr=False)
    """What the verdict rests on: the one given, unless the champion changed meanwhile."""


def promote(run: Run, validation: ValidationResult, approve: bool = False) -> PromotionResult:
    if own := validation.candidates[validation.candidate].own:
        raise InputError(
            f"Only a checkpoint can be stored and served as champion. With `finetune.from: "
            f"{own.name}`, `rlpipe run` copies that policy into one, and improves on it."
        )
    started, registry = time.monotonic(), run.registry
    contest = Contest(run, validation.dataset, validation.candidates)
    entry: Entry | None = None
    reused = False

    def record(ledger: Ledger) -> None:
        nonlocal entry, reused
        entry = _recorded(contest, validation, ledger) or _decide(
            contest, validation, ledger, approve
        )
        twin = entry and _on_record(entry, ledger)
        entry, reused = twin or entry, twin is not None
        if entry is not None and not reused:
            if entry.event == "promoted":
                ledger.versions.append(_version(run, validation, ledger))
            ledger.history.append(entry)

    while True:
        ledger = registry.change(record, validation.candidates[validation.candidate].path)
        champion = ledger.reigning
        if entry is not None:
            break
        logger.info("The champion changed since validation, so the new one is scored too.")
        validation = validate_against(contest, champion)
    assert entry.verdict is not None
    if champion and not (reused or champion.onnx):
        _keep_networks(run, champion)
    gain = validation.improvement
    if entry.event == "promoted" and gain and validation.trusted and gain.high < 0:
        logger.warning(
            "The champion's verdict stands, but it is clearly worse than the baseline (%s). "
            "`rlpipe rollback --to baseline` leaves no champion.",
            change(gain.mean),
        )
    return PromotionResult(
        path=registry.location,
        reused=reused,
        seconds=time.monotonic() - started,
        promoted=entry.event == "promoted",
        outcome=entry.event,
        reason=entry.reason,
        version=ledger.champion,
        policy=None if champion is None else str(registry.policy(champion)),
        candidate=validation.candidate,
        candidate_id=entry.verdict.candidate_id,
        checks=entry.verdict.checks,
        unseen_failure_rate=entry.verdict.unseen_failure_rate,
        entry=entry,
        validation=validation,
    )


def _keep_networks(run: Run, champion: Version) -> None:
    """Only its ONNX file holds the networks that a factory made, once that factory is edited."""
    registry = Registry(run.store, run.settings.name, run.kind.onnx)
    if has_own_networks(registry.policy(champion)):
        try:
            registry.change(lambda _: None)
        except InputError as error:
            logger.warning("The champion needs `network.factory` to stay as it is. %s", error)


def _verdict(contest: Contest, validation: ValidationResult) -> Verdict:
    return Verdict(
        candidate=validation.candidate,
        weights=validation.candidates[validation.candidate].content,
        validation=validation.artifact.reference,
        trial=contest.identity,
        terms=contest.terms,
        against=validation.champion_version,
    )


def _decisive_trial(ledger: Ledger, verdict: Verdict) -> Experiment | None:
    trial = ledger.trial_of(verdict.weights)
    return trial if trial and trial.verdict in ("better", "worse") else None


def _recorded(contest: Contest, validation: ValidationResult, ledger: Ledger) -> Entry | None:
    """The verdict that follows from the history alone, if one does."""
    verdict = _verdict(contest, validation)

    def refusal(because: str) -> Entry:
        reason = f"The {verdict.candidate} policy is not promoted, as {because}."
        return Entry(event="refused", reason=reason, champion=ledger.champion, verdict=verdict)

    trial = _decisive_trial(ledger, verdict)
    standing = (
        (entry, past)
        for entry, past in ledger.verdicts()
        if past.weights == verdict.weights and ledger.stands(entry) and contest.same_terms(past)
        if trial is None or past.knows(trial) or entry.event == "promoted"
    )
    earlier = next(standing, None)
    own = [version for version in ledger.versions if version.weights == verdict.weights]
    if any(version.number == ledger.champion for version in own):
        if earlier and earlier[0].event == "promoted" and earlier[1].trial == verdict.trial:
            return earlier[0]
        return refusal(f"it is the champion already (version {ledger.champion})")
    for version in own:
        if version.rolled_back:
            return refusal(f"these weights were version {version.number}, which was rolled back")
    if earlier and earlier[0].event == "promoted":
        return refusal(f"it was version {earlier[0].champion}, which has since been replaced")
    return earlier[0] if earlier else None


def _decide(
    contest: Contest, validation: ValidationResult, ledger: Ledger, approve: bool
) -> Entry | None:
    """A new verdict, or None if the champion that was compared is the champion no longer."""
    if validation.champion_version != ledger.champion:
        return None
    gate, evidence = contest.run.settings.gate, validation.evidence()
    judgement = judge(evidence, gate, contest.floors)
    verdict = _verdict(contest, validation)
    if trial := _decisive_trial(ledger, verdict):
        judgement = after_trial(judgement, trial)
    verdict.checks, because = judgement.checks, judgement.because
    if judgement.passed and judgement.unproven:
        because += f", but {judgement.unproven}"
        finding = f"{judgement.unproven}, so it needs a person's approval"
        verdict.checks.append(Check(name="approval", passed=approve, finding=finding))
    event: Event
    if not judgement.passed:
        event, state = "refused", "is not promoted"
    elif ledger.hold is not None:
        event, state = "held", "waits for the hold on promotions to be released"
    elif judgement.unproven and not approve:
        command = f"rlpipe promote PIPELINE --approve --candidate {verdict.candidate_id}"
        event, state = "awaiting_approval", f"waits for `{command}`"
    else:
        event, state = "promoted", f"is promoted to version {len(ledger.versions) + 1}"
    verdict.final = event in ("promoted", "refused")
    verdict.unseen_failure_rate = judgement.unseen_failure_rate
    return Entry(
        event=event,
        reason=" ".join([f"The {verdict.candidate} policy {state}: {because}.", *judgement.advice]),
        champion=len(ledger.versions) + 1 if event == "promoted" else ledger.champion,
        verdict=verdict,
    )


def _on_record(entry: Entry, ledger: Ledger) -> Entry | None:
    same = (past for past in ledger.history if past.verdict == entry.verdict)
    return next((past for past in same if past.reason == entry.reason), None)


def _version(run: Run, validation: ValidationResult, ledger: Ledger) -> Version:
    policy = validation.candidates[validation.candidate]
    ancestors = [each for each in (policy.origin, validation.dataset.reference) if each]
    for reference in ancestors:  # It grows, until every parent is in it.
        with suppress(DamagedError):  # Its own ancestors are then unknown.
            if manifest := run.store.manifest(reference):
                ancestors += [each for each in manifest.parents.values() if each not in ancestors]
    return Version(
        number=len(ledger.versions) + 1,
        candidate=validation.candidate,
        weights=policy.content,
        replaces=ledger.champion,
        method=validation.method,
        score=validation.scores[validation.candidate].mean,
        improvement=gain.model_dump()
        if (gain := validation.improvement) and validation.trusted
        else None,
        task=run.kind.task(),
        holdout=run.settings.holdout,
        origin=policy.origin,
        dataset=validation.dataset.reference,
        lineage=[validation.artifact.reference, *ancestors],
    )
