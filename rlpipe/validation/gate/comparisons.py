"""The gate's checks of the candidate against the baseline and the champion."""

from collections.abc import Iterator
from statistics import fmean

from rlpipe.config.validation import GateSettings
from rlpipe.store.registry_records import Check
from rlpipe.validation.evidence import BASELINE, CHAMPION, Evidence, LogBaseline, Round, Sample
from rlpipe.validation.formatting import number, percent
from rlpipe.validation.gate import statistics

LEVEL_WITH_THE_LOG = 0.03
"""The log was not made on the same cases, so a deficit within this share of it counts as level."""


def against_champion(evidence: Evidence, gate: GateSettings) -> Iterator[Check]:
    if CHAMPION not in evidence.test:
        return
    for name, scores in evidence.tests:
        gains = statistics.difference(scores[evidence.candidate], scores[CHAMPION])
        yield _lead(name, name, "the champion", gains, _least(evidence, gains, gate), gate)


def against_baseline(evidence: Evidence, gate: GateSettings) -> Iterator[Check]:
    must_beat, rival = gate.must_beat(evidence.estimated), evidence.baseline_noun
    if evidence.log and evidence.log.incomparable:
        finding = f"it cannot be compared with the log, since {evidence.log.incomparable}"
        yield Check(name=BASELINE, passed=not must_beat, finding=finding)
    elif evidence.baseline_mean is not None:
        worse = shown_worse(evidence, evidence.candidate, gate)
        if worse or not must_beat:
            own = fmean(evidence.test[evidence.candidate].values)
            finding = (
                f"it is {'' if worse else 'not '}clearly worse than {rival}, with "
                f"{number(own, evidence.baseline_mean)} against "
                f"{number(evidence.baseline_mean, own)}"
            )
            yield Check(name=BASELINE, passed=not worse, finding=finding)
            return
        for place, (name, scores) in enumerate(evidence.tests):
            gains, least = _lead_over_baseline(_with_half(evidence, place), scores, gate)
            yield _lead(f"{BASELINE}: {name}", name, rival, gains, least, gate)


def shown_worse(evidence: Evidence, policy: str, gate: GateSettings) -> bool:
    """Whether the two-sided interval of its lead over the baseline lies below zero."""
    gains = statistics.baseline_lead(evidence, evidence.test[policy], evidence.test)
    if gains is None or len(gains.values) < 2:
        return False
    losses = Sample(values=[-gain for gain in gains.values], error=gains.error)
    level = LEVEL_WITH_THE_LOG * abs(evidence.baseline_mean or 0) if evidence.log else 0
    sure = statistics.t_lower_bound(losses, (1 + gate.confidence) / 2) > 0
    return sure and fmean(losses.values) > level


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


def _with_half(evidence: Evidence, which: int) -> Evidence:
    """Each test gets half of the log's episodes, or one unlucky log would pass both."""
    if evidence.log is None or len(evidence.log.returns) < 2 * statistics.FEW:
        return evidence
    return evidence.model_copy(update={"log": LogBaseline(returns=evidence.log.returns[which::2])})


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
    return Check(name=name, passed=passed, finding=finding)
