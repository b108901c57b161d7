import numpy as np
import pandas as pd
import pytest
from support.cli import rlpipe
from support.relay import random_rows, relay_pipeline
from support.toy import tiny_pipeline

from rlpipe.data.dataset import Dataset
from rlpipe.team.roster import Roster


def ingested(folder, rows=None, *overrides, **sections):
    file = relay_pipeline(folder, rows, **sections)
    result = rlpipe("ingest", file, "--json", *(f"--set={each}" for each in overrides)).json
    return result, Dataset(folder / result["path"])


def test_the_agents_rows_become_the_teams_steps(tmp_path):
    rows = random_rows(5)
    result, dataset = ingested(tmp_path, rows)
    # The last step is cut off with no next observation, so it gives no transition.
    assert (result["episodes"], result["transitions"], result["action"]) == (5, 15, "joint:2")
    assert result["mean_return"] == pytest.approx(rows.reward.sum() / 2 / 5)
    layout, table, roster = dataset.layout, dataset.table, Roster.of(dataset.spaces)
    rows = rows[rows.step < 3].sort_values(["episode", "step", "agent"])
    now, after = (roster.blocks(table[:, s]) for s in (layout.observation, layout.next_observation))
    assert (now[..., 4:].reshape(-1, 3) == rows.filter(like="obs").to_numpy()).all()
    assert (now[..., :4] == [1, 1, 1, 0]).all()
    assert table[:, layout.action].ravel().tolist() == rows.action.tolist()
    assert table[:, layout.reward].tolist() == rows.reward[::2].tolist()
    assert (after[0::3] == now[1::3]).all()
    assert not after[2::3, 1].any()  # the rover has left, and the base plays on
    assert after[2::3, 0, 0].all()
    assert not table[:, layout.terminated].any()
    assert table[:, layout.last].tolist() == [0, 0, 1] * 5


def test_shuffled_rows_and_other_names_give_the_same_steps(tmp_path):
    rows = random_rows(5)
    _, clean = ingested(tmp_path / "clean", rows)
    rows = rows.sample(frac=1, random_state=0).rename(columns={"agent": "Who"})
    rows.loc[0, "episode"] = "run\N{NO-BREAK SPACE}0"
    _, shuffled = ingested(tmp_path / "shuffled", rows, "data.columns.agent=who")
    assert sorted(map(bytes, shuffled.table)) == sorted(map(bytes, clean.table))


def test_a_step_that_lacks_an_agent_is_left_out_and_cuts_the_episode(tmp_path):
    rows = random_rows(3)
    result, dataset = ingested(tmp_path, rows.drop(rows.query("step == 1").index[0]))
    assert "incomplete-steps" in [finding["kind"] for finding in result["findings"]]
    assert dataset.episodes["length"].tolist() == [1, 3, 3]


def test_an_agent_that_is_missing_at_the_start_is_reported_and_joins(tmp_path):
    result, dataset = ingested(tmp_path, random_rows(3).drop(0))
    assert "late-agents" in [finding["kind"] for finding in result["findings"]]
    first, second = dataset.table[:2]
    assert not first[7:14].any()
    assert (first[dataset.layout.next_observation] == second[dataset.layout.observation]).all()


def test_files_that_reuse_episode_ids_stay_apart_and_the_window_counts_episodes(tmp_path):
    other = random_rows(6).query("episode >= 'run 3'").assign(episode=random_rows(3).episode.values)
    other.to_csv(tmp_path / "more.csv", index=False)
    result, _ = ingested(tmp_path, random_rows(3), "data.path=*.csv")
    assert (result["episodes"], result["transitions"]) == (6, 18)
    result, _ = ingested(tmp_path, random_rows(3), "data.path=*.csv", "data.window.episodes=3")
    assert result["mean_return"] == pytest.approx(other.reward.sum() / 2 / 3)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_recording_is_read_back_as_it_was_played(tmp_path, suffix):
    file, log = relay_pipeline(tmp_path), tmp_path / f"recorded.{suffix}"
    recorded = rlpipe("record", file, "--out", log, "--episodes", 4, "--json").json
    result, dataset = ingested(tmp_path, None, f"data.path={log.name}")
    assert (result["transitions"], result["mean_return"]) == (16, recorded["mean_return"])
    layout, table = dataset.layout, dataset.table
    goes_on = table[:-1, layout.last] == 0
    assert (table[:-1, layout.next_observation] == table[1:, layout.observation])[goes_on].all()


def test_retraining_learns_from_new_rows_and_earlier_frames(tmp_path):
    sections = {"finetune": {"frames": 20}, "retrain": {"keep_experience": 1}}
    sections["data"] = {"settle_seconds": 0}
    file = relay_pipeline(tmp_path, random_rows(5), **sections)
    assert [rlpipe("retrain", file, "--json").json["retrained"] for _ in range(2)] == [True, False]
    random_rows(7).to_csv(tmp_path / "log.csv", index=False)
    assert rlpipe("retrain", file, "--json").json["ingest"]["transitions"] == 7 * 3 + 20


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.drop(columns="agent"), "data.columns.agent"),
        (lambda rows: rows.replace({"agent": {"base": "tower"}}), "line 3, column 'agent'"),
        (lambda rows: rows.query("agent == 'base'"), "No row is of 'rover'"),
        (lambda rows: rows.drop(columns="obs_2"), "3 values in the widest agent"),
        (lambda rows: rows.assign(action=3, action_mask_3=1), "base has only the choices 0 to 2"),
        (lambda rows: rows.assign(reward=np.nan), "not finite"),
        (lambda rows: pd.concat([rows, rows.assign(action=0)]), "tell the episodes apart"),
    ],
)
def test_a_wrong_log_is_refused_with_its_cause(tmp_path, spoil, message):
    outcome = rlpipe("run", relay_pipeline(tmp_path, spoil(random_rows(3))))
    assert outcome.status == 2
    assert message in outcome.err


def test_kinds_do_not_mix(tmp_path):
    team = relay_pipeline(tmp_path / "team")
    policy = rlpipe("pretrain", team, "--json").json["policy"]
    control = tiny_pipeline(tmp_path / "control")
    for arguments, message in [
        (("finetune", control, "--from", policy), "is of `kind: team`, where control is needed"),
        (("validate", control, "--from", policy), "is of `kind: team`"),
        (("run", team, "--set", "env=gymnasium.envs.toy_text:TaxiEnv"), "ParallelEnv is needed"),
    ]:
        outcome = rlpipe(*arguments)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
