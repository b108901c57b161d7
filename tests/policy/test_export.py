import json

import numpy as np
import onnxruntime
import pytest
import torch

from rlpipe.config.control import NetworkSettings
from rlpipe.errors import InputError, RlpipeError
from rlpipe.policy.agent import Agent, save_agent
from rlpipe.policy.export import to_onnx, verify
from rlpipe.policy.header import Header, Scaling
from rlpipe.policy.policy import load_policy
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationPart, ObservationSpec, Spaces

NAMED = ObservationSpec.vector(3, ("température", "flow", "<level>"))
NESTED = ObservationSpec(
    parts=(ObservationPart(path=("goal",), shape=(2,)), ObservationPart(path=("t",), shape=()))
)
ACTIONS = {
    "uneven bounds": Action.box((0, -2), (10, 2)),
    "matrix": Action.box((-1,) * 4, (1,) * 4).changed(leaves=[{"shape": (2, 2)}]),
    "scalar": Action.box((-1,), (1,)).changed(leaves=[{"shape": ()}]),
}


def checkpoint(folder, action=ACTIONS["uneven bounds"], observation=NAMED, seed=0, factory=None):
    torch.manual_seed(seed)
    header = Header(
        algorithm="iql",
        spaces=Spaces(observation=observation, action=action),
        network=NetworkSettings(factory="own:network")
        if factory
        else NetworkSettings(hidden=(16, 8)),
        scaling=Scaling(
            observation_mean=[1000, 0, -3], observation_std=[5, 1, 0.1], reward_scale=1
        ),
        gamma=0.99,
    )
    agent, file = Agent(header, factory), folder / f"{seed}.safetensors"
    with torch.no_grad():
        for parameter in agent.actor.parameters():
            parameter.normal_(0, 0.3)
    save_agent(file, header, agent.state_dict())
    return file


@pytest.mark.parametrize("action", ACTIONS)
def test_the_export_gives_the_checkpoint_s_actions_for_any_batch(tmp_path, action):
    file = checkpoint(tmp_path, ACTIONS[action])
    session, policy = onnxruntime.InferenceSession(to_onnx(file)), load_policy(file)
    for rows in (1, 200):
        observations = np.random.default_rng(1).normal([1000, 0, -3], [15, 3, 0.3], (rows, 3))
        (actions,) = session.run(["action"], {"observation": observations.astype(np.float32)})
        np.testing.assert_allclose(actions, policy(observations), rtol=0, atol=1e-5, strict=True)
    assert actions.std() > 0.05


@pytest.mark.parametrize(
    ("observation", "names"), [(NAMED, list(NAMED.names)), (NESTED, ["goal[0]", "goal[1]", "t"])]
)
def test_the_metadata_names_inputs_and_bounds(tmp_path, observation, names):
    session = onnxruntime.InferenceSession(to_onnx(checkpoint(tmp_path, observation=observation)))
    metadata = session.get_modelmeta().custom_metadata_map
    keys = ("observation_names", "action_low", "action_high")
    assert [json.loads(metadata[key]) for key in keys] == [names, [0, -2], [10, 2]]


def test_the_check_catches_an_export_with_other_actions(tmp_path):
    file, other = checkpoint(tmp_path), checkpoint(tmp_path, seed=1)
    inputs, policy = {"observation": np.float32([[1000, 0, -3]])}, load_policy(file)
    expected = policy.run(inputs)["action"], policy.spaces.action.parts
    verify(to_onnx(file), inputs, *expected)
    with pytest.raises(RlpipeError, match="differs from the checkpoint"):
        verify(to_onnx(other), inputs, *expected)


def test_a_reading_that_is_not_finite_is_never_acted_on_in_silence(tmp_path):
    file = checkpoint(tmp_path)
    observations = np.float32([[1000, 0, -3], [np.nan, 0, -3], [1000, -np.inf, -3]])
    session = onnxruntime.InferenceSession(to_onnx(file))
    action, status = session.run(None, {"observation": observations})
    assert status.tolist() == [0, 1, 1]
    assert np.isfinite(action).all()
    with pytest.raises(InputError, match=r"not finite.*load_controller"):
        load_policy(file)(observations[1])


def test_a_checkpoint_is_checked_wherever_it_lies(tmp_path):
    file = checkpoint(tmp_path)
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match="does not match its checksum"):
        load_policy(file)


class Unexportable(torch.nn.Linear):
    def forward(self, rows):
        return torch.special.i0e(super().forward(rows))


@pytest.mark.parametrize("layer", [None, torch.nn.Linear])
def test_a_failed_export_is_not_blamed_on_a_sound_or_absent_factory(tmp_path, monkeypatch, layer):
    def fail(*_, **__):
        raise MemoryError("no room")

    factory = layer and (lambda role, inputs, outputs: layer(inputs, outputs))
    monkeypatch.setattr(torch.onnx, "export", fail)
    with pytest.raises(RlpipeError, match=r"^The export to ONNX failed: MemoryError: no room"):
        to_onnx(checkpoint(tmp_path, factory=factory), factory)


def test_a_module_that_onnx_cannot_hold_is_named(tmp_path):
    def factory(role, inputs, outputs):
        return Unexportable(inputs, outputs)

    with pytest.raises(InputError, match=r"network\.factory.*i0e"):
        to_onnx(checkpoint(tmp_path, factory=factory), factory)
