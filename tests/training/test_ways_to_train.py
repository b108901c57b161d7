"""Training with no log, in the background, and from Python."""

import subprocess
import sys
import time

import pytest
import torch
import torchrl.trainers
import yaml
from support.cli import rlpipe as command
from support.manual import examples
from support.quick import Quick, quick_pipeline
from support.toy import tiny_pipeline
from support.training import Toy, same_weights, stop_at
from support.warm import warm  # noqa: F401
from torchrl.trainers import RewardNormalizer

import rlpipe
from rlpipe.config.control import NetworkSettings
from rlpipe.config.pipeline import RuntimeSettings
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError, StoppedError
from rlpipe.training.compute.plan import make_plan


def test_a_pipeline_needs_no_data_without_pretraining(tmp_path):
    file = tiny_pipeline(tmp_path, pretrain=None, finetune={"frames": 20})
    document = yaml.safe_load(file.read_text())
    del document["data"]
    file.write_text(yaml.safe_dump(document))
    first = command("retrain", file, "--json").json
    assert (first["ingest"], first["pretrain"], first["promote"]["promoted"]) == (None, None, True)
    assert command("run", file, "--json").json["finetune"]["reused"]
    assert command("run", file, "--set", "seed=1").status == 0
    assert "no `data`" in command("inspect", file).err
    assert "`data` is required" in command("run", file, "--set", "pretrain={}").err


def test_make_trainer_trains_what_the_pipeline_would(tmp_path):
    toy = Quick(tmp_path, pretrain={"algorithm": "cql", "steps": 20}, finetune={"frames": 30})
    before, start = torch.get_rng_state(), None
    for stage in ("pretrain", "finetune"):
        trainer = rlpipe.make_trainer(tmp_path, stage, start=start)
        assert isinstance(trainer, torchrl.trainers.Trainer)
        trainer.train()
        trainer.save_policy(start := tmp_path / f"{stage}.safetensors")
        assert same_weights(start, getattr(toy, stage)().policy)
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(InputError, match="pretrain or finetune"):
        rlpipe.make_trainer(tmp_path, "validate")


def test_in_the_background_the_next_step_runs_during_the_updates(tmp_path):
    fifth = tmp_path / "the fifth step was taken"
    kwargs = {"fault": "raise", "fault_at": 5, "once": str(fifth)}
    finetune = {"background": True, "frames": 12, "eval_interval": 0}
    toy = Quick(tmp_path, env={"kwargs": kwargs, "restarts": 1}, pretrain=None, finetune=finetune)

    def wait_within_the_fourth_update():
        deadline = time.monotonic() + 120
        while trainer.collected_frames == 4 and not fifth.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with toy.trainer("finetune") as trainer:
        trainer.register_op("post_optim", wait_within_the_fourth_update)
        trainer.train()
    assert trainer.optimization_stepper.updates == trainer.collector.replay.size == 12


