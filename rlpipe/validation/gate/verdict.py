"""Whether the evidence lets a candidate go into service."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from rlpipe.config.validation import GateSettings
from rlpipe.store.registry_records import Check, Experiment
from rlpipe.text import number, percent
from rlpipe.validation import margins, statistics
from rlpipe.validation.evidence import BASELINE, CHAMPION, Evidence, Round, Sample
from rlpipe.validation.gate import comparisons, health

UNRELIABLE = {
    "fqe": "fitted Q evaluation can rank policies little better than chance",
    "dynamics": "the `dynamics` estimator flatters a policy on a noisy or delayed system",
}


@dataclass(frozen=True)
class Judgement:
    passed: bool
    because: str
    """A clause: the first check that failed, or what the candidate showed."""
    checks: list[Check]
    unseen_failure_rate: float | None
    advice: list[str]
    """What to do about it, each as a sentence."""
    unproven: str | None
    """Why a person must approve it, although it passed."""


def judge(
    evidence: Evidence, gate: GateSettings, floors: Mapping[str, float] | None = None
) -> Judgement:
    """`floors` holds the scenarios' own `min_return`."""
    tested = evidence.test[evidence.candidate]
    if evidence.estimated:
        own, unseen = [_trust(evidence)], None
    else:
        own = [*_within_bounds(evidence, gate.return_bounds), *_thresholds(tested, gate)]
        episodes = sum(len(scores[evidence.candidate].values) for _, scores in evidence.tests)
        unseen = statistics.unseen_failure_rate(episodes, gate.confidence)
    checks = [
        *own,
        *_reading_limits(evidence, evidence.test),
        *(each for each in _reading_limits(evidence, evidence.confirmation) if not each.passed),
        *comparisons.against_baseline(evidence, gate),
        *comparisons.against_champion(evidence, gate),
        *margins.checks(tested, evidence.test.get(BASELINE), gate.margins),
        *_scenarios(evidence, gate, floors or {}),
    ]
    failed = [check.finding for check in checks if not check.passed][:1]
    advice = _advice(evidence, gate)
    # Full force may be what a task needs, so symptoms alone refuse only where learning had ended.
    stuck = evidence.stalled and not comparisons.shown_better(evidence, gate)
    if (symptoms := health.symptoms(evidence)) and (failed or stuck):
        broke = f"training {'broke' if evidence.stalled else 'may have broken'}"
        finding = f"{broke} ({', and '.join(symptoms)})"
        checks.insert(0, Check(name="training", passed=False, finding=finding))
        failed, advice = [finding, *failed], [health.REMEDY, *advice]
    because = ", and ".join(failed) or _showing(evidence, checks, unseen)
    return Judgement(not failed, because, checks, unseen, advice, _unproven(evidence, gate))


def settled_by_trial(check: Check) -> bool:
    """Whether it only asks if a gain is shown, which a trial on the plant answers better."""
    asked = check.name.removeprefix(f"{BASELINE}: ")
    return asked in ("trust", "approval", "test", "confirmation", "trial")


def after_trial(judgement: Judgement, trial: Experiment) -> Judgement:
    """What was measured takes the place of what was estimated."""
    finding = f"on the plant it was {trial.verdict} than {trial.rival}"
    checks = [Check(name="trial", passed=trial.verdict == "better", finding=finding)]
    checks += [check for check in judgement.checks if not settled_by_trial(check)]
    failed = [check.finding for check in checks if not check.passed]
    return Judgement(not failed, [*failed, finding][0], checks, None, [trial.reason], None)


def _unproven(evidence: Evidence, gate: GateSettings) -> str | None:
    if evidence.method in UNRELIABLE:
        return UNRELIABLE[evidence.method]
    if evidence.estimated and not gate.promote_on_estimate:
        return "its return is only estimated from the log"
    why = comparisons.why_incomparable(evidence, gate)
    return why and f"it cannot be compared with the log, since {why}"


def _showing(evidence: Evidence, checks: list[Check], unseen: float | None) -> str:
    """The figures of the first comparisons."""
    measure = "estimated return" if evidence.estimated else "mean return"
    own = f"its {measure} is {number(fmean(evidence.test[evidence.candidate].values))}"
    first = [each.finding for each in checks if each.name in (BASELINE, "baseline: test", "test")]
    clause = ", and ".join([own, *(first or ["there is no champion to beat"])])
    if any(each.name.endswith("confirmation") for each in checks):
        clause += ", which a second test confirmed"
    if unseen is not None:
        clause += f" (a failure in up to {percent(unseen)} of episodes could have gone unseen)"
    return clause


def _advice(evidence: Evidence, gate: GateSettings) -> list[str]:
    advice = evidence.advice
    if evidence.log and evidence.log.incomparable:
        advice.append(
            "Name the controller that wrote the log in `gate.baseline` to roll it out too."
        )
    champion = evidence.test.get(CHAMPION)
    if champion and champion.doubts and not evidence.test[evidence.candidate].doubts:
        advice.append("`rlpipe rollback --to baseline` retires a champion that cannot be judged.")
    elif champion and not evidence.doubts and comparisons.shown_worse(evidence, CHAMPION, gate):
        advice.append(
            f"The champion of this test was clearly worse than {evidence.baseline_noun}: "
            "`rlpipe rollback --to baseline` leaves no champion."
        )
    return advice


def _reading_limits(evidence: Evidence, scores: Round) -> Iterator[Check]:
    """Upsets may carry any controller past a limit, so the baseline sets what is allowed."""
    baseline = scores.get(BASELINE) or evidence.log
    for tag, own in scores[evidence.candidate].excursions.items() if scores else ():
        allowed = baseline.excursions.get(tag) if baseline else None
        span = f"from {number(own.lowest)} to {number(own.highest)}"
        passed, finding = not own.share, f"{tag} stayed within its limits, {span}"
        if own.share:
            finding = (
                f"{tag} ran {span} and was outside its limits {percent(own.share)} of the time"
            )
        if own.share and allowed:
            passed = own.share <= allowed.share and own.excess <= allowed.excess
            finding += f", against {percent(allowed.share)} for {evidence.baseline_noun}"
            if own.share <= allowed.share and not passed:
                finding += ", but further outside"
        yield Check(name=f"limits.{tag}", passed=passed, finding=finding)


def _trust(evidence: Evidence) -> Check:
    finding = "the log supports the estimate"
    if doubts := evidence.doubts:
        finding = f"the estimate cannot be trusted, since {doubts[0]}"
    return Check(name="trust", passed=not doubts, finding=finding)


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


def _scenarios(
    evidence: Evidence, gate: GateSettings, floors: Mapping[str, float]
) -> Iterator[Check]:
    for scenario, scores in evidence.scenarios.items():
        own = gate.changed(min_return=floors.get(scenario, gate.min_return))
        checks = [
            *_thresholds(scores[evidence.candidate], own),
            *_reading_limits(evidence, scores),
            *comparisons.no_regression(evidence, scores, gate.confidence),
        ]
        for check in checks:
            yield Check(
                name=f"{scenario}: {check.name}",
                passed=check.passed,
                finding=f"in scenario {scenario!r} {check.finding}",
            )
