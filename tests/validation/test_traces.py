import numpy as np
import pytest

from rlpipe.config.limits import LimitSettings
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces
from rlpipe.validation.traces import Comparison, Traces

SPACES = Spaces(
    observation=ObservationSpec.vector(2, ("temp", "temp_sp")),
    action=Action.box((0,), (100,), names=("valve",)),
)


def traces(temps, valves):
    temps, valves = np.array(temps, float), np.array(valves, float)
    terms = {"-error": -abs(temps - 60), "-valve": -valves / 100}
    readings = np.stack([temps, temps * 0 + 60], -1)
    return Traces(readings, valves[..., None], sum(terms.values()), terms)


def test_the_table_and_the_stretches_by_hand():
    own = traces([[60, 61], [62, 66], [59, np.nan]], [[10, 30], [10, 10], [40, np.nan]])
    other = traces([[63, 63], [60, 60], [51, 51]], np.zeros((3, 2)))
    limits = {"t*mp": LimitSettings(max=65), "valve": LimitSettings(max_move=50)}
    comparison = Comparison(SPACES, {"new": own, "baseline": other}, limits, {0: 1})
    rows = {figure.label: list(figure.values.values()) for figure in comparison.figures()}
    assert rows == {
        "reward per step": pytest.approx([-2.2, -4]),
        "of which -error": [-2, -4],
        "of which -valve": pytest.approx([-0.2, 0]),
        "mean error of temp": [2, 4],
        "travel of valve per step": [10, 0],
        "time with temp outside its limits": [0.2, 0],
        "highest temp": [66, 63],
    }
    typical, worst = comparison.stretches()
    assert typical.trends[0].lines == {"new": [60, 61], "baseline": [63, 63]}
    assert (worst.which, worst.trends[0].lines["new"]) == ("worst", [62, 66])
    assert (worst.trends[0].setpoint, worst.trends[0].limits) == ([60, 60], [65])
