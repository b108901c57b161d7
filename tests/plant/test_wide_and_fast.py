"""Logs with far more sensors, or far more rows, than the plant calls for."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from support.cli import rlpipe as command
from support.loop import DELAY, loop_pipeline, operate, pi_controller

import rlpipe
from rlpipe.data.dataset import Dataset
from rlpipe.plant.stored import Fitted


def test_unrelated_sensors_cost_no_memory_and_move_no_action(tmp_path):
    random, table = np.random.default_rng(0), operate(pi_controller(), 3000)
    wander = lfilter([1], [1, -0.98], random.normal(size=(60, 3000)))
    others = {f"other_{n}": each for n, each in enumerate(wander)}
    # Nothing names this one, but the valve moves it.
    table = table.assign(**others, outflow=table.valve.shift(2).bfill() + wander[0][::-1] / 20)
    given = ["level_sp", "load"]
    columns = {
        "observation": list(table.drop(columns="valve")),
        "action": "valve",
        "exogenous": given,
    }
    simulator = {"members": 2, "judges": 2, "steps": 5}
    file = loop_pipeline(tmp_path, table, {"columns": columns}, history="auto", simulator=simulator)
    result = rlpipe.run(file, ["finetune.steps=2"], until="finetune")
    assert min(result.fit.lags, result.fit.history) > DELAY
    assert list(result.fit.errors) == ["level", "outflow"]
    roles = Fitted.load(Path(result.fit.path), Dataset(Path(result.ingest.path))).description.roles
    assert roles.unrelated == tuple(range(3, 63))

    def actions(rows):
        controller = rlpipe.load_controller(result.finetune.policy)
        return [controller.step(row) for row in rows[100:120].to_dict("records")]

    plain, shaken = (
        actions(table),
        actions(table.assign(**dict(zip(others, 99 * wander, strict=True)))),
    )
    assert [each.action for each in plain] == [each.action for each in shaken]
    assert {each.status for each in shaken} == {"ok"}


def fast_log(folder, lag, rows=46_000, drift=0.0):
    """A row each second, of a loop whose plant has this lag in seconds."""
    random = np.random.default_rng(0)
    setpoint = random.uniform(30, 50, rows)[np.arange(rows) // (8 * lag)]
    load = 3 * np.sin(np.arange(rows) / 3000)
    level = lfilter([1 / lag], [1, 1 / lag - 1], setpoint - 40) + 40
    valve = (setpoint - load) / 0.8
    table = pd.DataFrame(
        {"level": level + drift * load, "level_sp": setpoint, "load": load, "valve": valve}
    )
    table.level += random.normal(0, 0.05, rows)
    file = loop_pipeline(folder, table[:2])
    table.assign(time=pd.date_range("2025-01-01", periods=rows, freq="s")).to_parquet(
        folder / "log.parquet"
    )
    return file


def period_of(file, *overrides):
    settings = [word for each in ("data.path=log.parquet", *overrides) for word in ("--set", each)]
    return command("ingest", file, *settings, "--json").json["period"]


def test_a_log_far_faster_than_its_plant_is_slowed_and_stays_so(tmp_path):
    assert period_of(fast_log(tmp_path, lag=300)) == 15
    assert period_of(fast_log(tmp_path, lag=600, rows=91_000)) == 15, "the champion's period"


@pytest.mark.parametrize("setting", ["data.grid=1s", "service.period=1s", "gate.baseline=old:act"])
def test_a_period_that_the_file_gives_stays(tmp_path, setting):
    assert period_of(fast_log(tmp_path, lag=300, rows=31_000), setting) == 1


def test_a_slow_load_does_not_slow_a_quick_plant(tmp_path):
    assert period_of(fast_log(tmp_path, lag=10, drift=5)) == 1
