"""The one rule for lost readings, as the service asks it."""

import pytest

from rlpipe.config.data import DataSettings
from rlpipe.formulas.lost import LostReadings


def rules(**settings):
    return LostReadings(DataSettings(path="logs", **settings))


@pytest.mark.parametrize("value", [-9999, 32767, 999.9, -99, 3.4e38, None, "Bad", float("nan")])
def test_sentinels_and_non_numbers_are_lost(value):
    assert rules().why_lost(value, (60, 70))


@pytest.mark.parametrize(
    ("value", "logged"), [(500, (60, 70)), (999, (400, 900)), (32767, (0, 0)), (-99, (-40, 40))]
)
def test_an_upset_or_a_value_near_the_others_is_not(value, logged):
    assert rules().why_lost(value, logged) is None


def test_the_settings_add_to_the_sentinels_or_turn_them_off():
    listed = rules(missing_values=[0, "I/O Timeout"], sentinels="keep")
    assert "missing_values" in listed.why_lost(0.0, (-5, 5))
    assert "missing_values" in listed.why_lost("i/o timeout")
    assert listed.why_lost(-9999, (60, 70)) is None


def test_keep_is_judged_as_far_as_the_rows_allow():
    keep = rules(keep="mode == 'AUTO' and abs(temp - prev(temp)) < 5 and next(temp) > 0 and q > 0")
    assert keep.failed_condition([{"mode": "auto", "Temp": 60}]) is None
    assert keep.failed_condition([{"mode": "MAN", "Temp": 60}]) == "mode == 'AUTO'"
    assert "prev" in keep.failed_condition([{"Temp": 60}, {"Temp": 70}])
    assert keep.failed_condition([{"q": None}]) == "q > 0"
