"""Every kind of Gymnasium action space, from `record` to a champion and its ONNX file."""

import json

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from support.cli import rlpipe as command
from support.logs import read
from support.panel import SPACES, Panel, controls, panel_pipeline
from support.training import Toy

import rlpipe
from rlpipe.data.dataset import Dataset, write_dataset
from rlpipe.data.writers import write_log
from rlpipe.envs.spaces import action_of, space_of, spaces_of
from rlpipe.errors import InputError
from rlpipe.policy.agent import load_agent

QUICK = {"steps": 200, "learning_rate": 1e-2, "beta": 10, "target_rate": 0.1, "eval_interval": 0}
DIALS = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]])


@pytest.mark.parametrize("space", SPACES)
def test_a_recorded_log_becomes_a_champion_that_has_learned(tmp_path, space):
    finetune = {"frames": 40, "eval_interval": 0, "learning_starts": 10}
    sections = {"pretrain": QUICK, "finetune": finetune, "gate": {"must_beat_baseline": None}}
    file = panel_pipeline(tmp_path, space, gamma=0.1, validation={"episodes": 8}, **sections)
    result = rlpipe.run(file)
    assert result.promote.version == 1
    policy = rlpipe.load_policy(result.promote.policy)
    actions = [policy(dials) for dials in DIALS]
    assert all(map(SPACES[space].contains, actions))
    values, low, high = np.stack([controls(SPACES[space], action) for action in actions], 1)
    wanted = np.stack([np.resize(dials, values.shape[1]) for dials in DIALS])
    assert abs((values - low) / (high - low) - wanted).mean() < 0.2  # At random, 0.5.

    assert command("export", file, "--out", tmp_path / "policy.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (exported,) = session.run(["action"], {"observation": DIALS})
    np.testing.assert_allclose(exported.reshape(4, -1), values, atol=1e-3)
    if space == "dict":
        names = json.loads(session.get_modelmeta().custom_metadata_map["action_names"])
        assert names == ["pumps.on", "pumps.stages", "valve"]
    if space == "multi_binary":
        assert load_agent(result.promote.policy).actor.body.layer(-1)[1].numel() == 20


@pytest.mark.parametrize("name", SPACES)
def test_actions_go_to_the_environment_and_back(name):
    space, action = SPACES[name], action_of(SPACES[name])
    assert action_of(space_of(action)) == action
    space.seed(0)
    for sample in (space.sample() for _ in range(20)):
        back = action.for_env(action.from_env(sample))
        assert space.contains(back)
        np.testing.assert_array_equal(controls(space, back), controls(space, sample))


@pytest.mark.parametrize("suffix", ["", ".hdf5", ".npz", ".parquet", ".csv", ".jsonl"])
@pytest.mark.parametrize("name", ["dict", "tuple", "multi_discrete"])
def test_every_format_keeps_the_parts_in_their_places(tmp_path, name, suffix):
    spaces = spaces_of(Panel.observation_space, SPACES[name])
    SPACES[name].seed(0)
    actions = np.array([spaces.action.from_env(SPACES[name].sample()) for _ in range(40)])
    seen, ends = np.linspace(0, 1, 82).reshape(41, 2), np.arange(40) == 39
    table = np.column_stack([seen[:-1], seen[1:], actions, seen[1:, 0], ends, ends])
    write_dataset(tmp_path / "dataset", spaces, table.astype(np.float32))
    write_log(Dataset(tmp_path / "dataset"), log := tmp_path / f"log{suffix}")
    back = read(log, {"factory": "support.panel:Panel", "kwargs": {"space": name}})
    np.testing.assert_allclose(back["action"], actions, rtol=1e-6)
    found = read(log).dataset.spaces.action
    assert [part.values for part in found.parts] == [part.values for part in spaces.action.parts]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("name", ["dict", "tuple", "multi_binary", "integer_box"])
def test_minari_s_own_logs_load(tmp_path, monkeypatch, name, data_format):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space, many = SPACES[name], gym.vector.utils.batch_space(SPACES[name], 10)
    many.seed(0)
    actions, ends = many.sample(), np.arange(10) == 9
    taken = [controls(space, each)[0] for each in gym.vector.utils.iterate(many, actions)]
    seen = np.linspace(0, 1, 22, dtype=np.float32).reshape(11, 2)
    episode = EpisodeBuffer(
        observations=seen, actions=actions, rewards=seen[1:, 0], terminations=ends, truncations=ends
    )
    minari.create_dataset_from_buffers(
        "panel-v0",
        [episode],
        action_space=space,
        observation_space=Panel.observation_space,
        data_format=data_format,
    )
    log = read(tmp_path / "panel-v0")
    np.testing.assert_allclose(log["action"], taken, rtol=1e-6)
    assert log.dataset.spaces.action.parts == action_of(SPACES[name]).parts
    assert SPACES[name].contains(log.dataset.spaces.action.for_env(log["action"][0]))


def test_the_guard_lets_a_policy_with_choices_improve(tmp_path):
    finetune = {"frames": 800, "eval_interval": 0, "learning_starts": 20, "critic_warmup": 50}
    sections = {"pretrain": {"steps": 1}, "finetune": finetune, "gamma": 0.1}
    toy = Toy(tmp_path, pipeline=panel_pipeline, **sections)
    assert toy.score(toy.pretrain().policy) < -4
    assert toy.score(toy.finetune().policy) > -2.5


@pytest.mark.parametrize(
    ("space", "limit", "finetune"),
    [
        ("box", {"values": [0, 30.3, 100]}, {"guard": None}),
        ("box", {"step": 10}, {"algorithm": "td3"}),
        ("discrete", {"values": [-1, 1]}, {"algorithm": "dqn"}),
    ],
)
def test_limits_change_what_an_environment_s_part_is(tmp_path, space, limit, finetune):
    sections = {"pretrain": QUICK | {"steps": 50}, "finetune": finetune | {"frames": 40}}
    sections |= {"env": {"kwargs": {"space": space, "min_hold": 3}}}
    sections |= {"limits": {"action[0]": limit | {"min_hold": 3}}}
    toy = Toy(tmp_path, pipeline=panel_pipeline, **sections)
    options = ["--policy", toy.finetune().policy, "--noise", 1, "--episodes", 20]
    assert (
        command(
            "record", tmp_path / "pipeline.yaml", "--out", tmp_path / "new.npz", *options
        ).status
        == 0
    )
    taken = np.load(tmp_path / "new.npz")["actions"].reshape(200, -1)[:, 0]
    assert set(taken) == set(np.float32(limit.get("values", range(0, 101, 10))))


def test_a_policy_with_several_choices_runs_in_torchrl(tmp_path):
    from torchrl.envs import GymWrapper

    toy = Toy(tmp_path, pipeline=panel_pipeline, space="multi_binary", pretrain={"steps": 2})
    policy, env = rlpipe.load_policy(toy.pretrain().policy), GymWrapper(Panel("multi_binary"))
    steps = env.rollout(3, policy.as_tensordict_module(env))
    np.testing.assert_array_equal(steps["action"], policy(steps["observation"].numpy()))


def test_a_mask_over_several_choices_is_refused_and_not_ignored(tmp_path):
    file = panel_pipeline(tmp_path, "multi_discrete")
    outcome = command("pretrain", file, "--set", "env.kwargs.mask=[1,1,0,1,1,1,1]")
    assert "one `Discrete` choice" in " ".join(outcome.err.split())


def test_a_space_that_is_no_array_is_named():
    with pytest.raises(InputError, match=r"part 'say' is Text"):
        action_of(gym.spaces.Dict(say=gym.spaces.Text(5), go=gym.spaces.Discrete(2)))


def test_an_algorithm_that_cannot_take_the_parts_says_so_before_training(tmp_path):
    toy = Toy(tmp_path, pipeline=panel_pipeline, finetune={"algorithm": "td3"})
    with pytest.raises(InputError, match=r"td3 .*pumps.stages is a choice .* sac, iql, cql, ppo"):
        toy.pretrain()


@pytest.mark.parametrize("finetune", [{"guard": None}, {"algorithm": "ppo", "rollout": 20}])
def test_limits_hold_from_recording_to_the_export(tmp_path, finetune):
    limits = {
        "pumps.on": {"min_hold": 4},
        "pumps.stages": {"values": [1, 3]},
        "valve": {"step": 2.5, "max": 81},
    }
    env = {"kwargs": {"space": "dict", "min_hold": 4}}  # which fails on an early switch
    sections = {"pretrain": QUICK, "finetune": finetune | {"frames": 60}}
    toy = Toy(tmp_path, pipeline=panel_pipeline, env=env, limits=limits, gamma=0.1, **sections)
    result = toy.finetune()
    frames = Dataset(result.artifact.path / "frames")
    for log in (toy.dataset, frames):
        on, stages, valve = log.table[:, log.layout.action].T
        assert (set(on), set(stages), set(valve % 2.5)) == ({0, 1}, {1, 3}, {0})
        assert valve.max() <= 80

    from rlpipe.policy.export import to_onnx

    session, run = onnxruntime.InferenceSession(to_onnx(toy.pretrain().policy)), []
    state = np.zeros((64, *session.get_inputs()[2].shape[1:]), np.float32)
    random, position = np.random.default_rng(0), np.full((64, 3), np.nan, np.float32)
    for step in range(30):
        dials = random.integers(2, size=(64, 2)).astype(np.float32)
        dials[(random.random(64) < 0.2) & (step > 0)] = np.nan  # A gap must not end a hold.
        inputs = {"observation": dials, "position": position, "state": state}
        action, state, _ = session.run(None, inputs)
        run.append(action[:, 0])
    changes = [np.flatnonzero(np.diff(one, prepend=-1)) for one in np.transpose(run)]
    assert np.concatenate(list(map(np.diff, changes))).min() == 4


def test_noise_on_a_position_does_not_prolong_its_hold(tmp_path):
    sections = {"pretrain": QUICK | {"steps": 50}, "limits": {"action[0]": {"min_hold": 3}}}
    toy = Toy(tmp_path, pipeline=panel_pipeline, space="box", **sections)
    policy, random = rlpipe.load_policy(toy.pretrain().policy), np.random.default_rng(0)
    state, valve = np.zeros((1, *policy.signature.state_shape)), [50.0]
    for _ in range(12):
        position = [[valve[-1] + random.normal(0, 0.1), np.nan]]
        inputs = {"observation": random.random((1, 2)), "position": position, "state": state}
        outputs = policy.run(inputs)
        state, valve = outputs["next_state"], [*valve, outputs["action"][0, 0]]
    assert np.flatnonzero(np.diff(valve)).tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize("finetune", [{"guard": None}, {"algorithm": "ppo", "rollout": 30}])
def test_an_overridden_action_is_stored_as_it_was_applied(tmp_path, finetune):
    env = {"kwargs": {"space": "box", "operator": [77.0, 0.25]}}
    sections = {"pretrain": QUICK | {"steps": 2}, "finetune": finetune | {"frames": 30}}
    toy = Toy(
        tmp_path, pipeline=panel_pipeline, env=env, limits={"action[0]": {"max": 90}}, **sections
    )
    result = toy.finetune()
    assert result.overrides == 9
    for log in (toy.dataset, Dataset(result.artifact.path / "frames")):
        overridden = (log.table[:10, log.layout.action] == [77, 0.25]).all(1)
        assert np.flatnonzero(overridden).tolist() == [2, 5, 8]
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        trainer.train()
        batch, _ = trainer.collector.replay.latest(30)
    learned = np.isclose(batch.action.numpy(), [77 / 45 - 1, 0.125]).all(1).sum()
    assert learned == (0 if "rollout" in finetune else 9)


def test_an_override_that_does_not_fit_is_named(tmp_path):
    operator = {"valve": [5.0], "pumps": {"on": [1], "stages": 7}}
    file = panel_pipeline(tmp_path)
    override = f"env.kwargs.operator={json.dumps(operator)}"
    outcome = command("record", file, "--out", tmp_path / "new.npz", "--set", override)
    assert "`intervene_action`: 7 does not fit pumps.stages" in " ".join(outcome.err.split())
