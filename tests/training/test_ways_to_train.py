"""Training with no log, in the background, and from Python."""

import time

import pytest
import torch
import torchrl.trainers
import yaml
from support.cli import rlpipe as command
from support.toy import tiny_pipeline
from support.training import Toy, same_weights, stop_at

import rlpipe
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError, StoppedError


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
    toy = Toy(tmp_path, pretrain={"algorithm": "cql", "steps": 20}, finetune={"frames": 30})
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
    toy = Toy(tmp_path, env={"kwargs": kwargs, "restarts": 1}, pretrain=None, finetune=finetune)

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
    toy = Toy(tmp_path, stop_at(55), pretrain=None, finetune=finetune)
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
        Toy(tmp_path, **sections)
