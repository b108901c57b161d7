"""Our losses equal TorchRL's, in value and in gradient, on the same networks and random draws."""

from itertools import pairwise

import pytest
import torch
from support.training import Toy
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import IndependentNormal, ProbabilisticActor, TanhNormal, ValueOperator

from rlpipe.training.experience.batch import Batch

ROWS, GAMMA, SAMPLES = 48, 0.9, 4
pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


class Plain(nn.Sequential):
    """One member of a stacked MLP, in ordinary torch modules."""

    def __init__(self, body, member):
        layers = []
        for weight, bias in list(pairwise(body.parameters()))[::2]:
            linear = nn.Linear(*weight.shape[1:])
            linear.load_state_dict({"weight": weight[member].T, "bias": bias[member, 0]})
            norm = nn.LayerNorm(weight.shape[2], elementwise_affine=False)
            layers += [linear, norm if body.layer_norm else nn.Identity(), nn.ReLU()]
        super().__init__(*layers[:-2])

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


class Head(nn.Module):
    def __init__(self, actor, imitating):
        super().__init__()
        self.body = Plain(actor.body, 0)
        self.log_std = nn.Parameter(actor.log_std.detach().clone())
        self.imitating = imitating

    def forward(self, observation):
        mean, log_std = self.body(observation).chunk(2, -1)
        if self.imitating:
            return mean.tanh(), self.log_std.exp().expand_as(mean)
        return mean, (log_std + self.log_std).clamp(-5, 2).exp()


