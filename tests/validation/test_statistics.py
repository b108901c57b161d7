import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from rlpipe.text import number
from rlpipe.validation import statistics
from rlpipe.validation.evidence import Sample

scores = st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=40)


@given(scores)
def test_a_summary_agrees_with_scipy_and_lies_in_its_intervals(values):
    score = statistics.summarise(Sample(values=values))
    assert score.iqm.mean == pytest.approx(scipy.stats.trim_mean(values, 0.25), abs=1e-6)
    assert score.low <= score.mean <= score.high
    assert score.iqm.low <= score.iqm.mean <= score.iqm.high
    assert min(values) - 1e-6 <= score.worst_tenth <= score.mean + 1e-6


def test_the_interval_is_scipy_s_percentile_bootstrap():
    values = np.random.default_rng(1).exponential(size=150)
    theirs = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=0)
    ours = statistics.mean_interval(values)
    assert (ours.low, ours.high) == pytest.approx(theirs.confidence_interval, abs=0.01)


def test_the_cautious_bound_on_equal_gains_has_a_closed_form():
    # The unseen case's weight is Beta(1, n), whose upper quantile is the unseen failure rate.
    bound = statistics.cautious_lower_bound(Sample(values=[1.0] * 50), 0.95, worst=0)
    assert 1 - bound == pytest.approx(statistics.unseen_failure_rate(50, 0.95), rel=0.05)


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (-1224.4, "-1,224"), (1500, "1,500"), (0.012345, "0.01235"), (3e-7, "3e-07")],
)
def test_numbers_keep_four_digits(value, text):
    assert number(value) == text


@given(st.floats(-1e9, 1e9), st.floats(1e-6, 1))
def test_a_value_never_reads_the_same_as_a_limit_that_it_misses(limit, shortfall):
    value = limit - shortfall
    assert number(value, apart_from=limit) != number(limit, apart_from=value)
