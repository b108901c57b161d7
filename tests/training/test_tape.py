"""A tape gives the very bits that running the loss's Python gives."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.panel import panel_pipeline
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy

import rlpipe
from rlpipe.algorithms import iql
from rlpipe.training.compute.tape import Tape

STEPS = [
    lambda x: x.t().contiguous().t(),
    lambda x: x.tanh().clone().mul_(3),
    lambda x: x + torch.randn_like(x),
    lambda x: x - x.amin(0),
    lambda x: x * x.max(1, keepdim=True).values.sigmoid(),
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda x: x[torch.randperm(len(x))],
    lambda x: x.clone().unsqueeze_(0).expand(2, -1, -1).logsumexp(0),
    lambda x: torch.where(x > 0, x, 0.5),
    lambda x: x @ x.t().softmax(0) @ x,
    lambda x: x + torch.nn.functional.mse_loss(x, x.detach().flip(0)),
    lambda x: x.new_zeros(x.shape).add_(x),
    lambda x: torch.conv2d(x.detach()[None], x[None, None, :, :3], padding=1)[0],
]


@given(st.lists(st.sampled_from(STEPS), max_size=6))
def test_replayed_on_new_numbers_it_gives_their_values_and_gradients(steps):
    def work(x):
        y = x
        for step in steps:
            y = step(y)
        return y, *torch.autograd.grad(y.square().mean(), x)

    tape, x = Tape(), torch.ones(3, 4, requires_grad=True)
    with tape.recording():
        taped = work(x)
    assert tape.playable
    for seed in range(2):
        x.detach().copy_(torch.randn(3, 4, generator=torch.manual_seed(seed)))
        torch.manual_seed(seed)
        tape.play()
        torch.manual_seed(seed)
        assert all(map(torch.equal, taped, work(x)))


aten = torch.ops.aten
TRANSLATED = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.minimum, torch.maximum),
    *(torch.lt, torch.gt, torch.eq),
    lambda a, b: -a.sub(b, alpha=4) / 0.3 + (0.1 - a).square() * 3,
    lambda a, b: torch.where(a < 0.1, a, b) * (b > 0),
    lambda a, b: a.clamp(-0.3, 0.7) + a.clamp_min(0.1) + b.clamp_max(0.2) + a.clamp(max=b),
    lambda a, b: torch.nn.functional.hardtanh(a, -1, 0.5),
    lambda a, b: aten.hardtanh_backward(a, b.nan_to_num(), -1, 0.5),
    lambda a, b: aten.mse_loss_backward(a.flatten()[0], a, b.expand_as(a), 1),
    lambda a, b: aten.mse_loss(a.contiguous(), b.expand_as(a), 1),
    lambda a, b: aten.mse_loss(a.contiguous(), b.expand_as(a), 2),
    lambda a, b: a.amin(0) + a.amax(0, keepdim=True),
    lambda a, b: a.sum(0) + a.mean(-1, keepdim=True) + a.mean() + b.sum(),
    lambda a, b: a / (a > b).sum(0),
    lambda a, b: torch.cat([a, b.expand_as(a)], -1),
    lambda a, b: torch.stack([a, b.expand_as(a)], -2).sum(-2),
    lambda a, b: a.repeat(3, *[1] * (a.dim() - 1)),
    lambda a, b: aten.slice_backward(a, [*a.shape[:-1], 2 * a.shape[-1]], -1, 1, 2**62, 2),
    lambda a, b: torch.addcmul(a.exp(), a, b.tanh(), value=-0.5) + torch.ones_like(a),
    # These take arguments that the translation must leave to torch.
    lambda a, b: a.add(b, alpha=0.3) + a.div(b, rounding_mode="floor") + a**3 + 2**b + a**b,
    lambda a, b: torch.cat([a, a.new_empty(0)]),
    lambda a, b: a.sum(dtype=torch.float64) + a.sum([]) + a.amin() + a.sum().amax(0) + a.double(),
]


@pytest.mark.parametrize("work", TRANSLATED)
@pytest.mark.parametrize("shape", [(1,), (2, 67), (3, 33, 6), (2, 3, 2, 9)], ids=str)
def test_operations_that_c_takes_over_give_torchs_bits(work, shape):
    odd = torch.tensor([0, 0.5, -1, 1e-40, torch.inf, -torch.inf, torch.nan])
    memory = torch.ones(2, *shape, 2)
    strided, dense = memory[0, ..., 0], memory[1].flatten()[: memory[1].numel() // 2].view(shape)
    for a, b in [(dense, strided), (strided.transpose(0, -1), strided.flatten()[:1]), (dense,) * 2]:
        tape = Tape()
        with tape.recording():
            taped = work(a, b)
        for share in (0, 0.2):
            memory.normal_(generator=torch.manual_seed(0))
            picked = odd[torch.randint(len(odd), memory.shape)]
            memory.copy_(torch.where(torch.rand_like(memory) < share, picked, memory))
            tape.play()
            torch.testing.assert_close(taped, work(a, b), rtol=0, atol=0, equal_nan=True)


def test_neighbouring_simple_operations_are_one_call(kernel_or_skip):
    kernel_or_skip("sparse")
    tape, x = Tape(), torch.ones(2, 5, requires_grad=True)
    with tape.recording():
        y = torch.where(x < 0, x.square(), x / 3).sum(0)
        y.backward(torch.ones_like(y))
    assert len(tape.program.steps) == 1


@pytest.mark.parametrize(
    "work", [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], torch.nonzero]
)
def test_work_whose_course_depends_on_values_is_not_playable(work):
    tape = Tape()
    with tape.recording():
        work(torch.ones(3))
    assert not tape.playable


@pytest.fixture
def sparse(kernel_or_skip):
    runtime = {"device": "cpu", "kernel": kernel_or_skip("sparse")}
    return {"runtime": runtime, "network": {"hidden": [64, 64], "critics": 3}}


def trained(toy, stage, start, taped):
    """The final state and the metrics, and how often the loss's Python ran."""
    with toy.trainer(stage, start) as trainer:
        if not taped:
            trainer.optimization_stepper.expect_changes()
        calls = []
        trainer.loss_module.register_forward_hook(lambda *_: calls.append(1))
        trainer.train()
    state = trainer.loss_module.state_dict().values()
    weights = [value.tolist() for value in state if torch.is_tensor(value)]
    return (weights, trainer.metrics.points), len(calls)


