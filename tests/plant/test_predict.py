"""`rlpipe predict`, on a log that has no reward."""

import json

import numpy as np
import pandas as pd
import pytest
from support.cli import rlpipe as command
from support.loop import SMALL, loop_pipeline, operate, pi_controller

import rlpipe

KNOWN = 20


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    data = {"reward": None, "known_ahead": {"level_sp": "5min"}}  # which no plan has to hold
    return loop_pipeline(folder, operate(pi_controller(), 2000), data=data)


@pytest.fixture(scope="module")
def truth():
    table = operate(pi_controller(0.6, 0.05), 200, seed=7).round(4)
    times = pd.date_range("2025-06-01", periods=200, freq="min").astype(str)
    return table.assign(time=times)[["time", "valve", "load", "level", "level_sp"]]


@pytest.fixture
def plan(truth):
    return truth.assign(level=truth.level[:KNOWN])


def predict(pipeline, plan, folder, **dialect):
    plan.to_csv(folder / "plan.csv", index=False, **dialect)
    return command("predict", pipeline, folder / "plan.csv", "--out", folder / "out.csv", "--json")


def test_a_plan_is_filled_in_and_its_band_holds_the_truth(pipeline, plan, truth, tmp_path):
    assert predict(pipeline, plan, tmp_path).json["rows"] == len(plan) - KNOWN
    out = pd.read_csv(tmp_path / "out.csv")
    assert list(out) == ["time", "level", "level.low", "level.high", "level_sp", "load", "valve"]
    assert list(out.time) == list(truth.time)
    given = ["level_sp", "load", "valve"]
    np.testing.assert_allclose(out[given], truth[given], atol=1e-4)
    np.testing.assert_allclose(out.level[:KNOWN], truth.level[:KNOWN], atol=1e-4)
    assert (out.level - truth.level).abs().mean() < 0.1 < truth.level.std() / 10
    assert truth.level.between(out["level.low"], out["level.high"])[KNOWN:].mean() > 0.9
    assert (out["level.high"] - out["level.low"]).max() < 0.6


def test_an_action_first_acts_after_its_row_and_the_dead_time(pipeline, plan, tmp_path):
    outs = []
    for name, step in (("plain", 0), ("stepped", 10)):
        (tmp_path / name).mkdir()
        changed = plan.assign(valve=plan.valve + step * (plan.index >= 50))[:60]
        predict(pipeline, changed, tmp_path / name, sep=";", decimal=",")
        outs.append(pd.read_csv(tmp_path / name / "out.csv").level)
    change = outs[1] - outs[0]
    assert (change[:51] == 0).all()
    assert change[51:54].abs().max() < 0.15 < 1 < change[54]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda plan: plan.assign(load=plan.load.mask(plan.index == 70)), "line 72: load is empty"),
        (lambda plan: plan.assign(level=np.nan), "no row has every reading"),
        (lambda plan: plan[:KNOWN], "none is to predict"),
        (lambda plan: plan.drop(range(60, 70)), "after a gap in time"),
        (lambda plan: plan[::5], "300 s apart"),
        (lambda plan: plan.drop(columns="valve"), "valve"),
    ],
)
def test_a_plan_that_cannot_be_followed_is_refused(pipeline, plan, tmp_path, spoil, message):
    outcome = predict(pipeline, spoil(plan), tmp_path)
    assert (outcome.status, (tmp_path / "out.csv").exists()) == (2, False)
    assert message in outcome.err


def test_a_plan_beyond_the_log_is_warned_of_and_no_file_is_overwritten(pipeline, plan, tmp_path):
    assert "valve leaves its logged range" in predict(pipeline, plan.assign(valve=99), tmp_path).err
    assert "exists already" in predict(pipeline, plan, tmp_path).err


def test_a_log_with_no_reward_gives_a_model_and_no_policy(pipeline):
    assert list(command("fit", pipeline, "--json").json["errors"]) == ["level"]
    with pytest.raises(rlpipe.InputError, match="there is no reward"):
        rlpipe.run(pipeline)


def test_a_sign_that_names_no_reading_is_refused(pipeline):
    signs = json.dumps(SMALL["simulator"] | {"signs": {"valve": {"levle": "+"}}})
    outcome = command("fit", pipeline, "--set", f"simulator={signs}", "--json")
    assert "simulator.signs" in outcome.err
    assert "level" in outcome.err
