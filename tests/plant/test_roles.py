"""Which observations are setpoints and which are loads, and which rows are learned from."""

import numpy as np
import pandas as pd
import pytest
from support.cli import rlpipe
from support.loop import REWARD, loop_dataset, loop_pipeline, operate, pi_controller

from rlpipe.config.control import ControlPipeline
from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError
from rlpipe.plant.controllers.clone import start_as_clone
from rlpipe.plant.log import first_judged_row
from rlpipe.plant.roles import find_roles
from rlpipe.policy.agent import Agent
from rlpipe.policy.header import Header
from rlpipe.spaces.specs import ObservationSpec
from rlpipe.training.handoff import fresh_header
from rlpipe.validation.estimators.dynamics import ModelEstimator

NAMES = ("level", "wanted", "inflow")
BALANCE = "-abs(next(level) - wanted) - 0.1 * abs(level - inflow)"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """No name tells the setpoint from the inflow, which moves in steps too."""
    random, controller, rows = np.random.default_rng(0), pi_controller(1.0, 0.1), []
    level, wanted, inflow, valve = 40.0, 40.0, 5.0, 45.0
    for row in range(3000):
        wanted = random.uniform(30, 50) if row % 170 == 0 else wanted
        inflow = random.uniform(0, 10) if row % 110 == 0 else inflow
        tags = {"level": level + 0.1 * random.normal(), "level_sp": wanted, "load": inflow}
        valve = controller(tags | {"valve": valve})
        rows.append(tags | {"valve": valve})
        level += 0.15 * (0.8 * valve + inflow - level)
    log = loop_dataset(tmp_path_factory.mktemp("steps"), pd.DataFrame(rows))
    log.spaces = log.spaces.model_copy(update={"observation": ObservationSpec.vector(3, NAMES)})
    return log


def roles(dataset, **columns):
    return find_roles(DataSettings(path="log", reward=BALANCE, columns=columns), dataset)


@pytest.mark.parametrize("columns", [{}, {"exogenous": ["wanted", "inflow"]}])
def test_a_load_that_moves_in_steps_is_not_taken_for_a_setpoint(dataset, columns):
    found = roles(dataset, **columns)
    assert (found.setpoints, found.loads) == ((1,), (2,))


@pytest.mark.parametrize(
    ("setpoints", "expected"),
    [
        ({}, ["reading", "load", "load"]),
        ({"level": "inflow"}, ["reading, held at inflow", "load", "setpoint"]),
        ({"level": 40}, ["reading, held at 40", "load", "load"]),
    ],
)
def test_the_pipeline_file_corrects_them(dataset, setpoints, expected):
    found = roles(dataset, exogenous=["wanted", "inflow"], setpoints=setpoints)
    assert found.by_name(dataset.spaces.observation) == dict(zip(NAMES, expected, strict=True))


@pytest.mark.parametrize("setpoints", [{"levle": "wanted"}, {"level": "*"}, {"level": "level"}])
def test_a_setpoint_that_is_no_other_column_is_refused(dataset, setpoints):
    with pytest.raises(InputError, match=r"data\.columns\.setpoints"):
        roles(dataset, setpoints=setpoints)


def test_inspect_shows_them(tmp_path):
    file = loop_pipeline(tmp_path, operate(pi_controller(), 300))
    found = rlpipe("inspect", file, "--json").json["roles"]
    assert found == {"level": "reading, held at level_sp", "level_sp": "setpoint", "load": "load"}
    shown = rlpipe("inspect", file, "--set", "data.columns.setpoints={level: 40}").out
    assert "reading, held at 40" in shown


def pipeline(**sections):
    data, validation = {"path": "log", "reward": REWARD}, {"estimator": "dynamics", "holdout": 0.3}
    return ControlPipeline(name="loop", data=data, history=4, validation=validation, **sections)


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    table, cuts = operate(pi_controller(), 2000), range(50, 2000, 50)
    return loop_dataset(tmp_path_factory.mktemp("episodes"), table, cuts)


def test_beside_a_simulator_an_estimator_tests_on_the_rows_that_training_leaves(episodes):
    estimator = ModelEstimator(pipeline(simulator={}), episodes, None, "")
    assert episodes.rows_of(estimator.tested).min() >= first_judged_row(episodes)
    assert estimator.split_doubts() == []


def test_the_linear_clone_learns_nothing_from_held_out_episodes(episodes, monkeypatch):
    settings = pipeline()
    agents = [Agent(fresh_header(settings, "iql", episodes, Header)) for _ in range(2)]
    start_as_clone(agents[0], episodes, settings.holdout)
    changed, tested = np.array(episodes.table), ModelEstimator(settings, episodes, None, "").tested
    changed[episodes.rows_of(tested), episodes.layout.action] *= 1.1
    monkeypatch.setattr(episodes, "table", changed)
    start_as_clone(agents[1], episodes, settings.holdout)
    assert agents[0].actor.cloned.equal(agents[1].actor.cloned)
