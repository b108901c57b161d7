from pathlib import Path

import numpy as np
import pytest
import torch
from support.lagging import STEPS, lagging_pipeline
from support.quick import Quick
from support.toy import Doors, doors_pipeline
from support.training import Toy, episodes_of, same_weights, stop_at

import rlpipe
from rlpipe import load_controller
from rlpipe.data.dataset import Dataset
from rlpipe.data.recording import record
from rlpipe.data.windows import windows
from rlpipe.errors import InputError, RlpipeError
from rlpipe.plant.roles import find_roles
from rlpipe.policy.controller import LiveController
from rlpipe.policy.exported import ExportedPolicy
from rlpipe.policy.header import Header, read_header
from rlpipe.policy.history import Pair
from rlpipe.policy.policy import load_policy
from rlpipe.policy.scaler import Scaler
from rlpipe.spaces.specs import ObservationSpec
from rlpipe.training.experience.batch import BatchBuilder, logged_states
from rlpipe.training.experience.replay import LogReplay
from rlpipe.training.handoff import fresh_header

LIMITED = {
    "limits": {"valve": {"max_move": 0.5, "max": 66}, "level": {"max": 55}},
    "env": {"kwargs": {"max_move": 0.5, "most": 66}},
}
SHORT = {"steps": 20, "eval_interval": 0}


def plant(folder, **sections):
    return Quick(folder, pipeline=lagging_pipeline, **sections)


def header_of(toy):
    return fresh_header(toy.settings, "bc", toy.dataset, Header)


def test_the_log_sets_the_pairs_and_the_size_of_moves(tmp_path):
    toy = plant(tmp_path, env=None, data={"action_bounds": [30, 70]})
    history, valve = header_of(toy).history, toy.dataset.table[:, toy.dataset.layout.action]
    greatest = np.abs(np.diff(valve.reshape(30, -1))).max()
    assert (history.steps, history.pairs) == (5, (Pair(reading=0, setpoint=1),))
    assert history.move_scale == pytest.approx((1.5 * greatest,))
    assert not header_of(Toy(tmp_path / "jumpy", history=3)).history.moves
    assert header_of(plant(tmp_path, history=1)).history is None


@pytest.mark.parametrize(
    ("names", "reward", "pairs"),
    [
        (("TIC1.PV", "TIC1.SP"), None, [(0, 1, 0)]),
        (("Temp (C)", "Temp Setpoint (C)"), None, [(0, 1, 0)]),
        (("a b", "c"), "-(`C` - next(`a b`)) ** 2", [(0, 1, 0)]),
        (("a", "c"), "-abs(next(a) - 65) - abs(a - prev(a))", [(0, None, 65)]),
        (("a", "c"), "-max(next(a) - 85, 0) - abs(2 * a - c)", []),
    ],
)
def test_setpoints_are_told_from_the_formula_or_the_names(tmp_path, names, reward, pairs):
    toy = plant(tmp_path)
    log, data = toy.dataset, toy.settings.data.model_copy(update={"reward": reward})
    log.spaces = log.spaces.model_copy(update={"observation": ObservationSpec.vector(2, names)})
    found = find_roles(data, log).pairs
    assert [(pair.reading, pair.setpoint, pair.level) for pair in found] == pairs


def test_a_setpoint_that_nothing_names_is_told_from_a_reading_that_follows_it(tmp_path):
    toy = plant(tmp_path)
    settings, log = toy.settings.model_copy(update={"data": None}), toy.dataset
    assert find_roles(settings.data, log).pairs == ()  # this controller is too slow to show it
    log.table = log.table[np.arange(len(log.table)) % (STEPS - 1) > 30]
    assert find_roles(settings.data, log).pairs == (Pair(reading=0, setpoint=1),)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"valv": {"max": 5}}, "Did you mean 'valve'"),
        ({"level": {"max_move": 5}}, "level is a reading"),
        ({"valve": {"min": 101}}, "leaves nothing"),
        ({"valve": {"min": 5, "max": 5}}, "should be below"),
    ],
)
def test_limits_that_make_no_sense_are_refused(tmp_path, limits, message):
    with pytest.raises(InputError, match=message):
        header_of(plant(tmp_path, limits=limits))


