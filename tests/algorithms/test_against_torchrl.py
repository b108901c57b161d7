"""Our losses equal TorchRL's, in value and in gradient, on the same networks and random draws."""

from itertools import pairwise

import pytest
import torch
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import (
    IndependentNormal,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)

from rlpipe.training.experience.batch import Batch, Experience, as_tensordict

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


@pytest.fixture(params=[(16, "blas", True), (64, "sparse", True), (64, "sparse", False)], ids=str)
def loss_of(request, tmp_path, kernel_or_skip):
    width, kernel, layer_norm = request.param

    def make(stage, pipeline=tiny_pipeline, critics=2, **section):
        network = {"hidden": [width, width], "layer_norm": layer_norm, "critics": critics}
        runtime = {"kernel": kernel_or_skip(kernel), "device": "cpu"}
        toy = Toy(tmp_path, None, pipeline, network=network, runtime=runtime, **{stage: section})
        with toy.trainer(stage) as trainer, torch.no_grad():
            # So that targets differ from critics, and nothing is zero by initialisation.
            for name, parameter in trainer.loss_module.named_parameters():
                if name != "log_alpha":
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
    for name, other in loss.groups.items():
        assert any(p.grad is not None for p in other.parameters) == (name == part), name
    if isinstance(their_parameters, torch.Tensor):
        (expected,) = torch.autograd.grad(theirs, their_parameters)
        torch.testing.assert_close(loss.groups[part].parameters[0].grad, expected)
        return
    leaves = dict(sorted(their_parameters.items(True, True), key=lambda item: item[0]))
    gradients = torch.autograd.grad(
        theirs, list(leaves.values()), retain_graph=True, materialize_grads=True
    )
    network = getattr(loss.agent, part)
    assert len(gradients) == len(list(network.parameters()))
    for key, expected in zip(leaves, gradients, strict=True):
        if key[-1] == "log_std":
            found = network.log_std.grad
            found = torch.zeros_like(expected) if found is None else found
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


class BestGuess(Head):
    def forward(self, observation):
        return self.body(observation).chunk(2, -1)[0].tanh()


def their_deterministic_actor(actor):
    return TensorDictModule(BestGuess(actor, False), ["observation"], ["action"])


def copy_into(parameters, module):
    parameters.data.update_(TensorDict.from_module(module).data)


@pytest.mark.parametrize("algorithm", ["td3", "td3_bc"])
def test_td3(loss_of, batches, algorithm):
    stage, kind = "finetune", objectives.TD3Loss
    if algorithm == "td3_bc":
        stage, kind = "pretrain", objectives.TD3BCLoss
    loss = loss_of(stage, algorithm=algorithm, target_noise=0.9, target_noise_clip=1.1)
    oracle = kind(
        their_deterministic_actor(loss.agent.actor),
        their_critics(loss.agent.critics),
        bounds=(-1.0, 1.0),
        policy_noise=0.9,
        noise_clip=1.1,
        loss_function="l2",
    )
    copy_into(oracle.target_actor_network_params, their_deterministic_actor(loss.target_actor))
    prepared(oracle, loss.agent)
    torch.manual_seed(1)
    ours = loss(batches[0], True)
    torch.manual_seed(1)
    theirs = oracle(batches[1])
    critics, actor = oracle.qvalue_network_params, oracle.actor_network_params
    assert_same(loss, "critics", ours["loss_critics"], theirs["loss_qvalue"], critics)
    loss.agent.actor.log_std.register_hook(torch.zeros_like)  # only ours fits the spread
    assert_same(loss, "actor", ours["loss_actor"], theirs["loss_actor"], actor)


