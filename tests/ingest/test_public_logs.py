import json
from pathlib import Path

import numpy as np
import pytest
from support.cli import rlpipe
from support.logs import look, said

from rlpipe.errors import InputError

# The transitions that each log allows, and the finding that its trap must give.
LOGS = {
    "coach/acrobot_dataset.csv": (9804, "no-terminal-flag"),
    "d3rlpy-old/pendulum_replay.h5": (99502, "late-rewards"),
    "d3rlpy/cartpole_random_v1.1.0.h5": (99998, "doubled-terminals"),
    "d3rlpy/cartpole_replay_v1.1.0.h5": (99732, "doubled-terminals"),
    "d3rlpy/pendulum_random_v1.1.0.h5": (99000, "dropped"),
    "d3rlpy/pendulum_replay_v1.1.0.h5": (99000, "dropped"),
    "d4rl/halfcheetah_medium-v2.hdf5": (2000, None),
    "d4rl/halfcheetah_medium.hdf5": (1896, "timeouts-as-terminals"),
    "d4rl/hopper_medium-v2.hdf5": (911, None),
    "d4rl/hopper_medium.hdf5": (524, None),
    "d4rl/hopper_medium_replay-v1.hdf5": (49, None),
    "d4rl/walker2d_medium-v2.hdf5": (2000, None),
    "imitation/cartpole_rollouts.npz": (26964, "timeouts-as-terminals"),
    "imitation/pendulum_rollouts.npz": (11200, "timeouts-as-terminals"),
    "minari/D4RL/door/human-v2": (6729, "outlasts-limit"),
    "reagent/pendulum_eval.json.bz2": (8600, "sorted"),
    "reagent/pendulum_pre_timeline.json.gz": (5970, "actions-outside"),
    "rllib/cartpole-v1_large": (4137, "timeouts-as-terminals"),
    "rllib/cartpole_large.json": (4137, "timeouts-as-terminals"),
    "rllib/cartpole_small.json": (102, "merged-flag"),
    "rllib/cartpole_small_rows.json": (102, "merged-flag"),
    "rllib/pendulum-v1_enormous": (16231, "normalized-actions"),
    "sb-gail/expert_cartpole.npz": (49427, "no-terminal-flag"),
    "sb-gail/expert_pendulum.npz": (19900, "no-terminal-flag"),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")


@pytest.mark.parametrize("path", LOGS)
def test_inspect_gives_the_known_figures(public_logs, path):
    entries = json.loads((public_logs / "expected.json").read_text())
    expected = next(entry for entry in entries if entry["path"] == path)
    env = [] if "door" in path else ["--env", expected["env"]]
    found = rlpipe("inspect", public_logs / path, *env, "--json").json
    transitions, trap = LOGS[path]
    assert found["episodes"] == expected["episodes"]
    assert found["mean_return"] == pytest.approx(expected["mean_return"], abs=2e-3)
    assert (found["observation_size"], found["action"]) == (expected["obs_dim"], expected["action"])
    assert found["transitions"] == transitions
    kinds = [finding["kind"] for finding in found["findings"]]
    assert trap in kinds if trap else not kinds


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("d3rlpy-old/pendulum_replay.h5", []),
        ("rllib/pendulum-v1_enormous", ["--set", "data.normalized_actions=true"]),
        ("reagent/pendulum_eval.json.bz2", []),
        ("imitation/pendulum_rollouts.npz", []),
    ],
)
def test_transitions_obey_the_pendulums_equations(public_logs, tmp_path, path, options):
    out = tmp_path / "log.npz"
    rlpipe("convert", public_logs / path, "--env", "Pendulum-v1", "--out", out, *options)
    log = np.load(out)
    (cosine, sine, speed), torque = log["observations"].T, log["actions"][:, 0]
    cost = np.arctan2(sine, cosine) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    np.testing.assert_allclose(log["rewards"], -cost, atol=2e-4)
    faster = np.clip(speed + (15 * sine + 3 * torque) * 0.05, -8, 8)
    np.testing.assert_allclose(log["next_observations"][:, 2], faster, atol=1e-3)
    assert not log["terminals"].any()


@pytest.mark.parametrize(
    ("path", "env", "data", "terminals"),
    [
        ("imitation/cartpole_rollouts.npz", "CartPole-v1", {}, 42),
        ("imitation/cartpole_rollouts.npz", None, {}, 42),
        ("rllib/cartpole_large.json", "CartPole-v0", {}, 1),
        ("rllib/cartpole_large.json", "CartPole-v1", {}, 1),
        ("coach/acrobot_dataset.csv", "Acrobot-v1", {"ends": "short"}, 17),
        ("d3rlpy/cartpole_replay_v1.1.0.h5", None, {}, 1582 - 134),
    ],
)
def test_only_true_ends_are_terminal(public_logs, path, env, data, terminals):
    assert look(public_logs / path, env, **data).terminals == terminals


def test_packed_rllib_observations_are_refused(public_logs):
    with pytest.raises(InputError, match=r"pickle.*output_compress_columns"):
        look(public_logs / "rllib/pendulum_small_packed.json")


def test_episodes_that_run_on_after_the_fall_are_reported_and_can_be_ended(public_logs):
    path = public_logs / "bonsai/cartpole_at_st.csv"
    summary = look(path, "CartPole-v1")
    assert (summary.transitions, summary.mean_return) == (4900, None)
    assert "state_angle_position" in said(summary, "observations-outside")
    assert "data.reward" in said(summary, "no-reward")
    ended = look(
        path, "CartPole-v1", reward="1", terminal="abs(next(state_angle_position)) > .2095"
    )
    assert (ended.episodes, ended.terminals) == (100, 98)
    assert not said(ended, "observations-outside")


def test_a_folder_with_its_licence_and_sources_is_merged(public_logs):
    summary = look(public_logs / "reagent", "Pendulum-v1")
    assert (summary.episodes, summary.transitions) == (73, 8600 + 5970)
    assert "SOURCE.tsv" in said(summary, "not-a-log")


def test_the_air_handler_pipeline_keeps_its_rows_and_trains(public_logs, tmp_path):
    pipeline = Path(__file__).parents[2] / "datasets/air_handler.yaml"
    settings = [f"data.path={public_logs}/hvac/AHU7.csv", f"store={tmp_path}", "pretrain.steps=20"]
    settings += ["simulator=null", "history=1"]
    options = [word for setting in settings for word in ("--set", setting)]
    assert rlpipe("ingest", pipeline, *options, "--json").json["transitions"] >= 0.95 * 10213
    assert rlpipe("pretrain", pipeline, *options, "--json").json["updates"] == 20
