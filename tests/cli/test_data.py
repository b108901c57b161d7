import json

import minari
import numpy as np
import pytest
from support.cli import rlpipe
from support.logs import write_csv
from support.toy import tiny_pipeline

from rlpipe.policy.policy import load_policy


def test_inspect_shows_roles_as_plain_text_and_takes_settings(tmp_path):
    path = write_csv(tmp_path / "log.csv", "[bold]t[/bold],valve,spare", "1,.5,0", "2,.25,0")
    columns = "data.columns={observation: '[bold]*', action: valve}"
    shown = rlpipe("inspect", path, "--set", columns, "--set", "data.reward=valve * 4")
    assert shown.status == 0
    for words in ("log.csv: CSV, 2 rows", "'[bold]t[/bold]'", "'spare'", "mean 3", "action_bounds"):
        assert words in shown.out


def test_inspect_describes_a_log_with_errors_and_exits_with_2(tmp_path):
    path = write_csv(tmp_path / "log.csv", "obs,action,reward", "1,.5,1", "2,.5,", "3,.5,1")
    outcome = rlpipe("inspect", path, "--json")
    finding = json.loads(outcome.out)["findings"][0]
    assert outcome.status == 2
    assert [finding[key] for key in ("level", "file", "row", "column")] == [
        "error",
        "log.csv",
        3,
        "reward",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing.h5"], "does not exist"),
        (["inspect", "x.h5", "--set", "data.bad_row=drop_rows"], "bad_rows"),
        (["record", "Pendulm-v1", "--out", "log.h5"], "unknown environment"),
        (["record", "Pendulum-v1", "--out", "log.txt"], ".parquet"),
        (["record", "Pendulum-v1", "--out", "taken.h5"], "not overwritten"),
        (["record", "Pendulum-v1", "--out", "log.h5", "--episodes", "0"], "episodes"),
        (["record", "Pendulum-v1", "--out", "log.h5", "--policy", "taken.h5"], "taken.h5"),
    ],
)
def test_wrong_input_exits_with_2_and_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.h5").write_text("mine")
    outcome = rlpipe(*arguments)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_recorded_log_replays_in_the_environment_that_minari_recovers(tmp_path):
    out = tmp_path / "cartpole-v0"
    recorded = rlpipe("record", "CartPole-v1", "--out", out, "--episodes", 3, "--json").json
    seen = rlpipe("inspect", out, "--json").json
    assert (seen["episodes"], seen["terminals"], seen["env"]) == (3, 3, "CartPole-v1")
    assert seen["mean_return"] == pytest.approx(recorded["mean_return"])
    loaded = minari.MinariDataset(out / "data")
    env, episode = loaded.recover_environment(), loaded[0]
    env.reset()
    env.unwrapped.state = episode.observations[0]
    replayed = [env.step(action)[0] for action in episode.actions]
    np.testing.assert_allclose(replayed, episode.observations[1:], atol=1e-4)


def test_recording_from_a_policy_logs_its_actions_and_repeats(tmp_path):
    pipeline = tiny_pipeline(tmp_path, pretrain={"steps": 10, "eval_interval": 0})
    policy = rlpipe("pretrain", pipeline, "--json").json["policy"]

    def deviations(name, noise):
        options = ["--out", tmp_path / name, "--episodes", 20, "--noise", noise]
        assert rlpipe("record", pipeline, "--policy", policy, *options).status == 0
        log = np.load(tmp_path / name)
        return (log["actions"] - load_policy(policy)(log["observations"])) / [50, 2]

    np.testing.assert_allclose(deviations("exact.npz", 0), 0, atol=1e-5)
    noisy = deviations("a.npz", 0.1)
    assert noisy.std(0) == pytest.approx([0.1, 0.1], abs=0.02)
    np.testing.assert_array_equal(deviations("b.npz", 0.1), noisy)
    misfit = rlpipe("record", "Pendulum-v1", "--policy", policy, "--out", tmp_path / "c.csv")
    assert (misfit.status, "does not fit" in misfit.err) == (2, True)


def test_an_override_may_start_with_a_percent_sign_or_a_backtick(tmp_path):
    lines = ["time,obs,action", "01/02/2025 23:00,1,.5", "02/02/2025 00:00,2,.5"]
    options = ["--set", "data.time_format=%d/%m/%Y %H:%M", "--set", "data.reward=`obs` * 2"]
    found = rlpipe("inspect", write_csv(tmp_path / "log.csv", *lines), *options, "--json").json
    assert (found["period"], found["mean_return"]) == (3600, 6)
