"""The gate's checks of the candidate against the baseline and the champion."""

from collections.abc import Iterator
from statistics import fmean

from rlpipe.config.validation import GateSettings
from rlpipe.store.registry_records import Check
from rlpipe.text import count
from rlpipe.validation.evidence import BASELINE, CHAMPION, Evidence, Round, Sample
from rlpipe.validation.formatting import number, percent
from rlpipe.validation.gate import statistics


def against_champion(evidence: Evidence, gate: GateSettings) -> Iterator[Check]:
    if CHAMPION not in evidence.test:
        return
    for name, scores in evidence.tests:
        gains = statistics.difference(scores[evidence.candidate], scores[CHAMPION])
        yield _lead(name, name, "the champion", gains, _least(evidence, gains, gate), gate)


def must_beat_baseline(evidence: Evidence, gate: GateSettings) -> bool:
    """A champion is what runs today, and the log beside it may well be its own."""
    if gate.must_beat_baseline is None:
        return not (evidence.log and CHAMPION in evidence.test)
    return gate.must_beat_baseline


def against_baseline(evidence: Evidence, gate: GateSettings) -> Iterator[Check]:
    if evidence.baseline_mean is None:
        return
    rival, steps = evidence.baseline_noun, evidence.log.steps if evidence.log else None
    over = f" over the first {steps:,} steps" if steps else ""
    worse = shown_worse(evidence, evidence.candidate, gate)
    if worse or not must_beat_baseline(evidence, gate) or why_incomparable(evidence, gate):
        own = fmean(evidence.test[evidence.candidate].returns_over(steps))
        finding = (
            f"it is {'' if worse else 'not '}clearly worse than {rival}{over}, with "
            f"{number(own, evidence.baseline_mean)} against {number(evidence.baseline_mean, own)}"
        )
        yield Check(name=BASELINE, passed=not worse, finding=finding)
        return
    for name, scores in evidence.tests:
        gains, least = _lead_over_baseline(evidence, scores, gate)
        yield _lead(f"{BASELINE}: {name}", name + over, rival, gains, least, gate)


def why_incomparable(evidence: Evidence, gate: GateSettings) -> str | None:
    """Why the log cannot tell whether the candidate is better than the controller that wrote it."""
    if evidence.log is None:
        return None
    if evidence.log.incomparable or len(evidence.log.returns) >= statistics.FEW:
        return evidence.log.incomparable
    bounds = (_lead_over_baseline(evidence, scores, gate)[1] for _, scores in evidence.tests)
    if all((least or 0) > gate.min_improvement for least in bounds):
        return None
    return f"the log has only {count(len(evidence.log.returns), 'whole episode')}"


def shown_worse(evidence: Evidence, policy: str, gate: GateSettings) -> bool:
    """Whether the two-sided interval of its lead over the baseline lies below zero."""
    gains = statistics.baseline_lead(evidence, evidence.test[policy], evidence.test)
    if gains is None or len(gains.values) < 2:
        return False
    losses = Sample(values=[-gain for gain in gains.values], error=gains.error)
    return statistics.t_lower_bound(losses, (1 + gate.confidence) / 2) > 0


def shown_better(evidence: Evidence, gate: GateSettings) -> bool:
    if evidence.baseline_mean is None:
        return False
    return (_lead_over_baseline(evidence, evidence.test, gate)[1] or 0) > 0


def no_regression(scores: Round, candidate: str, confidence: float) -> Iterator[Check]:
    for rival, name in ((BASELINE, BASELINE), (CHAMPION, "regression")):
        if rival in scores and len(scores[rival].values) > 1:
            losses = statistics.difference(scores[rival], scores[candidate])
            worse = statistics.t_lower_bound(losses, confidence) > 0
            finding = f"it is not shown to be worse than the {rival}"
            if worse:
                finding = f"it is worse than the {rival} by {number(fmean(losses.values))}"
            yield Check(name=name, passed=not worse, finding=finding)


def _lead_over_baseline(
    evidence: Evidence, scores: Round, gate: GateSettings
) -> tuple[Sample, float | None]:
    gains = statistics.baseline_lead(evidence, scores[evidence.candidate], scores)
    assert gains is not None
    least = _least(evidence, gains, gate)
    if least is None or evidence.log is None:
        return gains, least
    if len(evidence.log.returns) < 2:
        return gains, None
    unpaired = statistics.unpaired_lower_bound(gains, len(evidence.log.returns), gate.confidence)
    return gains, min(least, unpaired)


def _least(evidence: Evidence, gains: Sample, gate: GateSettings) -> float | None:
    """The lead that is shown, or None if there are too few cases to show any."""
    if len(gains.values) < 2:
        return None
    if gate.return_bounds is None or evidence.estimated:
        return statistics.t_lower_bound(gains, gate.confidence)
    low, high = gate.return_bounds
    return statistics.cautious_lower_bound(gains, gate.confidence, low - high)


def _lead(
    name: str, test: str, rival: str, gains: Sample, least: float | None, gate: GateSettings
) -> Check:
    gain, sure = fmean(gains.values), f"at {percent(gate.confidence)} confidence"
    lead = f"it led {rival} by {number(gain)} in the {test}"
    passed = least is not None and least > gate.min_improvement
    if least is None:
        finding = f"one episode is too few for a comparison with {rival}"
    elif gain <= 0:
        relation = f"{number(-gain)} below" if gain else "the same as"
        finding = f"it scored {relation} {rival} in the {test}"
    elif passed:
        finding = f"{lead}, and by at least {number(least)} {sure}"
    else:
        needed = f"the required {number(gate.min_improvement)}" if gate.min_improvement else "zero"
        finding = f"{lead}, which is not shown to be more than {needed} {sure}"
        finding += f" (the lower bound is {number(least)})"
    return Check(name=name, passed=passed, finding=finding)
