"""Discrete actions and their masks. `Doors` itself raises if a forbidden door is opened."""

import numpy as np
import onnxruntime
import pytest
import torch
from support.cli import rlpipe as command
from support.quick import Quick
from support.toy import doors_pipeline
from support.training import Toy

import rlpipe
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.policy.export import to_onnx


def test_a_mask_inside_the_observation_needs_no_second_input(tmp_path):
    finetune = {"random_frames": 30}
    sections = {"pretrain": {"algorithm": "cql"}, "finetune": finetune, "network": {"hidden": [64]}}
    result = rlpipe.run(doors_pipeline(tmp_path, "observation", **sections))
    assert result.validate.scores["finetuned"].mean > 10
    policy = rlpipe.load_policy(result.finetune.policy)
    session = onnxruntime.InferenceSession(to_onnx(result.finetune.policy))
    for door, mask in enumerate(np.eye(4), 1):
        assert policy({"action_mask": mask, "sign": [990, 0]}) == door
        assert session.run(None, {"observation": np.float32([[*mask, 990, 0]])})[0] == [door]


def test_collected_frames_keep_their_masks(tmp_path):
    toy = Quick(tmp_path, None, doors_pipeline, pretrain=None, finetune={"random_frames": 100})
    result = toy.finetune()
    frames = Dataset(result.artifact.path / "frames")
    table, layout = frames.table, frames.layout
    assert set(table[:, layout.action].ravel()) == {0, 1, 2, 3}
    assert 0 < table[:, layout.mask][:, 3].mean() < 0.5
    assert (table[:9, layout.next_mask] == table[1:10, layout.mask]).all()
    with pytest.raises(InputError, match=r"mask of shape \(3,\) does not fit"):
        rlpipe.load_policy(result.policy)([990, 0], mask=[1, 1, 1])


@pytest.mark.parametrize(
    "section",
    [
        {"algorithm": "sac", "entropy_backup": True},
        {"algorithm": "cql"},
        {"algorithm": "iql"},
        {"algorithm": "dqn"},
        {"algorithm": "dqn", "double": False},
    ],
    ids=str,
)
def test_a_forbidden_choice_has_no_part_in_any_loss(tmp_path, section):
    toy = Toy(tmp_path, pipeline=doors_pipeline, pretrain=None, finetune=section)
    with toy.trainer("finetune") as trainer:
        loss, agent = trainer.loss_module, trainer.loss_module.agent
        trainer.collector.replay.extend(np.array(toy.dataset.table[:100]))
        batch = trainer._sample(0, 0)
    shut = (batch.observation[:, -1] == 0) & (batch.next_observation[:, -1] == 0)
    without = batch._make(field[shut] for field in batch)
    before = loss(without, True), loss(batch, True)
    with torch.no_grad():
        for network in (agent.actor, agent.critics, agent.target_critics):
            network.body.layer(-1)[1][..., 3] += 50
    torch.testing.assert_close(loss(without, True), before[0])
    assert loss(batch, True)["loss_critics"] > 2 * before[1]["loss_critics"]


def test_fqe_values_a_discrete_policy_under_the_logs_masks(tmp_path):
    validation = {"holdout": 0.3, "fqe": {"steps": 600, "hidden": [64], "batch_size": 64}}
    pretrain = {"algorithm": "cql"}
    sections = {"pretrain": pretrain, "validation": validation, "network": {"hidden": [64]}}
    file = doors_pipeline(tmp_path, env=None, gamma=0.5, **sections)
    scores = rlpipe.run(file).validate
    # 1.25 a step. A policy that ignored the masks would be valued at 2 a step.
    assert scores.method == "fqe"
    assert scores.scores["pretrained"].mean == pytest.approx(1.25 / (1 - 0.5), abs=0.3)


def test_recording_honours_and_keeps_the_masks(tmp_path):
    out = tmp_path / "recorded.csv"
    assert command("record", doors_pipeline(tmp_path), "--out", out, "--episodes", 5).status == 0
    log = Toy(tmp_path, pipeline=doors_pipeline, data={"path": out.name}).dataset
    assert 0 < log.table[:, log.layout.mask][:, 3].mean() < 1