def test_n_step_batches_have_the_windows_moves_and_penalties_of_their_rows(tmp_path):
    toy = plant(tmp_path, limits={"level": {"max": 55}})
    header, log, length = header_of(toy), toy.dataset, STEPS - 1
    scaler, layout, rows = Scaler(header), log.layout, np.arange(len(log.table))
    table = torch.tensor(log.table)
    one, three = (BatchBuilder(layout, scaler, 0.5, n)(table, torch.tensor(rows)) for n in (1, 3))
    inside = rows[rows % length < length - 3]
    assert torch.equal(one.observation, logged_states(log, scaler, rows))
    assert torch.equal(three.next_observation[inside], one.observation[inside + 3])
    applied = scaler.raw_action(one.action, torch.tensor(windows(log, rows, header.history)))
    torch.testing.assert_close(applied, table[:, layout.action])
    scale = header.limits.readings[0].scale
    excess = ((table[:, layout.next_observation][:, 0] - 55) / scale + 0.1).relu()
    assert 0.1 < (excess > 0).float().mean() < 0.9
    torch.testing.assert_close(
        one.reward, table[:, layout.reward] * scaler.reward_scale - 10 * excess
    )
    summed = sum(0.5**ahead * one.reward[inside + ahead] for ahead in range(3))
    torch.testing.assert_close(three.reward[inside], summed)


@pytest.mark.parametrize(
    ("pretrain", "finetune"),
    [
        ("iql", {"algorithm": "sac", "envs": 2, "n_step": 3}),
        ("cql", {"algorithm": "td3", "random_frames": 30}),
        ("td3_bc", {"algorithm": "ddpg"}),
        ("bc", {"algorithm": "ppo", "rollout": 40}),
    ],
)
def test_limits_hold_in_collection_and_evaluation(tmp_path, pretrain, finetune):
    """The environment fails on any action that breaks them."""
    sections = LIMITED | {"env": LIMITED["env"] | {"subprocesses": False}}
    finetune = finetune | {"frames": 80, "eval_interval": 80, "eval_episodes": 2}
    toy = plant(tmp_path, pretrain=SHORT | {"algorithm": pretrain}, finetune=finetune, **sections)
    frames = Dataset(Path(toy.finetune().path) / "frames")
    assert (frames.table.shape, frames.spaces) == (
        (80, toy.dataset.layout.width),
        toy.dataset.spaces,
    )
    assert np.diff(frames.table[:STEPS, frames.layout.action], axis=0).any()


@pytest.mark.parametrize("task", [lagging_pipeline, doors_pipeline])
def test_the_replay_gives_the_states_and_actions_that_were_collected(tmp_path, task):
    finetune = {"frames": 100, "envs": 2, "eval_interval": 0, "guard": None, "n_step": 1}
    limits = LIMITED["limits"] if task is lagging_pipeline else {}
    sections = {"history": 4, "limits": limits, "env": {"subprocesses": False}}
    collected = []
    with Quick(tmp_path, pipeline=task, finetune=finetune, **sections).trainer(
        "finetune"
    ) as trainer:
        explore = trainer.loss_module.explore

        def watched(state, *others):
            collected.append((state, explore(state, *others)))
            return collected[-1][1]

        trainer.loss_module.explore = watched
        trainer.train()
    batch, last = trainer.collector.replay.latest(100)
    states, actions = map(torch.cat, zip(*collected, strict=True))
    assert torch.equal(batch.observation, states)
    assert torch.equal(batch.action, actions)
    assert torch.equal(batch.next_observation[:-2][~last[:-2]], states[2:][~last[:-2]])


def test_a_stopped_run_resumes_with_its_histories(tmp_path):
    sections = LIMITED | {"pretrain": SHORT, "finetune": {"frames": 70, "eval_interval": 0}}
    whole = plant(tmp_path / "whole", **sections).finetune()
    stopped = Quick(tmp_path / "stopped", stop_at(50), lagging_pipeline, **sections)
    with pytest.raises(RlpipeError):
        stopped.finetune()
    assert same_weights(whole.policy, stopped.finetune().policy)


