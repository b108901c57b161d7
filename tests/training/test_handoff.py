import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.quick import Quick
from support.toy import write_log
from support.training import Toy, same_weights

from rlpipe.errors import InputError
from rlpipe.policy.agent import load_agent
from rlpipe.policy.header import Header, read_header
from rlpipe.policy.policy import load_policy
from rlpipe.spaces.action import Action
from rlpipe.stages.base import policy_at


@pytest.mark.parametrize("algorithm", ["iql", "cql", "bc"])
def test_actions_and_values_are_the_same_on_both_sides(tmp_path, algorithm):
    toy = Quick(tmp_path, pretrain={"algorithm": algorithm, "steps": 20})
    with toy.trainer("pretrain") as trainer:
        trainer.train()
    before = trainer.loss_module.agent
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        after, published = trainer.loss_module.agent, trainer.loss_module.policy
    raw, action = 1000 + 10 * torch.randn(64, 2), torch.rand(64, 2) * 2 - 1
    state = before.scaler.observation(raw)
    assert torch.equal(state, after.scaler.observation(raw))
    assert torch.equal(before.scaler.raw_action(action), after.scaler.raw_action(action))
    assert before.scaler.reward_scale == after.scaler.reward_scale
    assert torch.equal(before.actor.act(state), after.actor.act(state))
    assert torch.equal(before.actor.act(state), published.act(state))
    assert torch.equal(before.critics(state, action), after.critics(state, action))
    assert torch.equal(before.target_critics(state, action), after.target_critics(state, action))
    assert not torch.equal(after.critics(state, action), after.target_critics(state, action))


def test_the_curve_goes_on_where_pretraining_ended(tmp_path):
    toy = Quick(
        tmp_path, pretrain={"eval_interval": 20}, finetune={"eval_interval": 5, "frames": 5}
    )
    assert toy.finetune().curve[0] == (0, toy.pretrain().curve[-1][1])


def test_a_checkpoint_from_elsewhere_keeps_its_network_and_scaling(tmp_path):
    elsewhere = Quick(
        tmp_path / "a", network={"hidden": [8], "critics": 3}, finetune={"frames": 5}
    ).finetune()
    (tmp_path / "b").mkdir()
    write_log(tmp_path / "b" / "log.hdf5", episodes=20, seed=5)
    toy = Quick(tmp_path / "b", finetune={"frames": 5})
    header = read_header(toy.finetune(policy_at(elsewhere.path)).policy, Header)
    assert (header.network.hidden, header.network.critics) == ((8,), 3)
    assert header.scaling == read_header(elsewhere.policy, Header).scaling
    assert header.scaling != read_header(toy.pretrain().policy, Header).scaling


def edited(source, target, change):
    header = json.loads(read_header(source, Header).model_dump_json())
    header["format"] = 1  # which needs no checksum
    change(header)
    save_file(load_file(source), target, metadata={"rlpipe": json.dumps(header)})
    return target


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: h["spaces"]["observation"].update(parts=[{"shape": [5]}]), "are 5 values in"),
        (
            lambda h: h["spaces"].update(action=Action.box([0] * 3, [1] * 3).model_dump()),
            "actions are continuous:3 in",
        ),
        (lambda h: h["spaces"]["action"]["parts"][0].update(high=1), r"to \[1.0, 2.0\] in"),
        (lambda h: h.update(format=99), "format 99"),
        (lambda h: h["network"].update(hidden=[10**6, 10**6]), "larger networks than it holds"),
        (lambda h: h["network"].update(hidden=[16, 8]), "damaged"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(tmp_path, change, message):
    toy = Toy(tmp_path, pretrain={"steps": 1, "eval_interval": 0})
    other = edited(toy.pretrain().policy, tmp_path / "other.safetensors", change)
    with pytest.raises(InputError, match=message):
        toy.finetune(policy_at(other))


def test_what_is_not_a_checkpoint_is_refused_unread(tmp_path):
    torch.save({"weights": 1}, tmp_path / "pickled.pt")
    with pytest.raises(InputError, match="not an rlpipe checkpoint"):
        load_policy(tmp_path / "pickled.pt")
    with pytest.raises(InputError, match="no checkpoint at"):
        load_policy(tmp_path / "absent")


def test_a_policy_stands_alone_in_raw_units(tmp_path):
    trained = (
        Toy(tmp_path / "project", pretrain={"steps": 400}, network={"hidden": [64]})
        .pretrain()
        .policy
    )
    shutil.copy(trained, tmp_path / "copy.safetensors")
    assert same_weights(trained, tmp_path / "copy.safetensors")
    shutil.rmtree(tmp_path / "project" / "runs")
    before = torch.get_rng_state()
    policy = load_policy(tmp_path / "copy.safetensors")
    assert torch.equal(before, torch.get_rng_state())
    observations = np.array([[990.0, 0.0], [1010.0, 0.5], [1e9, 0.5]])
    actions = policy(observations)
    assert actions.dtype == np.float32
    assert actions[0, 0] > 60 > 40 > actions[1, 0]
    assert ((actions >= [0, -2]) & (actions <= [100, 2])).all()
    np.testing.assert_allclose(policy([990, 0]), actions[0], rtol=1e-5)
    with pytest.raises(InputError, match=r"shape \(3,\), where \(2,\)"):
        policy([1, 2, 3])
    assert load_agent(tmp_path / "copy.safetensors").header.algorithm == "iql"
