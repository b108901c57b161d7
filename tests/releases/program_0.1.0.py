"""What a user of release 0.1.0 could have written from its manual. It must never need a change."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torchrl.trainers

import rlpipe

OWN_CODE = """
from torch import nn
from torchrl.trainers import TrainerHookBase

def network(role, inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))

class Tally(TrainerHookBase):
    def __init__(self, start=0.0):
        self.total = start

    def frames(self, frames):
        assert frames["observation"].shape == frames["next", "observation"].shape == (1, 2)
        assert frames["action"].shape == (1, 2)
        assert frames["next", "done"].any() >= frames["next", "terminated"].any()
        self.total += frames["next", "reward"].sum().item()
        return {"tally": self.total}

    def batch(self, batch):
        assert batch["reward"].shape == batch["discount"].shape == (32,)
        assert batch["observation"].shape == batch["next_observation"].shape == (32, 2)
        assert batch["action"].abs().max() <= 1
        return batch

    def register(self, trainer, name):
        trainer.register_op("pre_steps_log", self.frames)
        trainer.register_op("process_optim_batch", self.batch)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state_dict):
        self.total = state_dict["total"]
"""
FILE = "played.yaml"
OBSERVATION = [995.0, 0.2]
LONGER = ["pretrain.steps=400", "finetune.frames=40", "validation.episodes=20"]
KEYS = {
    "ingest": {"episodes", "transitions", "mean_return", "observation_size", "action", "findings"},
    "pretrain": {"policy", "best_policy", "updates", "curve", "resumed_from", "runtime"},
    "finetune": {"policy", "best_policy", "updates", "curve", "resumed_from", "runtime"},
    "validate": {"method", "scores"},
    "promote": {"promoted", "reason", "version", "policy"},
}


def from_python():
    result = rlpipe.run(FILE, overrides=["name=python", *LONGER])
    for stage, keys in KEYS.items():
        assert all(hasattr(getattr(result, stage), k) for k in {"path", "reused", "seconds"} | keys)
    assert (result.promote.promoted, result.validate.method) == (True, "rollout")
    score = result.validate.scores["pretrained"]
    assert score.low <= score.mean <= score.high
    assert Path(result.report).is_file()
    policy = rlpipe.load_policy(result.promote.policy, "cpu")
    assert policy(OBSERVATION).shape == (2,)
    assert policy(np.array([OBSERVATION] * 3)).shape == (3, 2)
    try:
        rlpipe.run(FILE, ["pretrain.stpes=1"])
    except rlpipe.InputError as error:
        return error


def with_own_code():
    Path("own_code.py").write_text(OWN_CODE)
    hooks = "finetune.hooks=[{hook: custom, class: 'own_code:Tally', kwargs: {start: 1}}]"
    result = rlpipe.run(FILE, ["name=own", "network.factory=own_code:network", hooks])
    assert ",tally," in Path(result.finetune.path, "metrics.csv").read_text()
    import own_code

    policy = rlpipe.load_policy(result.finetune.policy, factory=own_code.network)
    assert policy(OBSERVATION).shape == (2,)


def with_trainers():
    offline = rlpipe.make_trainer(FILE, "pretrain", ["pretrain.algorithm=cql"])
    assert isinstance(offline, torchrl.trainers.Trainer)
    offline.train()
    offline.save_policy("pretrained.safetensors")
    online, seen = rlpipe.make_trainer(FILE, "finetune", start="pretrained.safetensors"), []
    online.register_op("post_steps", lambda: seen.append(online.collected_frames))
    online.train()
    online.save_policy("finetuned.safetensors")
    assert seen == list(range(1, 101))
    assert rlpipe.load_policy("finetuned.safetensors")(OBSERVATION).shape == (2,)


def with_logs(command):
    steps = pd.DataFrame({"obs_0": range(20), "action": np.linspace(0, 1, 20), "reward": 1.0})
    saved = rlpipe.save_log("saved.parquet", steps.assign(episode=[0] * 10 + [1] * 10))
    assert command("inspect", saved, "--json").json["episodes"] == 2
    assert command("init", "started", "--data", saved).status == 0
    assert command("ingest", "started", "--json").json["episodes"] == 2
    assert command("record", FILE, "--out", "recorded.csv", "--episodes", 2).status == 0
    assert command("convert", "recorded.csv", "--out", "converted.hdf5").status == 0
    assert command("inspect", "converted.hdf5", "--json").json["transitions"] == 20


def from_the_command_line(command):
    sets = [part for each in ["name=shell", *LONGER] for part in ("--set", each)]

    def on_file(name, *options):
        return command(name, FILE, *sets, *options, "--json")

    assert on_file("run", "--dry-run").json["simulator_steps"] >= 0
    for stage, keys in KEYS.items():
        assert {"path", "reused", "seconds"} | keys <= on_file(stage).json.keys()
    whole = on_file("run").json
    assert whole.keys() >= {*KEYS, "report"}
    assert whole["promote"]["version"] == 1
    assert on_file("run", "--set", "gate.min_return=1", "--set", "seed=1").status == 0
    out_of_reach = ["--set", "name=none", "--set", "gate.min_return=1"]
    assert on_file("run", *out_of_reach, "--require-promotion").status == 3
    refused = on_file("run", "--set", "gamma=2")
    assert (refused.status, list(json.loads(refused.out))) == (2, ["error"])
    for name in ("policies", "hold", "release", "runs", "gc", "retrain"):
        assert on_file(name).status == 0
    assert on_file("export", "--out", "policy.onnx", "--version", 1).status == 0
    exported = onnxruntime.InferenceSession("policy.onnx")
    (action,) = exported.run(["action"], {"observation": np.float32([OBSERVATION])})
    champion = json.loads(Path("runs/shell/champion.json").read_text())
    policy = rlpipe.load_policy(Path("runs/shell", champion["files"]["policy"]))
    np.testing.assert_allclose(action[0], policy(OBSERVATION), atol=2e-3)
    assert (champion["format"], champion["name"], champion["version"]) == (1, "shell", 1)
    assert champion["checksums"].keys() == champion["files"].keys()


def main(command):
    """`command` runs the command line, and gives its status and output."""
    assert isinstance(from_python(), rlpipe.RlpipeError)
    with_own_code()
    with_trainers()
    with_logs(command)
    from_the_command_line(command)
    return "done"
