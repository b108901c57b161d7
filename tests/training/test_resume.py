"""A stage that is stopped anywhere goes on to the very weights of one that never was."""

import logging
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from support.quick import Quick
from support.spot import spot_pipeline
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy, same_weights

from rlpipe.data.dataset import Dataset
from rlpipe.errors import DivergenceError, EnvError, StoppedError
from rlpipe.operations.run import run_pipeline
from rlpipe.stages import learn
from rlpipe.store.documents import checksum


def signal_at(stage, steps, number=signal.SIGTERM):
    left = list(steps)

    def progress(task, done, total, note=""):
        if task == stage and left and done >= left[0]:
            left.pop(0)
            os.kill(os.getpid(), number)

    return progress


def assert_same_artifact(first, second):
    assert first.curve == second.curve
    assert first.artifact.manifest.files == second.artifact.manifest.files


@pytest.mark.parametrize(
    ("stage", "section", "width"),
    [
        ("pretrain", {"algorithm": "iql"}, 16),
        ("pretrain", {"algorithm": "iql"}, 64),  # which takes the sparse kernel, where that runs
        ("pretrain", {"algorithm": "cql", "optimizers": {"actor": {"name": "RMSprop"}}}, 64),
        ("finetune", {"algorithm": "sac"}, 16),
        ("finetune", {"algorithm": "sac"}, 64),
        ("finetune", {"algorithm": "iql", "envs": 3, "updates_per_frame": 0.5}, 64),
    ],
)
def test_resuming_is_bit_for_bit(tmp_path, stage, section, width):
    stops = [10, 20, 40] if stage == "pretrain" else [3, 30, 57, 100]
    budget = {"steps": 40, "eval_interval": 10} if stage == "pretrain" else {"eval_interval": 50}
    sections = {stage: section | budget, "env": {"subprocesses": False}}
    sections["network"] = {"hidden": [width] * 2}
    unbroken = getattr(Quick(tmp_path / "unbroken", **sections), stage)()
    toy = Quick(tmp_path / "broken", signal_at(stage, stops), **sections)
    for step in stops:
        with pytest.raises(StoppedError, match=f"SIGTERM at step {step}"):
            getattr(toy, stage)()
    resumed = getattr(toy, stage)()
    assert (unbroken.resumed_from, resumed.resumed_from) == (None, stops[-1])
    assert_same_artifact(unbroken, resumed)


@pytest.mark.parametrize(
    ("env", "reason"),
    [({"real": True}, "a real system"), ({"kwargs": {"unseeded": True}}, "did not give the same")],
)
def test_an_episode_that_cannot_be_restored_is_cut(tmp_path, caplog, env, reason):
    toy = Quick(tmp_path, signal_at("finetune", [25], signal.SIGINT), env=env)
    with pytest.raises(StoppedError, match="SIGINT"):
        toy.finetune()
    frames = Dataset(toy.finetune().artifact.path / "frames")
    assert reason in caplog.text
    assert frames.episodes["length"].tolist() == [10, 10, 5, *[10] * 7, 5]
    assert not frames.table[:, frames.layout.terminated].any()


def test_resuming_keeps_what_auto_chose_and_names_an_upgrade(tmp_path, caplog, monkeypatch):
    with pytest.raises(StoppedError):
        Quick(tmp_path, signal_at("pretrain", [20]), runtime={"precision": "bfloat16"}).pretrain()
    newer = learn.library_versions() | {"torch": "99.0"}
    monkeypatch.setattr(learn, "library_versions", lambda: newer)
    with caplog.at_level(logging.WARNING):
        assert Quick(tmp_path).pretrain().runtime["precision"] == "bfloat16"
    assert "may differ in its bits" in caplog.text
    assert "is now 99.0" in caplog.text


def faulty(folder, fault, at=35, evaluate=False, **env):
    kwargs = {"fault": fault, "fault_at": at, "once": str(folder / "failed")}
    finetune = {"eval_interval": 10 if evaluate else 0, "frames": 50}
    if evaluate:  # A policy that stays as it was is scored only once.
        finetune |= {"guard": None, "critic_warmup": 0}
    return Quick(folder, env={"kwargs": kwargs, **env}, finetune=finetune)


@pytest.fixture(scope="module")
def faultless(tmp_path_factory):
    return faulty(tmp_path_factory.mktemp("faultless"), None).finetune()


@pytest.mark.parametrize(
    ("fault", "env", "error", "cause"),
    [
        ("raise", {}, EnvError, "the valve is stuck"),
        ("hang", {"step_timeout": 3}, EnvError, "hung"),
        ("die", {"subprocesses": True}, EnvError, r"died in step \(status 7\)"),
        ("nan_reward", {}, DivergenceError, "reward that is not finite"),
        ("nan_observation", {}, DivergenceError, "entry 1 is nan"),
    ],
)
def test_a_failing_environment_is_named_and_loses_nothing(
    tmp_path, faultless, fault, env, error, cause
):
    toy = faulty(tmp_path / "broken", fault, **env)
    with pytest.raises(error, match=f"step 34: .*{cause}.*checkpoint at step 34 is kept"):
        toy.finetune()
    resumed = toy.finetune()
    assert resumed.resumed_from == 34
    assert same_weights(resumed.policy, faultless.policy)


