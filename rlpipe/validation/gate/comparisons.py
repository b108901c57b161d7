"""The gate's checks of the candidate against the baseline and the champion."""

from collections.abc import Iterator
from statistics import fmean

from rlpipe.config.validation import GateSettings
from rlpipe.store.registry_records import Check
from rlpipe.text import count, number, percent
from rlpipe.validation import statistics
from rlpipe.validation.evidence import BASELINE, CHAMPION, FEW, Evidence, Round, Sample


def against_champion(evidence: Evidence, gate: GateSettings) -> list[Check]:
    return list(_better(evidence, CHAMPION, gate)) if CHAMPION in evidence.test else []


def against_baseline(evidence: Evidence, gate: GateSettings) -> list[Check]:
    if (theirs := evidence.baseline_mean) is None:
        return []
    worse = shown_worse(evidence, evidence.candidate, gate)
    if not worse and _must_beat_baseline(evidence, gate) and not why_incomparable(evidence, gate):
        return list(_better(evidence, BASELINE, gate))
    own = fmean(evidence.test[evidence.candidate].comparable)
    finding = (
        f"it is {'' if worse else 'not '}clearly worse than {_named(evidence, BASELINE)}, with "
        f"{number(own, theirs)} against {number(theirs, own)}"
    )
    return [Check(name=BASELINE, passed=not worse, finding=finding)]


def why_incomparable(evidence: Evidence, gate: GateSettings) -> str | None:
    """Why the log, which the candidate must beat, cannot tell whether it does."""
    if evidence.log is None or not _must_beat_baseline(evidence, gate):
        return None
    logged = len(evidence.log.returns)
    if logged and logged < FEW and not shown_better(evidence, gate):
        return f"the log has only {count(logged, 'whole episode')}"
    return evidence.log.incomparable


def shown_worse(evidence: Evidence, policy: str, gate: GateSettings) -> bool:
    """Whether the two-sided interval of its difference from the baseline lies below zero."""
    if evidence.baseline_mean is None:
        return False
    return _below_zero(evidence.gains(evidence.test, policy, BASELINE), (1 + gate.confidence) / 2)


def shown_better(evidence: Evidence, gate: GateSettings) -> bool:
    checks = _better(evidence, BASELINE, gate)
    return evidence.baseline_mean is not None and all(check.passed for check in checks)


def no_regression(evidence: Evidence, scores: Round, confidence: float) -> Iterator[Check]:
    for rival, name in ((BASELINE, BASELINE), (CHAMPION, "regression")):
        if rival in scores:
            gains = evidence.gains(scores, evidence.candidate, rival)
            finding = f"it is not shown to be worse than the {rival}"
            if worse := _below_zero(gains, confidence):
                finding = f"it is worse than the {rival} by {number(-fmean(gains.values))}"
            yield Check(name=name, passed=not worse, finding=finding)


def _must_beat_baseline(evidence: Evidence, gate: GateSettings) -> bool:
    """A champion is what runs today, and the log beside it may well be its own."""
    if gate.must_beat_baseline is None:
        return not (evidence.log and CHAMPION in evidence.test)
    return gate.must_beat_baseline


def _below_zero(gains: Sample, confidence: float) -> bool:
    losses = Sample(values=[-gain for gain in gains.values], error=gains.error)
    return len(losses.values) > 1 and statistics.t_lower_bound(losses, confidence) > 0


def _named(evidence: Evidence, rival: str) -> str:
    if rival == CHAMPION:
        return "the champion"
    steps = evidence.log and evidence.log.steps
    return evidence.baseline_noun + (f" over the first {steps:,} steps" if steps else "")


def _lower_bound(evidence: Evidence, gains: Sample, rival: str, gate: GateSettings) -> float | None:
    """The improvement that is shown, or None if there are too few cases to show any."""
    logged = len(evidence.log.returns) if evidence.log and rival == BASELINE else None
    if 1 in (len(gains.values), logged):
        return None
    student = statistics.t_lower_bound(gains, gate.confidence, logged)
    if gate.return_bounds is None or evidence.estimated:
        return student
    low, high = gate.return_bounds
    cautious = statistics.cautious_lower_bound(gains, gate.confidence, low - high)
    return min(cautious, student) if logged else cautious


def _better(evidence: Evidence, rival: str, gate: GateSettings) -> Iterator[Check]:
    sure, named = f"at {percent(gate.confidence)} confidence", _named(evidence, rival)
    needed = f"the required {number(gate.min_improvement)}" if gate.min_improvement else "zero"
    for test, scores in evidence.tests:
        gains = evidence.gains(scores, evidence.candidate, rival)
        gain, least = fmean(gains.values), _lower_bound(evidence, gains, rival, gate)
        relation = f"{number(abs(gain))} {'above' if gain > 0 else 'below'}"
        finding = f"it scored {relation if gain else 'the same as'} {named} in the {test}"
        passed = least is not None and least > gate.min_improvement
        if least is None:
            finding = f"one episode is too few for a comparison with {named}"
        elif gain > 0:
            caveat = "" if passed else f", which is not shown to be more than {needed}"
            finding += f"{caveat} (at least {number(least)} {sure})"
        name = test if rival == CHAMPION else f"{BASELINE}: {test}"
        yield Check(name=name, passed=passed, finding=finding)
