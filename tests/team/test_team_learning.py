import json

import numpy as np
import onnxruntime
import pytest
import torch
from support.cli import rlpipe as command
from support.relay import BEST, Relay, relay_pipeline
from support.training import Toy, metric, stop_at
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import QValueModule, SafeSequential
from torchrl.objectives import QMixerLoss, SoftUpdate

import rlpipe
from rlpipe.errors import StoppedError
from rlpipe.training.experience.batch import Batch


@pytest.mark.parametrize("mixer", ["independent", "vdn", "qmix"])
def test_each_mixer_finds_the_best_joint_action(tmp_path, mixer):
    result = rlpipe.run(relay_pipeline(tmp_path, network={"mixer": mixer}))
    assert result.validate.scores["pretrained"].mean < 20
    assert result.validate.scores["finetuned"].mean == BEST
    assert result.promote.promoted
    shares = metric(result.finetune, "offline_share")
    assert shares[0] > 0.4 > 0.1 > shares[-1]


def test_pretraining_alone_beats_a_random_log(tmp_path):
    file = relay_pipeline(tmp_path, pretrain={"steps": 300, "penalty": 0.1}, finetune=None)
    result = rlpipe.run(file)
    assert result.ingest.mean_return < 8
    assert result.validate.scores["pretrained"].mean > 25


@pytest.mark.parametrize(("mixer", "payoff"), [("qmix", 8), ("vdn", 7)])
def test_only_qmix_can_value_the_two_step_game(tmp_path, mixer, payoff):
    """The paper's result, under full exploration."""
    finetune = {"frames": 700, "epsilon": 1, "final_epsilon": 1, "n_step": 1, "batch_size": 128}
    finetune["optimizers"] = {"critics": {"schedule": "linear"}}
    sections = {"env": "relay_game:TwoStep", "data": None, "pretrain": None, "gamma": 0.99}
    file = relay_pipeline(tmp_path, network={"mixer": mixer}, finetune=finetune, **sections)
    assert rlpipe.run(file).validate.scores["finetuned"].mean == payoff


@pytest.mark.parametrize("mixer", ["vdn", "qmix"])
def test_the_loss_is_torchrls(tmp_path, mixer):
    toy = Toy(tmp_path, pipeline=relay_pipeline, network={"mixer": mixer}, pretrain={"penalty": 0})
    with toy.trainer("pretrain") as trainer:
        ours, critics = trainer.loss_module, trainer.loss_module.agent.critics
    torch.manual_seed(0)
    state, following = torch.rand(2, 16, 14) + 0.1  # every choice is allowed
    action, reward, ended = torch.randint(4, (16, 2)), torch.randn(16), torch.rand(16) < 0.3

    class Local(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w0, self.b0, self.w1, self.b1 = critics.body.parameters()

        def forward(self, state):
            own = torch.cat([state.view(16, 2, 7)[..., 4:], torch.eye(2).expand(16, 2, 2)], -1)
            hidden = torch.layer_norm(own @ self.w0[0] + self.b0[0], [32]).relu()
            return hidden @ self.w1[0] + self.b1[0]

    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    local = SafeSequential(
        TensorDictModule(Local(), ["state"], [keys[1]]),
        QValueModule("categorical", action_value_key=keys[1], out_keys=keys),
    )
    inputs = [keys[2], "state"][: 1 + critics.mixer.needs_state]
    mixing = TensorDictModule(critics.mixer, inputs, ["chosen_action_value"])
    theirs = QMixerLoss(local, mixing, action_space="categorical", loss_function="l2")
    theirs.make_value_estimator(gamma=0.5)
    SoftUpdate(theirs, tau=0.1)
    flags = dict.fromkeys(("done", "terminated"), ended[:, None])
    after = {"state": following, "reward": reward[:, None], **flags}
    expected = theirs(TensorDict({"state": state, keys[0]: action, "next": after}, [16]))["loss"]

    batch = Batch(state, action.float(), reward, following, 0.5 * ~ended, reward)
    given = ours(batch, True)["loss_critics"]
    torch.testing.assert_close(given, expected)
    weights = list(critics.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(x, weights) for x in (given, expected)))


def test_the_penalty_is_each_playing_agents_over_its_allowed_choices(tmp_path):
    with Toy(tmp_path, pipeline=relay_pipeline).trainer("pretrain") as trainer:
        loss = trainer.loss_module
    weight, bias = loss.agent.critics.body.layer(-1)
    weight.data.zero_()
    bias.data.copy_(torch.tensor([1.0, 2.0, 3.0, 50.0]))
    state = torch.tensor([[1.0, 1, 0, 0, 0, 0, 0] + [0] * 7])
    gap = loss(Batch(state, torch.zeros(1, 2), *[torch.zeros(1)], state, *torch.zeros(2, 1)), True)
    assert gap["gap"].item() == pytest.approx(np.log(np.e + np.e**2) - 1)


def test_a_stopped_team_resumes_to_the_same_files(tmp_path):
    sections = {"pipeline": relay_pipeline, "finetune": {"frames": 60, "eval_interval": 30}}
    broken = Toy(tmp_path / "broken", stop_at(34), **sections)
    with pytest.raises(StoppedError):
        broken.finetune()
    resumed, whole = broken.finetune(), Toy(tmp_path / "whole", **sections).finetune()
    assert resumed.resumed_from == 34
    assert resumed.artifact.manifest.files == whole.artifact.manifest.files


def test_the_champion_serves_each_agent_alone_from_python_and_onnx(tmp_path):
    file = relay_pipeline(tmp_path, export={"onnx": True}, validation={"info": {"right": "sum"}})
    result = rlpipe.run(file)
    assert result.validate.scores["finetuned"].info["right"].mean == 7
    policy, env = rlpipe.load_policy(result.promote.policy), Relay()
    assert command("export", file, "--out", tmp_path / "team.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "team.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["agents"]) == ["base", "rover"]
    for seed in range(10):
        seen, _ = env.reset(seed=seed)
        assert policy(seen) == env.signs
        assert policy({"base": seen["base"]}) == {"base": env.signs["base"]}
        inputs = {
            "observation": np.float32([[*seen["base"], 0], seen["rover"]["observation"]]),
            "agent": np.int64([0, 1]),
            "action_mask": np.float32([[1, 1, 1, 1], seen["rover"]["action_mask"]]),
        }
        assert session.run(None, inputs)[0].tolist() == [env.signs["base"], env.signs["rover"]]
    inputs["observation"][1, 0] = np.nan
    assert session.run(["status"], inputs)[0].tolist() == [0, 1]
    with pytest.raises(rlpipe.InputError, match="base observes 3 values"):
        policy({"base": np.zeros(3)})


def test_hooks_can_watch_a_team_explore_but_only_in_fine_tuning(tmp_path):
    hooks = [{"hook": "validation_reward", "exploration": "random", "interval": 20}]
    refused = command("run", relay_pipeline(tmp_path, pretrain={"hooks": hooks}))
    assert refused.status == 2
    assert "explores only in fine-tuning" in " ".join(refused.err.split())
    finetune = {"hooks": hooks, "frames": 40}
    toy = Toy(tmp_path, pipeline=relay_pipeline, pretrain={"steps": 5}, finetune=finetune)
    assert len(metric(toy.finetune(), "validation_return")) == 3
