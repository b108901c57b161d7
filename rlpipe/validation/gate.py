"""Whether the evidence lets a candidate replace the champion."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from rlpipe.config.validation import GateSettings
from rlpipe.store.registry_records import Check
from rlpipe.validation import statistics
from rlpipe.validation.evidence import CHAMPION, Evidence, Round, Sample
from rlpipe.validation.formatting import number, percent


@dataclass(frozen=True)
class Judgement:
    passed: bool
    because: str
    """A clause: the first check that failed, or what the candidate showed."""
    checks: list[Check]
    unseen_failure_rate: float | None


def judge(
    evidence: Evidence, gate: GateSettings, floors: Mapping[str, float] | None = None
) -> Judgement:
    """`floors` holds the scenarios' own `min_return`."""
    if evidence.estimated:
        checks = [_trust(evidence), *_comparisons(evidence, gate, bounds=None)]
        unseen = None
    else:
        checks = [
            *_within_bounds(evidence, gate.return_bounds),
            *_thresholds(evidence.test[evidence.candidate], gate),
            *_comparisons(evidence, gate, gate.return_bounds),
            *_scenarios(evidence, gate, floors or {}),
        ]
        rounds = [scores for scores in (evidence.test, evidence.confirmation) if scores]
        played = sum(len(scores[evidence.candidate].values) for scores in rounds)
        unseen = statistics.unseen_failure_rate(played, gate.confidence)
    failed = [check for check in checks if not check.passed]
    because = failed[0].finding if failed else _showing(evidence, gate, unseen)
    return Judgement(not failed, because, checks, unseen)


def _showing(evidence: Evidence, gate: GateSettings, unseen: float | None) -> str:
    own = evidence.test[evidence.candidate]
    measure = "estimated discounted value" if evidence.estimated else "mean return"
    clause = f"its {measure} is {number(fmean(own.values))}"
    if CHAMPION in evidence.test:
        rival = number(fmean(evidence.test[CHAMPION].values))
        clause += f" against the champion's {rival}, a lead that a second test confirmed"
    else:
        clause += " and there is no champion to beat"
    if unseen is not None:
        return f"{clause} (a failure in up to {percent(unseen)} of episodes could have gone unseen)"
    if gate.min_return is not None or gate.min_worst_tenth is not None or gate.info:
        return f"{clause} (the gate's thresholds do not apply to an estimate)"
    return clause


def _trust(evidence: Evidence) -> Check:
    doubts = evidence.doubts
    finding = f"the estimate cannot be trusted, since {doubts[0]}" if doubts else ""
    return Check(
        name="trust",
        passed=not doubts,
        finding=finding or "the estimates settled, and the actions stay near the data",
    )


def _within_bounds(evidence: Evidence, bounds: tuple[float, float] | None) -> Iterator[Check]:
    if bounds is None:
        return
    low, high = bounds
    samples = [*evidence.test.values(), *evidence.confirmation.values()]
    outside = [value for sample in samples for value in sample.values if not low <= value <= high]
    finding = "every return lies within gate.return_bounds"
    if outside:
        value = number(outside[0], apart_from=low if outside[0] < low else high)
        finding = f"an episode returned {value}, so gate.return_bounds must be widened"
    yield Check(name="bounds", passed=not outside, finding=finding)


def _thresholds(sample: Sample, gate: GateSettings) -> Iterator[Check]:
    if gate.min_return is not None:
        yield _limit("min_return", "mean return", fmean(sample.values), gate.min_return)
    if gate.min_worst_tenth is not None:
        worst = statistics.worst_tenth(sample.values)
        yield _limit("min_worst_tenth", "worst tenth", worst, gate.min_worst_tenth)
    for key, limits in gate.info.items():
        mean = fmean(sample.info[key])
        if limits.min is not None:
            yield _limit(f"info.{key}.min", f"mean {key}", mean, limits.min)
        if limits.max is not None:
            yield _limit(f"info.{key}.max", f"mean {key}", mean, limits.max, ceiling=True)


def _limit(name: str, measure: str, value: float, limit: float, ceiling: bool = False) -> Check:
    passed = value <= limit if ceiling else value >= limit
    relation = "meets" if passed else "is above" if ceiling else "is below"
    finding = f"its {measure} of {number(value, limit)} {relation} {name} of {number(limit, value)}"
    return Check(name=name, passed=passed, finding=finding)


def _comparisons(
    evidence: Evidence, gate: GateSettings, bounds: tuple[float, float] | None
) -> Iterator[Check]:
    if CHAMPION not in evidence.test:
        return
    for name, scores in (("test", evidence.test), ("confirmation", evidence.confirmation)):
        gains = statistics.difference(scores[evidence.candidate], scores[CHAMPION])
        if len(gains.values) < 2:
            yield Check(name=name, passed=False, finding="one episode is too few for a comparison")
            continue
        if bounds is None:
            least = statistics.t_lower_bound(gains, gate.confidence)
        else:
            least = statistics.cautious_lower_bound(gains, gate.confidence, bounds[0] - bounds[1])
        yield Check(
            name=name,
            passed=least > gate.min_improvement,
            finding=_comparison(name, fmean(gains.values), least, gate),
        )


def _comparison(name: str, gain: float, least: float, gate: GateSettings) -> str:
    if gain <= 0:
        relation = f"{number(-gain)} below" if gain else "the same as"
        return f"it scored {relation} the champion in the {name}"
    lead = f"it led the champion by {number(gain)} in the {name}"
    sure = f"at {percent(gate.confidence)} confidence"
    if least > gate.min_improvement:
        return f"{lead}, and by at least {number(least)} {sure}"
    needed = f"the required {number(gate.min_improvement)}" if gate.min_improvement else "zero"
    return f"{lead}, which is not shown to be more than {needed} {sure}"


def _scenarios(
    evidence: Evidence, gate: GateSettings, floors: Mapping[str, float]
) -> Iterator[Check]:
    for scenario, scores in evidence.scenarios.items():
        own = gate.model_copy(update={"min_return": floors.get(scenario, gate.min_return)})
        checks = [
            *_thresholds(scores[evidence.candidate], own),
            *_no_regression(scores, evidence.candidate, gate.confidence),
        ]
        for check in checks:
            yield Check(
                name=f"{scenario}: {check.name}",
                passed=check.passed,
                finding=f"in scenario {scenario!r} {check.finding}",
            )


def _no_regression(scores: Round, candidate: str, confidence: float) -> Iterator[Check]:
    if CHAMPION not in scores or len(scores[CHAMPION].values) < 2:
        return
    losses = statistics.difference(scores[CHAMPION], scores[candidate])
    worse = statistics.t_lower_bound(losses, confidence) > 0
    finding = "it is not shown to be worse than the champion"
    if worse:
        finding = f"it is worse than the champion by {number(fmean(losses.values))}"
    yield Check(name="regression", passed=not worse, finding=finding)
