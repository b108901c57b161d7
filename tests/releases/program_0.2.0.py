"""What a user of release 0.2.0 could have written from its manual. It must never need a change."""

from pathlib import Path

import numpy as np
import onnxruntime

import rlpipe

OWN_ALGORITHM = """
import torch
from pydantic import PositiveFloat

from rlpipe import extend

class Weighted(extend.Loss):
    class Settings(extend.Settings):
        temperature: PositiveFloat = 1.0

    def __init__(self, job):
        super().__init__(job)
        self.learns("actor", self.agent.actor)
        self.learns_critics(job.settings.target_rate)

    def forward(self, batch, with_actor):
        agent, state, following = self.agent, batch.observation, batch.next_observation
        with torch.no_grad():
            next_value = agent.target_critics(following, agent.actor.act(following)).amin(0)
        q = agent.critics(state, batch.action)
        weight = (q.detach().amin(0) / self.job.settings.temperature).sigmoid()
        return {
            "loss_critics": extend.bellman_error(q, batch, next_value),
            "loss_actor": -(weight * agent.actor.imitation_log_prob(state, batch.action)).mean(),
            "weight": weight.mean(),
        }
"""
READINGS = {"level": 50.0, "wanted": 55.0, "valve": 50.0}


def with_own_algorithm():
    Path("own_algorithm.py").write_text(OWN_ALGORITHM)
    own = ["pretrain.algorithm=own_algorithm:Weighted", "pretrain.temperature=0.3"]
    result = rlpipe.run("played.yaml", ["name=own", "finetune=null", *own])
    assert ",weight," in Path(result.pretrain.path, "metrics.csv").read_text()


def with_a_controller():
    result = rlpipe.run("plant")
    assert result.validate.method == "simulator"
    assert Path(result.fit.path).is_dir()
    controller = rlpipe.load_controller(result.finetune.policy)
    first = controller.step(READINGS)
    assert (first.status, first.reason) == ("ok", None)
    assert abs(first.action["valve"] - 50) <= 4.001
    held = controller.step({"level": None, "wanted": 55.0})
    assert (held.status, held.action) == ("fallback", first.action)
    controller.reset()
    assert controller.step(READINGS) == first


def from_the_command_line(command):
    assert command("fit", "plant", "--json").json["reused"]
    own = ["--set", "name=kept", "--set", "history=3", "--set", "gate.min_return=-100"]
    assert command("run", "played.yaml", *own, "--require-promotion").status == 0
    assert command("export", "played.yaml", *own, "--out", "kept.onnx").status == 0
    exported = onnxruntime.InferenceSession("kept.onnx")
    shapes = {each.name: each.shape for each in exported.get_inputs()}
    inputs = {"observation": [[995, 0.2]], "position": [[50, 0]]}
    inputs["state"] = np.zeros((1, *shapes["state"][1:]))
    action, state, status = exported.run(
        ["action", "next_state", "status"], {name: np.float32(v) for name, v in inputs.items()}
    )
    assert (action.shape, state.shape, status.tolist()) == ((1, 2), inputs["state"].shape, [0])


def main(command):
    with_own_algorithm()
    with_a_controller()
    from_the_command_line(command)
    return "done"
