import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlpipe.config.validation import GateSettings
from rlpipe.validation.evidence import Evidence, LogBaseline, Sample
from rlpipe.validation.gate.verdict import judge

NOISE = np.resize([-1.0, 1.0], 20)


def evidence(gains=None, confirmed=None, base=100.0, method="rollout", **sample):
    """A candidate that leads a champion's `base` by `gains`, or that stands alone."""

    def scores(lead):
        own = {"new": Sample(values=list(base + np.asarray(lead)), **sample)}
        return own if gains is None else own | {"champion": Sample(values=[base] * len(lead))}

    if gains is None:
        return Evidence(method=method, candidate="new", test=scores(NOISE))
    confirmation = scores(gains if confirmed is None else confirmed)
    return Evidence(method=method, candidate="new", test=scores(gains), confirmation=confirmation)


def test_the_margin_is_student_s():
    # Twenty gains of ±1 around their mean have a standard error of 0.2294, and t is 1.729.
    assert judge(evidence(NOISE + 0.40), GateSettings()).passed
    assert not judge(evidence(NOISE + 0.39), GateSettings()).passed
    assert not judge(evidence(NOISE + 0.40), GateSettings(confidence=0.99)).passed
    assert judge(evidence(NOISE + 5.40), GateSettings(min_improvement=5)).passed
    assert not judge(evidence(NOISE + 5.39), GateSettings(min_improvement=5)).passed


def test_a_lead_that_the_second_seeds_do_not_confirm_is_refused():
    judgement = judge(evidence(NOISE + 5, confirmed=NOISE + 0.1), GateSettings())
    assert not judgement.passed
    assert "in the confirmation, which is not shown to be more than zero" in judgement.because


@pytest.mark.parametrize(
    ("gains", "passed"), [([0.0] * 5, False), ([0.5] * 5, True), ([9.0], False)]
)
def test_scores_without_any_spread(gains, passed):
    assert judge(evidence(gains), GateSettings()).passed == passed


def test_bounds_allow_for_a_failure_that_was_not_seen():
    bounded = GateSettings(return_bounds=(0, 200))
    assert judge(evidence(NOISE + 5), GateSettings()).passed
    assert not judge(evidence(NOISE + 5), bounded).passed
    assert judge(evidence(NOISE + 50), bounded).passed


def test_a_return_outside_the_bounds_voids_the_cautious_test():
    judgement = judge(evidence(NOISE + 90), GateSettings(return_bounds=(0, 150)))
    assert not judgement.passed
    assert "returned 189, so gate.return_bounds must be widened" in judgement.because


@pytest.mark.parametrize(
    ("gate", "because"),
    [
        ({"min_return": 100.001}, "its mean return of 100 is below min_return of 100.001"),
        ({"min_worst_tenth": 99.5}, "its worst tenth of 99 is below min_worst_tenth of 99.5"),
        ({"info": {"cost": {"max": 1}}}, "its mean cost of 2 is above info.cost.max of 1"),
        ({"info": {"cost": {"min": 3}}}, "its mean cost of 2 is below info.cost.min of 3"),
        ({"min_return": 100, "min_worst_tenth": 99, "info": {"cost": {"min": 2, "max": 2}}}, None),
    ],
)
def test_every_threshold_must_hold(gate, because):
    judgement = judge(evidence(info={"cost": [2.0] * 20}), GateSettings(**gate))
    assert (None if judgement.passed else judgement.because) == because


def test_the_unseen_failure_rate_counts_both_rounds():
    rate = judge(evidence(NOISE - 5), GateSettings()).unseen_failure_rate
    assert (1 - rate) ** 40 == pytest.approx(0.05)


def test_limits_on_returns_are_not_applied_to_an_estimate():
    judgement = judge(evidence(method="fqe"), GateSettings(min_return=1e6))
    assert judgement.passed
    assert "min_return" not in [check.name for check in judgement.checks]


def test_an_estimator_s_own_error_counts_against_a_lead():
    assert judge(evidence(NOISE + 2, method="fqe", error=0.5), GateSettings()).passed
    assert not judge(evidence(NOISE + 2, method="fqe", error=2), GateSettings()).passed


@given(
    gains=st.lists(st.integers(-50, 50), min_size=2, max_size=30),
    bounds=st.sampled_from([None, (0, 300)]),
)
def test_a_promotion_needs_a_lead_and_survives_a_greater_one(gains, bounds):
    gate = GateSettings(return_bounds=bounds)
    for shift in (0, 40):
        lead = np.add(gains, shift)
        if judge(evidence(lead), gate).passed:
            assert lead.mean() > 0
            assert judge(evidence(lead + 10), gate).passed


def test_an_equal_candidate_is_seldom_promoted():
    random = np.random.default_rng(0)
    passed = [
        judge(evidence(*random.normal(size=(2, 20))), GateSettings()).passed for _ in range(1000)
    ]
    assert np.mean(passed) < 0.01  # Two independent tests at 5% pass 0.25% of the time.


@settings(max_examples=200)
@given(
    gain=st.integers(-12, 12),
    offset=st.sampled_from([-1000, 1000, 100_000]),
    scale=st.sampled_from([0.01, 1, 64]),
    rival=st.sampled_from(["log", "baseline", "champion"]),
    must_beat=st.sampled_from([None, False]),
)
def test_the_verdict_does_not_depend_on_the_reward_s_offset_or_unit(
    gain, offset, scale, rival, must_beat
):
    draws = np.random.default_rng(gain + 12).normal(0, 5, (2, 2, 30))
    draws[:, 0] += gain

    def checks(returns):
        test, confirmation = (
            {"new": Sample(values=own)} | ({} if rival == "log" else {rival: Sample(values=other)})
            for own, other in returns
        )
        log = LogBaseline(returns=returns[0, 1]) if rival == "log" else None
        measured = Evidence(
            method="rollout", candidate="new", test=test, confirmation=confirmation, log=log
        )
        judgement = judge(measured, GateSettings(must_beat_baseline=must_beat))
        return [(check.name, check.passed) for check in judgement.checks], judgement.unproven

    assert checks(scale * (draws + offset)) == checks(draws)


@pytest.mark.parametrize(
    ("method", "waits"), [("fqe", True), ("dynamics", True), ("simulator", False)]
)
def test_only_a_proven_estimator_promotes_without_a_person(method, waits):
    measured = evidence(NOISE + 5, method=method)
    assert judge(measured, GateSettings()).unproven
    assert bool(judge(measured, GateSettings(promote_on_estimate=True)).unproven) == waits
