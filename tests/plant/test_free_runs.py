"""Fitting for long rollouts, against plants whose equations are known."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.loop import GAIN, loop_dataset, operate, pi_controller

import rlpipe
from rlpipe.data.dataset import Dataset, write_dataset
from rlpipe.plant.diagnostics import held_out_forecast, step_responses
from rlpipe.plant.dynamics import Actuator
from rlpipe.plant.log import PlantLog
from rlpipe.plant.model.fitting import fit_ensemble, folds
from rlpipe.plant.model.free_runs import FreeRuns
from rlpipe.plant.model.lags import lags_of_model
from rlpipe.plant.model.regression import BLOCKS, Regression
from rlpipe.plant.model.reward import Reward
from rlpipe.plant.roles import Roles
from rlpipe.plant.signs import known_signs, obeying
from rlpipe.plant.simulator import Simulator
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces


def log_of(folder, readings, actions):
    spaces = Spaces(
        observation=ObservationSpec.vector(readings.shape[1]), action=Action.box((-9,), (9,))
    )
    rows = np.c_[readings[:-1], readings[1:], actions[:-1], np.zeros((len(actions) - 1, 3))]
    rows[-1, -1] = 1
    write_dataset(folder, spaces, rows)
    return PlantLog(Dataset(folder), np.arange(len(rows)))


def model_of(log, lags, steps=20):
    torch.manual_seed(0)
    regression = Regression(log, lags, log.transitions(lags))
    ensemble = fit_ensemble(regression, folds(log, 2), [6], steps)
    return Simulator(Actuator(), ensemble, Reward(log.spaces, [], False, False), log), regression


@pytest.fixture(scope="module")
def spring(tmp_path_factory):
    """It stiffens, and only its place and that place's square are measured."""
    forces = np.random.default_rng(0).normal(0, 1, 700).repeat(3)
    place, speed, places = 0.0, 0.0, []
    for force in forces:
        places.append(place)
        speed += 0.1 * force - 0.2 * speed - 0.1 * place - 0.15 * place**3
        place += speed
    return log_of(tmp_path_factory.mktemp("spring"), np.c_[places, np.square(places)], forces)


def test_the_slopes_of_a_free_run_are_its_finite_differences(spring):
    torch.manual_seed(0)
    regression = Regression(spring, 3, spring.transitions(3))
    free, linear = (
        FreeRuns(regression),
        regression.solve(torch.ones(1, BLOCKS), regression.targets[None]),
    )
    shapes = [(regression.summary().shape[1], 4), (1, 4), (4, 2)]
    weights, runs = (
        [linear[0], *(0.1 * torch.randn(each) for each in shapes)],
        free.drawn(torch.ones(BLOCKS), 5, 10),
    )
    slopes = free.slopes(weights, runs, free.predicted(weights, runs), inner=True)
    way = [1e-3 * torch.randn_like(each) for each in weights]
    ahead, back = (
        free.errors(
            free.predicted([w + side * d for w, d in zip(weights, way, strict=True)], runs), runs
        )
        for side in (1, -1)
    )
    found = slopes @ torch.cat([each.flatten() for each in way])
    assert (found - (ahead - back) / 2).norm() < 0.01 * found.norm()


@pytest.fixture(scope="module")
def spring_model(spring):
    return model_of(spring, 3, 450)[0]


def test_long_runs_of_a_curved_plant_beat_a_linear_models(spring_model):
    found = held_out_forecast(spring_model, 100)
    error = found.error(0, 100)
    assert error.model < error.linear / 5 < error.unchanged


@settings(max_examples=5)
@given(st.floats(-1e3, 1e3), st.floats(1, 30))
def test_no_correction_makes_a_rollout_run_away(spring_model, start, factor):
    """There are no walls here, and the correction is far too strong."""
    ensemble = spring_model.dynamics.select([0])
    ensemble.weights[2].mul_(factor)
    readings, state = torch.full((1, 1, 2), start), ensemble.start(torch.full((1, 1, 3, 3), start))
    for _ in range(300):
        readings, state = ensemble.step(state, torch.zeros(1, 1, 1), readings)
    assert readings.abs().max() < 1e4