def test_a_clone_of_the_log_controls_the_plant_in_rollouts_records_and_service(tmp_path):
    pretrain = {"algorithm": "bc", "steps": 200, "eval_interval": 0}
    toy = plant(tmp_path, pretrain=pretrain, limits={"valve": {"max_move": 2}})
    file, actions = toy.pretrain().policy, []
    env = toy.settings.env.model_copy(update={"kwargs": {"max_move": 2}})
    played = episodes_of(
        load_policy(file), env, range(30), on_step=lambda *step: actions.append(step)
    )
    logged = toy.dataset.episodes["return"].mean()
    assert np.mean([episode.total for episode in played]) == pytest.approx(logged, rel=0.1)

    controller, steps = load_controller(file), [step for step in actions if step[0] == 12]
    for _, number, (level, wanted), action, _ in steps:
        readings = {"level": level, "wanted": wanted} | ({} if number else {"valve": level})
        assert controller.step(readings).action["valve"] == pytest.approx(action[0], abs=1e-3)

    record(tmp_path / "noisy", env, load_policy(file), episodes=2, noise=0.5)
    noisy = Dataset(tmp_path / "noisy")
    assert np.abs(np.diff(noisy.table[:STEPS, noisy.layout.action], axis=0)).mean() > 1.5


def test_a_checkpoint_keeps_its_history_and_takes_the_new_limits(tmp_path):
    start = plant(tmp_path, pretrain=SHORT).pretrain().checkpoint
    finetune = {"frames": 40, "eval_interval": 0}
    tuned = plant(tmp_path, history=9, finetune=finetune, **LIMITED).finetune(start)
    header = read_header(tuned.policy, Header)
    assert (header.history.steps, header.action.parts[0].max_move) == (5, 0.5)
    plain = plant(tmp_path / "plain", pretrain=SHORT, history=1).pretrain().checkpoint
    with pytest.raises(InputError, match="does not act by moves"):
        plant(tmp_path / "plain", finetune=finetune, **LIMITED).finetune(plain)


def test_with_a_learned_simulator_no_batch_reaches_the_judge_s_rows(tmp_path):
    toy = plant(tmp_path)
    header, log, end = header_of(toy), toy.dataset, 2 * STEPS
    scaler = Scaler(header)
    replay = LogReplay(
        log,
        BatchBuilder(log.layout, scaler, 0.5, 3),
        seed=0,
        device=torch.device("cpu"),
        end=end,
    )
    allowed = logged_states(log, scaler, np.arange(end + 1))
    block = replay.block(0, 8192)
    assert torch.equal(block.observation.unique(dim=0), allowed[:end].unique(dim=0))
    assert set(block.next_observation[:, 1].tolist()) == set(allowed[:, 1].tolist())


def test_the_logged_range_grows_with_what_the_environment_shows(tmp_path):
    finetune = {
        "frames": 200,
        "random_frames": 200,
        "learning_starts": 190,
        "eval_interval": 0,
        "guard": None,
    }
    toy = plant(tmp_path, pretrain=SHORT, finetune=finetune, data={"window": {"episodes": 2}})
    tuned = toy.finetune()
    rows = np.vstack([toy.dataset.table, Dataset(Path(tuned.path) / "frames").table])
    seen, history = (
        rows[:, toy.dataset.layout.observation],
        read_header(tuned.policy, Header).history,
    )
    assert (history.logged_low, history.logged_high) == (tuple(seen.min(0)), tuple(seen.max(0)))
    assert history.logged_high != header_of(toy).history.logged_high


@pytest.mark.parametrize(
    ("masks", "finetune"),
    [("observation", {"algorithm": "dqn"}), ("info", {"algorithm": "a2c", "rollout": 20})],
)
def test_discrete_actions_with_a_history_are_trained_validated_and_exported(
    tmp_path, masks, finetune
):
    """The environment fails on a forbidden choice."""
    sections = {
        "network": {"hidden": [64]},
        "history": 3,
        "export": {"onnx": True},
        "gate": {"baseline": None},
    }
    finetune = finetune | {"frames": 40, "eval_interval": 0}
    file = doors_pipeline(
        tmp_path, masks, finetune=finetune, pretrain={"algorithm": "bc"}, **sections
    )
    champion = Path(rlpipe.run(file).promote.policy)
    controller = LiveController(ExportedPolicy(champion.with_suffix(".onnx").read_bytes()))
    env, total = Doors(masks), 0
    for seed in range(10):
        controller.reset()
        observation, info = env.reset(seed=seed)
        for _ in range(10):
            (action,) = controller.step(observation, info.get("action_mask")).action.values()
            observation, reward, _, _, info = env.step(action)
            total += reward
    assert total / 10 > 8  # random choices score 4.6