def test_background_collection_learns_and_resumes(tmp_path):
    finetune = {"background": True, "frames": 200, "eval_interval": 0}
    toy = Toy(tmp_path, stop_at(55), pretrain=None, finetune=finetune, network={"hidden": [64]})
    with pytest.raises(StoppedError):
        toy.finetune()
    result = toy.finetune()
    assert Dataset(result.artifact.path / "frames").episodes["length"].tolist() == [10] * 20
    assert toy.score(result.policy) > -2


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"finetune": {"background": True}, "env": {"subprocesses": False}}, "needs `env.subp"),
        ({"finetune": {"algorithm": "ppo", "background": True}}, "applies only with"),
        ({"finetune": {"algorithm": "ppo", "rollout": 50, "envs": 3}}, "multiple of `envs`"),
        ({"finetune": {"algorithm": "ppo"}}, "at least one `rollout`"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        Quick(tmp_path, **sections)


def trainer_of(folder, stage="finetune", **section):
    return rlpipe.make_trainer(quick_pipeline(folder, **{stage: section}), stage)


def test_after_a_breached_floor_the_saved_policy_is_the_start(tmp_path):
    start = Quick(tmp_path).pretrain().policy
    file = quick_pipeline(tmp_path, finetune={"floor": {"min_return": 0, "episodes": 1}})
    trainer = rlpipe.make_trainer(file, "finetune", start=start)
    trainer.train()
    trainer.save_policy(tmp_path / "saved")
    assert trainer.collected_frames == 10
    assert same_weights(tmp_path / "saved", start)


def test_frames_have_their_names_with_no_listed_hook(tmp_path):
    trainer, ages = trainer_of(tmp_path, frames=10), []
    trainer.register_op("pre_steps_log", lambda f: ages.append(f["next", "observation"][0, 1]))
    trainer.train()
    assert ages == pytest.approx([step / 10 for step in range(1, 11)])


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_torchrls_reward_normalizer_reaches_the_loss(tmp_path, stage):
    budget = {"steps": 60} if stage == "pretrain" else {}
    trainer, rewards = trainer_of(tmp_path, stage, n_step=1, **budget), []
    scale = trainer.loss_module.agent.scaler.reward_scale
    RewardNormalizer(scale=3).register(trainer)
    trainer.register_op("loss_terms", lambda batch: rewards.append(batch["reward"] / scale) or {})
    trainer.train()
    seen = torch.cat(rewards[-20:])  # the toy's own have a mean of -0.6 and a spread of 0.4
    assert (seen.mean(), seen.std()) == pytest.approx((0, 3), abs=0.7)


def test_a_loss_that_does_not_exist_is_named(tmp_path):
    trainer = trainer_of(tmp_path, "pretrain")
    trainer.register_op("loss_terms", lambda batch: {"loss_policy": batch["reward"].sum()})
    with pytest.raises(InputError, match=r"`loss_policy`. The losses are loss_actor, loss_value"):
        trainer.train()


FREED = """
import sys, numpy, rlpipe
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
rlpipe.make_trainer(sys.argv[1]).train()
before = resident()
numpy.ones(50_000_000)
print(resident() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc's allocator is tuned")
@pytest.mark.usefixtures("warm")
def test_a_callers_freed_memory_goes_back_to_the_system(tmp_path):
    file = tiny_pipeline(tmp_path, pretrain={"steps": 1})
    assert int(subprocess.check_output([sys.executable, "-c", FREED, file])) < 20e6


@pytest.mark.parametrize(
    "override",
    [
        "finetune.frames=1e11",
        "pretrain.batch_size=1e9",
        "finetune.batch_size=1e10",
        "network.hidden=[100000,100000]",
    ],
)
def test_a_size_beyond_the_machine_is_named_before_any_training(tmp_path, monkeypatch, override):
    monkeypatch.setattr("rlpipe.training.compute.machine.available_memory", lambda: 16e9)
    with pytest.raises(InputError, match=f"^{override.partition('=')[0]}.* GB"):
        rlpipe.run(tiny_pipeline(tmp_path), [override])
    assert not list(tmp_path.glob("runs/_artifacts/pretrain/*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU may well work")
def test_a_gpu_that_is_listed_but_does_not_work_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert make_plan(RuntimeSettings(), NetworkSettings(), rows=1, updates=1).device == "cpu"
    assert "The GPU does not work" in caplog.text
    with pytest.raises(InputError, match="cuda does not work"):
        make_plan(RuntimeSettings(device="cuda"), NetworkSettings(), rows=1, updates=1)


def test_the_manuals_python_for_extending_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(quick_pipeline(tmp_path, finetune={"frames": 10}).parent)
    names = {}
    for example in examples("docs/extending.md", language="python"):
        exec(compile(example.text, str(example), "exec"), names)
    assert names["trainer"].metrics.points["action_size"]
    assert rlpipe.load_policy("finetuned.safetensors")([995, 0.2]).shape == (2,)
