"""Which columns of a table are choices, and which minimum run times it shows."""

import numpy as np
import pandas as pd
import pytest
from support.cli import rlpipe as command
from support.logs import look, read

import rlpipe
from rlpipe.ingest.checks.holds import shortest_run

ROWS = 3000
RANDOM = np.random.default_rng(0)
DRIFT = np.sin(np.arange(ROWS) / 50)


def table(folder, **actions):
    time = pd.date_range("2025-01-01", periods=ROWS, freq="min")
    frame = pd.DataFrame({"time": time, "temp": 21 + DRIFT, **actions, "reward": -abs(DRIFT)})
    frame.to_csv(folder / "log.csv", index=False)
    return folder / "log.csv", {"observation": ["temp"], "action": list(actions)}


def staged(hold):
    """Up and down one stage at a time, at random moments after `hold` steps."""
    random = np.random.default_rng(1)
    return np.repeat(np.resize([0, 1, 2, 1], 500), hold - 1 + random.geometric(0.2, 500))[:ROWS]


def pipeline(folder, limits, **actions):
    _, columns = table(folder, **actions)
    text = f"name: t\ndata: {{path: log.csv, columns: {columns}}}\nlimits: {limits}\n"
    (folder / "pipeline.yaml").write_text(text + "simulator: null\npretrain: {steps: 5}\n")
    return folder / "pipeline.yaml"


@pytest.mark.parametrize(
    ("column", "bounds", "values"),
    [
        (RANDOM.choice(["on", "off"], ROWS), None, (0, 1)),
        (RANDOM.integers(1, 4, ROWS), [0, 3], (1, 2, 3)),
        (RANDOM.choice([0, 0.3, 0.7], ROWS), None, (0, 0.3, 0.7)),
        (np.round(50 + 40 * DRIFT), None, ()),
        (np.round(50 + 2 * DRIFT), None, ()),
        (np.round(3 + 3 * DRIFT), [0, 100], ()),
        (RANDOM.choice([40, 60], ROWS), None, ()),
    ],
)
def test_a_choice_is_told_from_an_amount_in_whole_numbers(tmp_path, column, bounds, values):
    log, columns = table(tmp_path, other=DRIFT, it=column)
    bounds = bounds and [[-1, bounds[0]], [1, bounds[1]]]
    action = read(log, columns=columns, action_bounds=bounds).dataset.spaces.action
    assert [part.values for part in action.parts] == [(), values]
    assert not action.remembers


def test_a_lone_valve_in_whole_percent_is_an_amount(tmp_path):
    log, columns = table(tmp_path, valve=np.round(30 + 30 * DRIFT))
    assert look(log, columns=columns).action == "continuous:1"


def test_a_discrete_answer_has_the_log_s_name(tmp_path):
    log, _ = table(tmp_path, action_0=RANDOM.integers(3, size=ROWS))
    frame = pd.read_csv(log).rename(columns={"temp": "obs_0", "action_0": "action_gear"})
    frame.assign(obs_1=DRIFT**2).to_csv(log, index=False)
    (tmp_path / "pipeline.yaml").write_text(
        "name: t\ndata: {path: log.csv}\npretrain: {steps: 5}\nsimulator: null\n"
    )
    policy = command("pretrain", tmp_path / "pipeline.yaml", "--json").json["policy"]
    assert list(rlpipe.load_controller(policy).step(np.array([21.0, 0])).action) == ["action_gear"]


def test_inspect_shows_the_parts_and_limits_correct_them(tmp_path):
    actions = {"valve": 50 + 40 * DRIFT, "stages": staged(10), "pump": (DRIFT > 0) * 1}
    shown = command("inspect", pipeline(tmp_path, {}, **actions)).out
    assert "a choice of 0, 1, 2, moving by at most 1, held for 10 steps" in " ".join(shown.split())
    limits = {"stages": {"min_hold": "15min", "values": [0, 1, 2, 3]}, "pump": {"step": 0.5}}
    parts = command("inspect", pipeline(tmp_path, limits, **actions), "--json").json["action_parts"]
    assert parts["stages"] == "a choice of 0, 1, 2, 3, moving by at most 1, held for 15 steps"
    assert parts["pump"] == "an amount from 0 to 1 in steps of 0.5"


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"stages": {"values": [0, 1]}}, "does not fit stages, which is a choice of 0, 1"),
        ({"stages": {"min": 5}}, "limits.stages: that leaves nothing of a choice of 0, 1, 2"),
        ({"stages": {"max_move": 0.5}}, "limits.stages: `max_move: 0.5` is less than its step"),
        ({"temp": {"min_hold": 3}}, "`min_hold` is for actions, and temp is a reading"),
    ],
)
def test_a_limit_that_does_not_fit_names_its_part(tmp_path, limits, message):
    outcome = command("pretrain", pipeline(tmp_path, limits, valve=DRIFT, stages=staged(3)))
    assert outcome.status == 2
    assert message in " ".join(outcome.err.split())


def test_a_minimum_run_time_is_found_only_where_it_is_plain():
    random = np.random.default_rng(0)
    timed = 9 + random.geometric(0.2, 300)
    assert shortest_run(timed) == shortest_run(np.append(timed, [1, 4, 4])) == 10
    assert shortest_run(np.maximum(random.normal(33, 10, 600).astype(int), 10)) == 10
    assert shortest_run(timed[:10]) == 1
    assert shortest_run(np.resize([600, 840], 100)) == 1  # a schedule
    assert shortest_run(random.normal(40, 4, 100).astype(int)) == 1  # a thermostat's own cycle
    by_chance = [shortest_run(random.geometric(0.02, 40)) > 1 for _ in range(500)]
    assert np.mean(by_chance) < 0.01
