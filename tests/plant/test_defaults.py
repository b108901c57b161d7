"""Which pipelines learn a simulator without being asked."""

import pytest

from rlpipe.config.control import ControlPipeline
from rlpipe.validation.estimators.methods import method_of

FORMULA = {"reward": "-abs(next(temp) - temp_sp)"}
COLUMNS = {"observation": ["temp"], "action": ["power"]}


def chosen(data, **sections):
    settings = ControlPipeline(name="plant", data={"path": "log.csv"} | data, **sections)
    return method_of(settings), settings.history, settings.pretrain.algorithm


@pytest.mark.parametrize("data", [FORMULA, {"grid": "5min"}, {"columns": COLUMNS}])
def test_a_plants_table_gets_a_simulator_and_a_history(data):
    assert chosen(data) == ("simulator", "auto", "clone")


def test_a_simulator_that_is_asked_for_gets_a_history_too():
    assert chosen({}, simulator={}) == ("simulator", "auto", "clone")
    assert chosen({}, simulator={}, history=1)[1] == 1


@pytest.mark.parametrize(
    ("data", "sections", "method"),
    [
        ({}, {}, "fqe"),
        ({"columns": COLUMNS | {"next_observation": ["later"]}}, {}, "fqe"),
        (FORMULA, {"simulator": None}, "fqe"),
        (FORMULA, {"validation": {"estimator": "dynamics"}}, "dynamics"),
        (FORMULA, {"env": "Pendulum-v1"}, "rollout"),
    ],
)
def test_other_pipelines_get_neither(data, sections, method):
    assert chosen(data, **sections) == (method, 1, "auto")