def test_ddpg(loss_of, batches):
    loss = loss_of("finetune", algorithm="ddpg", critics=1)
    critic, target = (
        ValueOperator(Plain(each.body, 0), in_keys=["observation", "action"])
        for each in (loss.agent.critics, loss.agent.target_critics)
    )
    actor = their_deterministic_actor(loss.agent.actor)
    oracle = objectives.DDPGLoss(actor, critic, delay_actor=True)
    oracle.make_value_estimator(gamma=GAMMA)
    copy_into(oracle.target_actor_network_params, their_deterministic_actor(loss.target_actor))
    copy_into(oracle.target_value_network_params, target)
    ours, theirs = loss(batches[0], True), oracle(batches[1])
    for part, name in [("actor", "actor"), ("critics", "value")]:
        parameters = getattr(oracle, f"{name}_network_params")
        assert_same(loss, part, ours[f"loss_{part}"], theirs[f"loss_{name}"], parameters)


@pytest.mark.parametrize("double", [True, False])
def test_dqn(loss_of, batches, double):
    loss = loss_of("finetune", doors_pipeline, critics=1, algorithm="dqn", double=double)
    critic, target = (
        QValueActor(Plain(each.body, 0), in_keys=["observation"], action_space="one-hot")
        for each in (loss.agent.critics, loss.agent.target_critics)
    )
    oracle = objectives.DQNLoss(critic, double_dqn=double, action_space="one-hot")
    oracle.make_value_estimator(gamma=GAMMA)
    copy_into(oracle.target_value_network_params, target)
    batch, action = batches[0], torch.eye(4)[torch.randint(4, (ROWS,))]
    state, following = (
        torch.cat([each, torch.ones(ROWS, 4)], 1)
        for each in (batch.observation, batch.next_observation)
    )
    ours = loss(batch._replace(observation=state, action=action, next_observation=following), False)
    theirs = oracle(batches[1].set("action", action))["loss"]
    assert_same(loss, "critics", ours["loss_critics"], theirs, oracle.value_network_params)


@pytest.mark.parametrize(
    ("section", "kind", "options"),
    [
        ({"algorithm": "reinforce"}, objectives.ReinforceLoss, {}),
        ({"algorithm": "a2c", "entropy_weight": 0.3}, objectives.A2CLoss, {"entropy_coeff": 0.3}),
        (
            {"algorithm": "ppo", "entropy_weight": 0.3, "clip": 0.1},
            objectives.ClipPPOLoss,
            {"entropy_coeff": 0.3, "clip_epsilon": 0.1},
        ),
        (
            {"algorithm": "ppo", "proximal_rate": 0.1},
            objectives.ClipPPOLoss,
            {"entropy_coeff": 0.0, "delay_actor": True, "max_importance_ratio": 100.0},
        ),
    ],
)
def test_policy_gradients(loss_of, batches, section, kind, options):
    def gaussian(actor):
        head = TensorDictModule(Head(actor, False), ["observation"], ["loc", "scale"])
        return ProbabilisticActor(
            head, ["loc", "scale"], distribution_class=IndependentNormal, return_log_prob=True
        )

    loss = loss_of("finetune", rollout=50, **section)
    value = ValueOperator(Plain(loss.agent.value.body, 0), in_keys=["observation"])
    oracle = kind(gaussian(loss.agent.actor), value, loss_critic_type="l2", **options)
    if "proximal_rate" in section:
        copy_into(oracle.target_actor_network_params, gaussian(loss.proximal))
    state, action = batches[0].observation, batches[0].action
    earlier = loss.agent.actor.distribution(state).log_prob(action).detach() + torch.randn(ROWS) / 4
    earlier[0] -= 6  # beyond the largest ratio
    batch = Experience(state, action, earlier, torch.randn(ROWS, 1), torch.randn(ROWS, 1))
    ours, theirs = loss(batch, True), dict(oracle(as_tensordict(batch)).items())
    critic = theirs.pop("loss_critic" if "loss_critic" in theirs else "loss_value")
    actor = sum(term for name, term in theirs.items() if name.startswith("loss_"))
    assert_same(loss, "value", ours["loss_value"], critic, oracle.critic_network_params)
    assert_same(loss, "actor", ours["loss_actor"], actor, oracle.actor_network_params)