CLIPPED = {"critics": {"clip_norm": 0.1}, "actor": {"name": "SGD", "options": {"momentum": 0.9}}}


@pytest.mark.parametrize("pipeline", [tiny_pipeline, doors_pipeline])
@pytest.mark.parametrize(
    ("stage", "section"),
    [
        ("pretrain", {"algorithm": "iql", "optimizers": CLIPPED}),
        ("pretrain", {"algorithm": "cql"}),
        ("pretrain", {"algorithm": "cql", "calibrated": True, "max_backup": True}),
        ("finetune", {"algorithm": "sac"}),
        ("finetune", {"target_critics": 2, "actor_critics": "mean", "entropy_backup": True}),
        ("finetune", {"algorithm": "td3", "critic_warmup": 5}),
    ],
)
def test_a_taped_stage_equals_one_that_is_not(tmp_path, sparse, pipeline, stage, section):
    if pipeline is doors_pipeline and section.get("algorithm") == "td3":
        section = {"algorithm": "dqn"}
    sections = {"pretrain": {"steps": 30, "eval_interval": 0}}
    sections["finetune"] = {"frames": 80, "updates_per_frame": 0.375, "eval_interval": 0}
    sections[stage] = sections[stage] | section
    toy = Toy(tmp_path, pipeline=pipeline, **sparse, **sections)
    start = toy.pretrain().policy if stage == "finetune" else None
    (found, few), (expected, all_calls) = (trained(toy, stage, start, t) for t in (True, False))
    assert found == expected
    assert few <= 2
    guarded = stage == "finetune" and section.get("algorithm", "sac") == "sac"
    assert all_calls == (22 if guarded else 30)  # The guard's test needs no updates.


@pytest.mark.parametrize(("stage", "algorithm"), [("pretrain", "cql"), ("finetune", "sac")])
def test_so_does_one_with_choices_beside_amounts(tmp_path, sparse, stage, algorithm):
    section = {"algorithm": algorithm}
    test_a_taped_stage_equals_one_that_is_not(tmp_path, sparse, panel_pipeline, stage, section)


def test_a_loss_that_reads_a_value_is_run_every_time(tmp_path, sparse, monkeypatch):
    def rescaled(q, batch, next_value):
        return (q - batch.reward).square().mean() / float(batch.reward.std())

    monkeypatch.setattr(iql, "bellman_error", rescaled)
    toy = Toy(tmp_path, **sparse, pretrain={"steps": 20})
    assert trained(toy, "pretrain", None, True) == trained(toy, "pretrain", None, False)


FREEZER = """
from torchrl.trainers import TrainerHookBase

class Freezer(TrainerHookBase):
    def register(self, trainer, name):
        value = trainer.loss_module.agent.value
        trainer.register_op("post_optim", lambda: value.requires_grad_(False))
    def state_dict(self):
        return {}
    def load_state_dict(self, state):
        pass
"""


def test_what_a_users_hook_changes_takes_effect(tmp_path, sparse):
    (tmp_path / "freezer.py").write_text(FREEZER)
    hooks = [{"hook": "custom", "class": "freezer:Freezer"}]
    toy = Toy(tmp_path, **sparse, pretrain={"steps": 20, "hooks": hooks})
    assert trained(toy, "pretrain", None, True) == trained(toy, "pretrain", None, False)


def test_what_the_owner_of_a_trainer_changes_takes_effect(tmp_path, sparse):
    file, biases = tiny_pipeline(tmp_path, **sparse, pretrain={"steps": 20}), []
    for later in (0.1, 0.9):
        trainer = rlpipe.make_trainer(file)
        trainer.register_op(
            "post_optim", lambda loss=trainer.loss_module, to=later: setattr(loss, "expectile", to)
        )
        trainer.train()
        trainer.save_policy(tmp_path / "policy.safetensors")
        biases.append(load_file(tmp_path / "policy.safetensors")["value.body.bias2"].item())
    assert biases[0] < biases[1]