def their_actor(agent, imitating=False):
    return ProbabilisticActor(
        TensorDictModule(Head(agent.actor, imitating), ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=Bounded(-1, 1, (2,)),
        distribution_class=IndependentNormal if imitating else TanhNormal,
    )


def their_critics(critics):
    keys = ["observation", "action"]
    return [ValueOperator(Plain(critics.body, member), in_keys=keys) for member in range(2)]


def prepared(oracle, agent):
    oracle.make_value_estimator(gamma=GAMMA)
    targets = [TensorDict.from_module(c).data for c in their_critics(agent.target_critics)]
    oracle.target_qvalue_network_params.data.update_(torch.stack(targets))
    return oracle


@pytest.fixture(params=[(16, "blas", True), (64, "sparse", True), (64, "onednn", False)], ids=str)
def loss_of(request, tmp_path, kernel_or_skip):
    width, kernel, layer_norm = request.param

    def make(stage, **section):
        network = {"hidden": [width, width], "layer_norm": layer_norm}
        runtime = {"kernel": kernel_or_skip(kernel), "device": "cpu"}
        toy = Toy(tmp_path, network=network, runtime=runtime, **{stage: section})
        with toy.trainer(stage) as trainer, torch.no_grad():
            # So that targets differ from critics, and nothing is zero by initialisation.
            for parameter in trainer.loss_module.agent.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        return trainer.loss_module

    return make


@pytest.fixture
def batches():
    torch.manual_seed(0)
    state, following, reward = torch.randn(ROWS, 2), torch.randn(ROWS, 2), torch.randn(ROWS)
    action, ended = torch.randn(ROWS, 2).clamp(-1, 1), torch.rand(ROWS) < 0.2
    cut = ended | (torch.rand(ROWS) < 0.2)
    ours = Batch(state, action, reward, following, GAMMA * ~ended, torch.full((ROWS,), -torch.inf))
    after = {"reward": reward, "terminated": ended, "done": cut}
    after = {name: value[:, None] for name, value in after.items()} | {"observation": following}
    return ours, TensorDict({"observation": state, "action": action, "next": after}, [ROWS])


@pytest.fixture
def shared_noise(monkeypatch):
    """Records our Gaussian draws. Put them into `replay` in the order that TorchRL asks."""
    drawn, replay, randn_like = [], [], torch.randn_like

    def recording(*args, **kwargs):
        drawn.append(randn_like(*args, **kwargs))
        return drawn[-1]

    monkeypatch.setattr(torch, "randn_like", recording)
    monkeypatch.setattr(
        torch.distributions.normal, "_standard_normal", lambda *_, **__: replay.pop(0)
    )
    return drawn, replay


def assert_same(loss, part, ours, theirs, their_parameters):
    """Values, gradients, and that the term reaches no other part."""
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    loss.zero_grad()
    ours.backward(retain_graph=True)
    for name, other in loss.parts.items():
        assert all((p.grad is None) == (name != part) for p in other.parameters), name
    if isinstance(their_parameters, torch.Tensor):
        (expected,) = torch.autograd.grad(theirs, their_parameters)
        torch.testing.assert_close(loss.parts[part].parameters[0].grad, expected)
        return
    leaves = dict(sorted(their_parameters.items(True, True), key=lambda item: item[0]))
    gradients = torch.autograd.grad(theirs, list(leaves.values()), retain_graph=True)
    network = getattr(loss.agent, part)
    assert len(gradients) == len(list(network.parameters()))
    for key, expected in zip(leaves, gradients, strict=True):
        if key[-1] == "log_std":
            found = network.log_std.grad
        else:
            weight, bias = network.body.layer(int(key[-2]) // 3)
            found = weight.grad.mT if key[-1] == "weight" else bias.grad
        torch.testing.assert_close(found.reshape(expected.shape), expected, rtol=1e-3, atol=2e-5)


def test_iql(loss_of, batches):
    loss = loss_of("pretrain", algorithm="iql", expectile=0.8, beta=20)
    agent = loss.agent
    oracle = objectives.IQLLoss(
        their_actor(agent, imitating=True),
        their_critics(agent.critics),
        ValueOperator(Plain(agent.value.body, 0), in_keys=["observation"]),
        loss_function="l2",
        expectile=0.8,
        temperature=20,
    )
    ours, theirs = loss(batches[0], True), prepared(oracle, agent)(batches[1])
    for part, name in [("actor", "actor"), ("critics", "qvalue"), ("value", "value")]:
        parameters = getattr(oracle, f"{name}_network_params")
        assert_same(loss, part, ours[f"loss_{part}"], theirs[f"loss_{name}"], parameters)


def assert_same_soft_terms(loss, oracle, ours, theirs, their_critic_loss):
    assert_same(
        loss, "critics", ours["loss_critics"], their_critic_loss, oracle.qvalue_network_params
    )
    assert_same(
        loss, "actor", ours["loss_actor"], theirs["loss_actor"], oracle.actor_network_params
    )
    assert_same(
        loss, "temperature", ours["loss_temperature"], theirs["loss_alpha"], oracle.log_alpha
    )


def test_sac(loss_of, batches, shared_noise):
    loss = loss_of("finetune", alpha=0.3, entropy_backup=True, guard=None)
    agent, (drawn, replay) = loss.agent, shared_noise
    oracle = objectives.SACLoss(
        their_actor(agent), their_critics(agent.critics), loss_function="l2", alpha_init=0.3
    )
    drawn.clear()
    ours = loss(batches[0], True)
    replay += drawn
    theirs = prepared(oracle, agent)(batches[1])
    assert_same_soft_terms(loss, oracle, ours, theirs, theirs["loss_qvalue"])


@pytest.mark.parametrize("max_backup", [False, True])
def test_cql(loss_of, batches, shared_noise, monkeypatch, max_backup):
    section = {"alpha": 0.3, "penalty": 2.5, "samples": SAMPLES, "max_backup": max_backup}
    loss = loss_of("pretrain", algorithm="cql", **section)
    agent, (drawn, replay) = loss.agent, shared_noise
    oracle = objectives.CQLLoss(
        their_actor(agent),
        their_critics(agent.critics),
        loss_function="l2",
        alpha_init=0.3,
        min_q_weight=2.5,
        num_random=SAMPLES,
        max_q_backup=max_backup,
        deterministic_backup=True,
    )
    prepared(oracle, agent)

    def by_state(samples):
        return samples.transpose(0, 1).flatten(0, 1)

    uniform = torch.rand(SAMPLES, ROWS, 2) * 2 - 1
    monkeypatch.setattr(
        torch.Tensor, "uniform_", lambda t, *_: uniform if t.ndim == 3 else by_state(uniform)
    )
    drawn.clear()
    ours = loss(batches[0], True)
    now, later, unused = by_state(drawn[0]), by_state(drawn[1]), torch.zeros(ROWS, 2)
    replay += [*([unused, later] if max_backup else [drawn[2]]), now, later, unused, drawn[-1]]
    theirs = oracle(batches[1])
    assert_same_soft_terms(loss, oracle, ours, theirs, theirs["loss_qvalue"] + theirs["loss_cql"])


def test_calibration_lifts_only_the_policys_actions(tmp_path, batches):
    toy = Toy(tmp_path, pretrain={"algorithm": "cql", "calibrated": True, "samples": SAMPLES})
    with toy.trainer("pretrain") as trainer:
        loss = trainer.loss_module

    def gap(return_to_go):
        torch.manual_seed(1)
        batch = batches[0]._replace(return_to_go=torch.full((ROWS,), return_to_go))
        return loss(batch, False)["gap"].item()

    assert gap(-1000.0) == gap(-torch.inf)
    # Far above every Q, the bound alone sets each of the two critics' logsumexp.
    assert gap(200.0) - gap(100.0) == pytest.approx(200, abs=1e-3)
