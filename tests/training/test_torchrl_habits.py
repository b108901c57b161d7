"""What a user of TorchRL's trainers expects. Each part does its work, and resumes to the bit."""

import pytest
import torch
from support.quick import Quick, quick_pipeline
from support.toy import doors_pipeline, tiny_pipeline
from support.training import stop_at
from tensordict import TensorDict
from torchrl.trainers import OptimizerHook
from torchrl.trainers.trainers import _resolve_module

import rlpipe
from rlpipe.config.load import load_pipeline
from rlpipe.errors import InputError, StoppedError

pytestmark = pytest.mark.filterwarnings("ignore:OptimizerHook will be replaced")

HABITS = """
import torch
from torchrl.trainers import LRSchedulerHook, OptimizerHook, TrainerHookBase


class Signs(torch.optim.Optimizer):
    def __init__(self, params, lr, memory):
        super().__init__(params, {"lr": lr, "memory": memory})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                p -= group["lr"] * mean.lerp_(p.grad, 1 - group["memory"]).sign()


class Stateless(TrainerHookBase):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Halving(Stateless):
    def register(self, trainer, name):
        scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 7, 0.5)
        LRSchedulerHook(scheduler, "optim").register(trainer)


class OwnActorStep(Stateless):
    def register(self, trainer, name):
        optimizer = torch.optim.RMSprop(trainer.loss_module.actor_network.parameters(), 1e-3)
        OptimizerHook(optimizer, ["loss_actor"]).register(trainer)
"""
SIGNS = {"class": "habits:Signs", "options": {"memory": 0.5}}
STEP_LR = {"class": "StepLR", "options": {"step_size": 7, "gamma": 0.5}}
ONE_CYCLE = {"class": "OneCycleLR", "options": {"max_lr": 0.01, "total_steps": 41}}


def custom(name):
    return {"hooks": [{"hook": "custom", "class": f"habits:{name}"}]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "habits.py").write_text(HABITS)
    return tmp_path


def trainer_of(folder, stage="pretrain", **section):
    return rlpipe.make_trainer(quick_pipeline(folder, **{stage: section}), stage)


def weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


@pytest.mark.parametrize(
    ("section", "env"),
    [
        ({"optimizers": {"actor": SIGNS | {"scheduler": STEP_LR}}}, {}),
        ({"optimizers": {"critics": {"scheduler": ONE_CYCLE}}}, {}),
        (custom("Halving") | {"optimizers": {"critics": {"name": "RMSprop"}}}, {}),
        (custom("OwnActorStep"), {}),
    ],
    ids=["named classes", "a scheduler of momentum", "LRSchedulerHook", "OptimizerHook"],
)
def test_it_changes_the_result_and_resumes_to_the_same_bits(folder, section, env):
    def toy(store, progress=None, section=section, env=env):
        finetune = {"frames": 40, "critic_warmup": 4} | section
        return Quick(folder, progress, store=store, pretrain=None, finetune=finetune, env=env)

    with pytest.raises(StoppedError):
        toy("stopped", stop_at(23)).finetune()
    resumed, whole = toy("stopped").finetune(), toy("whole").finetune()
    assert resumed.resumed_from == 23
    assert resumed.artifact.content == whole.artifact.content
    assert whole.artifact.content != toy("whole", None, {}, {}).finetune().artifact.content


def rates_of(trainer):
    rates = {name: [] for name in trainer.optimizers}

    def note(batch):
        for name, optimizer in trainer.optimizers.items():
            rates[name].append(optimizer.param_groups[0]["lr"])

    trainer.register_op("process_optim_batch", note)
    trainer.train()
    return rates


HALVED = pytest.approx([3e-3] * 7 + [1.5e-3] * 7 + [7.5e-4] * 6)


def test_an_optimizer_and_a_scheduler_are_named_by_their_class(folder):
    trainer = trainer_of(folder, optimizers={"value": SIGNS | {"scheduler": STEP_LR}})
    value, steps = trainer.loss_module.agent.value, []
    trainer.register_op("post_optim", lambda: steps.append(weights(value)))
    rates = rates_of(trainer)
    assert (rates["value"], rates["critics"]) == (HALVED, [3e-3] * 20)
    moves = torch.stack(steps).diff(dim=0).abs().amax(1)
    assert moves.tolist() == pytest.approx(rates["value"][1:], rel=0.01)