def test_a_plant_that_is_unstable_stays_so_in_its_model(tmp_path):
    random, level, rows = np.random.default_rng(0), 0.0, []
    for _ in range(1500):
        rows.append((level, action := random.normal(0, 0.3) - 0.5 * level))
        level = 1.05 * level + 0.3 * action + 0.01 * random.normal()
    levels, actions = np.array(rows).T
    model, _ = model_of(log_of(tmp_path, levels[:, None], actions), 2)
    ensemble = model.dynamics
    window = torch.tensor([[0.1 / 1.05, 0], [0.1, 0]]).expand(2, 1, 2, 2)
    level, state = window[:, :, -1, :1], ensemble.start(window)
    for _ in range(10):
        level, state = ensemble.step(state, torch.zeros(2, 1, 1), level)
    assert level.flatten() == pytest.approx([0.1 * 1.05**10] * 2, rel=0.15)


def test_every_row_is_learned_from_and_held_out(spring):
    for members in (2, 3, 8, 20):
        counts = folds(spring, members)
        assert counts.any(0).all()
        assert (counts == 0).any(0).all()
        assert (counts == 0).any(1).all()


def loop_model(folder, **plant):
    dataset = loop_dataset(folder, operate(pi_controller(1, 0.1), 3000, **plant))
    return model_of(PlantLog(dataset, np.arange(2998), Roles(loads=[2], setpoints=[1])), 8, 300)


def gains(model):
    (response,) = step_responses(model, 128)
    return response.changes[:, -1, 0] / response.size


def with_sign(model, regression, sign):
    signs = list(known_signs({"valve": {"level": sign}}, model.log))
    ensemble, against = obeying(model, regression, signs)
    return Simulator(model.actuator, ensemble, model.reward, model.log), against


def test_a_closed_loop_gives_the_plant_and_a_wrong_sign_is_named(tmp_path):
    model, regression = loop_model(tmp_path)
    assert gains(model) == pytest.approx([GAIN] * 2, rel=0.03)
    right, against = with_sign(model, regression, "+")
    assert (gains(right).tolist(), against) == (gains(model).tolist(), [])
    wrong, against = with_sign(model, regression, "-")
    assert (gains(wrong) < 0).all()
    assert against == ["that valve raises level"]


@pytest.mark.parametrize("sign", "+-")
def test_a_log_that_leaves_the_sign_open_takes_the_engineers(tmp_path, sign):
    """The controller is a proportional one, so the plant and its inverse explain the log alike."""
    random, level, rows = np.random.default_rng(0), 0.0, []
    for _ in range(1500):
        rows.append((level, action := -0.5 * level))
        level = 0.9 * level + 0.3 * action + 0.1 * random.normal()
    levels, actions = np.array(rows).T
    model, regression = model_of(log_of(tmp_path, levels[:, None], actions), 2)
    (action,), (reading,) = model.log.spaces.action.labels, ["observation[0]"]
    signs = list(known_signs({action: {reading: sign}}, model.log))
    ensemble, against = obeying(model, regression, signs)
    told = Simulator(model.actuator, ensemble, model.reward, model.log)
    assert (gains(told) * int(f"{sign}1") > 0).all()
    assert not against
    errors = [held_out_forecast(each, 1).error(0, 1).model for each in (told, model)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)


@pytest.mark.parametrize(("record", "most"), [("emps", 2), ("silverbox", 16)])
def test_spare_lags_that_would_unsettle_a_model_are_left_out(tmp_path, public_logs, record, most):
    """The stage's longer linear models are all unstable, and the circuit's log is almost exact."""
    columns = {"observation": ["y0"], "action": ["u0"]}
    path = public_logs / "plants" / record / "train.csv"
    data = {"path": str(path), "columns": columns, "reward": "0"}
    ingested = rlpipe.run({"name": "stage", "store": str(tmp_path), "data": data}, until="ingest")
    dataset = Dataset(Path(ingested.ingest.path))
    assert 2 <= lags_of_model(PlantLog(dataset, np.arange(len(dataset.table)))) <= most
