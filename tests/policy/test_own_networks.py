import sys

import numpy as np
import onnxruntime
import pytest
import torch
from support import own_code
from support.cli import rlpipe as command
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy, stop_at

import rlpipe
from rlpipe.errors import InputError, StoppedError
from rlpipe.policy.bodies import UsersBody
from rlpipe.stages.pretrain import recipe

NETWORK = {"factory": "own_code:network"}


@pytest.mark.parametrize(
    ("pipeline", "finetune", "bar"),
    [
        (tiny_pipeline, {"algorithm": "sac"}, -2),
        (tiny_pipeline, {"algorithm": "td3", "critic_warmup": 50}, -2),
        (doors_pipeline, {"algorithm": "dqn"}, 10),
    ],
)
def test_they_are_trained_validated_and_exported(tmp_path, pipeline, finetune, bar):
    pretrain = {"beta": 20, "learning_rate": 1e-2, "steps": 300, "eval_interval": 0}
    file = pipeline(
        own_code.install(tmp_path),
        network=NETWORK,
        gamma=0.5,
        pretrain=pretrain,
        finetune=finetune,
        export={"onnx": True},
    )
    result = rlpipe.run(file)
    assert result.validate.scores["finetuned"].mean > bar
    assert command("export", file, "--out", tmp_path / "policy.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = {"observation": np.float32([[990, 0], [1010, 0.5], [1000, 0.1]])}
    if pipeline is doors_pipeline:
        inputs["action_mask"] = np.float32([[1, 1, 1, 0]] * 3)
    policy = rlpipe.load_policy(result.promote.policy, factory=own_code.network)
    np.testing.assert_allclose(session.run(None, inputs)[0], policy(*inputs.values()), atol=1e-3)


def test_they_resume_bit_for_bit(tmp_path):
    sections = {"network": NETWORK, "pretrain": {"steps": 40}}
    unbroken = Toy(own_code.install(tmp_path / "a"), **sections).pretrain()
    broken = Toy(own_code.install(tmp_path / "b"), stop_at(20), **sections)
    with pytest.raises(StoppedError):
        broken.pretrain()
    assert broken.pretrain().artifact.manifest.files == unbroken.artifact.manifest.files


def test_a_checkpoint_never_imports_its_factory(tmp_path):
    trained = Toy(own_code.install(tmp_path), network=NETWORK, pretrain={"steps": 1}).pretrain()
    del sys.modules["own_code"]
    with pytest.raises(InputError, match=r"came from own_code:network.*factory="):
        rlpipe.load_policy(trained.policy)
    with pytest.raises(InputError, match=r"Name that as `network\.factory`"):
        Toy(tmp_path).finetune(trained.checkpoint)
    assert "own_code" not in sys.modules
    with pytest.raises(InputError, match="does not fit this factory"):
        rlpipe.load_policy(trained.policy, factory=own_code.wider)


@pytest.mark.parametrize(
    ("name", "message"),
    [("misshapen", r"must map \(rows, 2\) to \(rows, 4\)"), ("install", "failed")],
)
def test_a_wrong_factory_is_named(tmp_path, name, message):
    toy = Toy(own_code.install(tmp_path), network={"factory": f"own_code:{name}"})
    with pytest.raises(InputError, match=rf"network.factory\('actor', 2, 4\) {message}"):
        toy.pretrain()


def test_changed_source_is_another_result(tmp_path):
    (source := tmp_path / "changing_networks.py").write_text("network = 1")
    toy = Toy(tmp_path, network={"factory": "changing_networks:network"})
    before = recipe(toy.run, toy.artifact).identity
    source.write_text("network = 2")
    assert recipe(toy.run, toy.artifact).identity != before


class Recurrent(torch.nn.Module):
    def __init__(self, how, inputs, outputs):
        super().__init__()
        self.how, self.carried = how, None
        self.lstm, self.last = torch.nn.LSTM(inputs, 8), torch.nn.Linear(8, outputs)
        if how == "behind a layer of zeros":
            torch.nn.init.zeros_(self.last.weight)

    def forward(self, rows):
        if self.how == "within each row":
            return self.last(self.lstm(rows[None])[0][0])
        if self.how == "from call to call":
            hidden = self.lstm(rows[None])[0][0] + (self.carried or 0)
            self.carried = hidden.mean().item()
            return self.last(hidden)
        return self.last(self.lstm(rows)[0])


@pytest.mark.parametrize("how", ["over the batch", "behind a layer of zeros", "from call to call"])
def test_a_network_that_remembers_is_refused(how):
    with pytest.raises(InputError, match=r"depends on more than that row.*`history`"):
        UsersBody(lambda role, *sizes: Recurrent(how, *sizes), "actor", 1, 3, 2)


def test_a_recurrent_layer_that_keeps_to_its_row_is_taken():
    body = UsersBody(lambda role, *sizes: Recurrent("within each row", *sizes), "actor", 1, 3, 2)
    rows = torch.randn(4, 3)
    torch.testing.assert_close(body(rows)[:, 2:3], body(rows[2:3]))