def test_an_edited_optimizer_makes_the_stage_again(folder):
    sections = {"pretrain": {"steps": 1, "optimizers": {"actor": SIGNS}}}
    assert [Quick(folder, **sections).pretrain().reused for _ in range(2)] == [False, True]
    (folder / "habits.py").write_text(HABITS.replace(".sign()", ".tanh()"))
    assert not Quick(folder, **sections).pretrain().reused


@pytest.mark.parametrize(
    ("actor", "message"),
    [
        ({"class": "habits:Halving"}, "class: habits:Halving is not a subclass of torch.optim.Opt"),
        ({"class": "Lion"}, "class: cannot import torch.optim:Lion"),
        ({"class": "LBFGS"}, ": .*'closure'"),
        ({"scheduler": {"class": "StepLR"}}, "scheduler.options: .*'step_size'"),
        ({"scheduler": {"class": "ReduceLROnPlateau"}}, ": .*'metrics'.*with no arguments"),
        ({"scheduler": STEP_LR, "schedule": "linear"}, ".*either `schedule` or `scheduler`"),
    ],
)
def test_a_class_that_cannot_work_is_named_before_any_training(folder, actor, message):
    with pytest.raises(InputError, match=f"finetune.optimizers.actor.?{message}"):
        Quick(folder, finetune={"optimizers": {"actor": actor}}).pretrain()


@pytest.mark.parametrize("key", ["class=os:system", "scheduler={class: StepLR}"])
def test_a_deployments_overrides_cannot_name_a_class(folder, key):
    file = tiny_pipeline(folder)
    assert load_pipeline(file, untrusted=["pretrain.optimizers.actor.name=SGD"])
    with pytest.raises(InputError, match="overrides cannot set"):
        load_pipeline(file, untrusted=[f"pretrain.optimizers.actor.{key}"])


def test_torchrls_scheduler_hook_moves_every_groups_rate(folder):
    constant = {"actor": {"schedule": "constant"}}
    rates = rates_of(trainer_of(folder, optimizers=constant, **custom("Halving")))
    assert rates == dict.fromkeys(["actor", "value", "critics"], HALVED)


def test_torchrls_optimizer_hook_steps_its_parameters_in_our_place(folder):
    rmsprop = {"name": "RMSprop", "learning_rate": 1e-3}
    sections = {
        "ours": {"optimizers": {"actor": rmsprop}},
        "hook": custom("OwnActorStep"),
        "all": {"optimizers": {"actor": rmsprop}},
    }
    results = []
    for name, section in sections.items():  # SAC's actor is due in only some updates.
        trainer = trainer_of(folder, "finetune", frames=20, **section)
        if name == "all":
            OptimizerHook(trainer.optimizer).register(trainer)
        trainer.train()
        results.append(weights(trainer.loss_module.agent))
    assert all(torch.equal(results[0], each) for each in results[1:])


def test_hooks_see_and_change_the_terms_before_the_backward_pass(folder):
    trainer, batches = trainer_of(folder), []
    agent = trainer.loss_module.agent
    before = weights(agent.actor), weights(agent.value)
    trainer.register_op("post_loss", batches.append)
    trainer.register_op("process_loss", lambda _, terms: terms.exclude("loss_actor"))
    trainer.train()
    assert [batch["observation"].shape for batch in batches] == [(32, 2)] * 20
    assert torch.equal(before[0], weights(agent.actor))
    assert not torch.equal(before[1], weights(agent.value))


@pytest.mark.parametrize("pipeline", [tiny_pipeline, doors_pipeline])
def test_the_networks_are_tensordict_modules_at_torchrls_paths(tmp_path, pipeline):
    with Quick(tmp_path, None, pipeline).trainer("pretrain") as trainer:
        trainer.train()
    agent, batch = trainer.loss_module.agent, trainer._draw()
    state, logged = batch["observation"], batch["action"]
    expected = {
        "actor_network": (agent.actor, "action", agent.actor.act(state)),
        "qvalue_network": (agent.critics, "state_action_value", agent.critics(state, logged).T),
        "value_network": (agent.value, "state_value", agent.value(state)[:, None]),
    }
    for path, (network, key, values) in expected.items():
        module = _resolve_module(trainer, f"loss_module.{path}")
        assert torch.equal(module(batch.clone())[key], values)
        shared = TensorDict.from_module(module).values(True, True)
        assert set(network.parameters()) <= set(shared)