def test_a_point_of_the_curve_that_failed_is_scored_on_resume(tmp_path):
    # Each of the curve's copies takes its 25th step in the third point, at frame 20.
    toy = faulty(tmp_path / "broken", "raise", at=25, evaluate=True)
    with pytest.raises(EnvError, match="step 20"):
        toy.finetune()
    assert_same_artifact(toy.finetune(), faulty(tmp_path / "whole", None, evaluate=True).finetune())


def test_an_environment_is_restarted_as_often_as_allowed(tmp_path, caplog):
    def failing_every_35_steps(folder, restarts):
        env = {"kwargs": {"fault": "raise", "fault_at": 35}, "restarts": restarts}
        return Quick(folder, env=env, pretrain=None)

    frames = Dataset(failing_every_35_steps(tmp_path / "a", 2).finetune().artifact.path / "frames")
    assert frames.episodes["length"].tolist() == [10, 10, 10, 4] * 2 + [10, 10, 10, 2]
    assert "Restart 2 of 2" in caplog.text
    with pytest.raises(EnvError, match=r"step 68.*allows 1 restarts"):
        failing_every_35_steps(tmp_path / "b", 1).finetune()


def test_divergence_names_the_update_and_publishes_nothing(tmp_path):
    sgd = {"critics": {"name": "SGD", "learning_rate": 1.0}}
    toy = Toy(
        tmp_path,
        network={"layer_norm": False, "hidden": [32, 32, 32]},
        pretrain={"optimizers": sgd, "learning_rate": 10},
        runtime={"checkpoint_seconds": 0},
    )
    with pytest.raises(DivergenceError, match=r"(became (nan|inf) in|finite after) update \d+"):
        toy.pretrain()
    assert not list((tmp_path / "runs").rglob("policy.safetensors"))


def test_collected_frames_are_a_log_of_whole_episodes(tmp_path):
    toy = Quick(tmp_path, env={"subprocesses": False}, finetune={"envs": 3, "frames": 65})
    frames = Dataset(toy.finetune().artifact.path / "frames")
    assert frames.episodes["length"].tolist() == [10, 10, 2, 10, 10, 2, 10, 10, 1]
    table, layout = np.array(frames.table), frames.layout
    inside = table[:-1, layout.last] == 0
    assert (table[:-1, layout.next_observation] == table[1:, layout.observation])[inside].all()


@pytest.mark.parametrize(("real", "saved"), [(True, 10), (False, None)])
def test_a_crash_costs_a_real_system_only_seconds_of_frames(tmp_path, monkeypatch, real, saved):
    now = [0]

    def a_frame_a_second_until_the_crash(task, done, total, note=""):
        if task == "finetune":
            now[0] = done + 1
            if done == 12:
                raise MemoryError

    monkeypatch.setattr(learn, "time", SimpleNamespace(monotonic=lambda: now[0]))
    sections = {"env": {"real": real}, "pretrain": None, "finetune": {"frames": 20}}
    with pytest.raises(MemoryError):
        Quick(tmp_path, a_frame_a_second_until_the_crash, **sections).finetune()
    assert Quick(tmp_path, **sections).finetune().resumed_from == saved


@pytest.mark.parametrize(
    ("pipeline", "sections"),
    [
        (tiny_pipeline, {"history": 3, "finetune": {"envs": 3}}),
        (tiny_pipeline, {"env": {"restarts": 1, "kwargs": {"fault": "raise", "fault_at": 25}}}),
        (doors_pipeline, {}),
        (spot_pipeline, {}),
    ],
    ids=["copies and notes", "a restart", "masks", "images"],
)
def test_frames_that_cannot_resume_make_the_log_that_their_stage_would(
    tmp_path, pipeline, sections
):
    def toy(folder, progress=None, **changes):
        finetune = sections.get("finetune", {}) | {"frames": 36, "learning_starts": 35} | changes
        changed = {"pretrain": None, "finetune": finetune, "runtime": {"checkpoint_seconds": 0}}
        changed["env"] = sections.get("env", {}) | {"subprocesses": False}
        return Quick(tmp_path / folder, progress, pipeline, **sections | changed)

    finished = toy("finished").finetune().artifact
    with pytest.raises(StoppedError):
        run_pipeline(toy("stopped", signal_at("finetune", [36])).run)
    toy("stopped", frames=3, learning_starts=0).finetune()
    (log,) = tmp_path.glob("stopped/runs/_artifacts/frames/*/frames")
    files = {f"frames/{file.name}": checksum(file) for file in log.iterdir()}
    assert len(files) >= 3
    assert files.items() <= finished.manifest.files.items()
