"""What a user of TorchRL's trainers expects. Each part does its work, and resumes to the bit."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rlpipe.flows.parameters import resolve
from support.quick import Quick, quick_pipeline
from support.toy import doors_pipeline, tiny_pipeline
from support.training import metric, stop_at
from tensordict import TensorDict
from torchrl.trainers import OptimizerHook
from torchrl.trainers.trainers import _resolve_module

import rlpipe
from rlpipe.config.load import load_pipeline
from rlpipe.config.stage import PrioritySettings
from rlpipe.envs.make import make_env
from rlpipe.errors import InputError, StoppedError
from rlpipe.training.experience.batch import Batch
from rlpipe.training.experience.priorities import Priorities, WeightedBatch
from rlpipe.training.loss import bellman_error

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


class Costs(TrainerHookBase):
    total = 0.0

    def add(self, frames):
        self.total += frames["next", "info", "cost"].sum().item()
        return {"total_cost": self.total}

    def register(self, trainer, name):
        trainer.register_op("pre_steps_log", self.add)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
"""
PARTS = """
import numpy as np
from toy_line import Line


class TwoParts(Line):
    def step(self, action):
        observation, reward, *ends, info = super().step(action)
        return observation, np.array([reward, self.age]), *ends, info


class Chatty(Line):
    def step(self, action):
        *rest, _ = super().step(action)
        info = {"age": self.age, "note": "text", "image": np.zeros(3)}
        return *rest, info | ({"left": np.True_} if self.position < 0 else {})
"""
SIGNS = {"class": "habits:Signs", "options": {"memory": 0.5}}
STEP_LR = {"class": "StepLR", "options": {"step_size": 7, "gamma": 0.5}}
ONE_CYCLE = {"class": "OneCycleLR", "options": {"max_lr": 0.01, "total_steps": 41}}
OWN_ENV = {"hook": "validation_reward", "interval": 10, "episodes": 1, "label": "own"}
OWN_ENV["env"] = {"factory": "toy_line:Line", "kwargs": {"bonus": 100}}


def custom(name):
    return {"hooks": [{"hook": "custom", "class": f"habits:{name}"}]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "habits.py").write_text(HABITS)
    (tmp_path / "parts.py").write_text(PARTS)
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
        ({"replay_capacity": 10}, {}),
        ({"prioritized": {}, "replay_capacity": 30}, {}),
        ({"target_interval": 9}, {}),
        (custom("Costs"), {}),
        ({"hooks": [OWN_ENV]}, {}),
        ({}, {"reward_weights": {"reward": 1, "cost": -0.5}}),
    ],
    ids=str,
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
    assert load_pipeline(*resolve(str(file), ["pretrain.optimizers.actor.name=SGD"], deployed=True))
    with pytest.raises(InputError, match="overrides cannot set"):
        load_pipeline(*resolve(str(file), [f"pretrain.optimizers.actor.{key}"], deployed=True))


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


def frames_drawn(trainer):
    """For each update, the frames so far and the frames in its batch."""
    drawn = []

    def note(batch):
        scaler, rows = trainer.loss_module.agent.scaler, trainer.collector.replay.rows()
        actions = scaler.action(torch.tensor(rows[:, trainer.collector.replay.layout.action]))
        found = (batch["action"][:, None] == actions).all(-1).nonzero()[:, 1]
        drawn.append((len(rows), found.tolist()))

    trainer.register_op("process_optim_batch", note)
    trainer.train()
    return drawn


@pytest.mark.parametrize("prioritized", [None, {}])
def test_only_the_latest_frames_are_replayed_and_all_are_kept(folder, prioritized):
    section = {"frames": 30, "replay_capacity": 8, "offline_fraction": 0, "batch_size": 256}
    trainer = trainer_of(folder, "finetune", prioritized=prioritized, **section)
    ages = [{count - 1 - frame for frame in found} for count, found in frames_drawn(trainer)]
    assert set.union(*ages) == set(range(8))
    assert len(trainer.collector.replay.rows()) == 30


def test_priorities_and_weights_are_the_papers():
    priorities = Priorities(PrioritySettings(alpha=0.5, beta=0.5), frames=5)
    logged_and_collected = SimpleNamespace(
        frame=torch.tensor([-1, 0, 1, 2, 3]), td_error=torch.tensor([900.0, 1, 1, 16, 81])
    )
    priorities.update(None, [logged_and_collected], {})
    drawn = priorities.draw((torch.arange(23).double() + 0.5) / 23, first=1, end=5)
    # The last frame has never been replayed, and takes the largest priority.
    assert drawn.bincount().tolist() == [0, 1, 4, 9, 9]
    batch = priorities.weighted(Batch._make([torch.zeros(25)] * len(Batch._fields)))
    weights = torch.tensor([0, 1, 1 / 2, 1 / 3, 1 / 3])[drawn]
    torch.testing.assert_close(batch.weight, torch.cat([torch.ones(2), weights / weights.mean()]))


def test_a_surprising_frame_is_replayed_most_and_weighs_least(folder):
    section = {"frames": 60, "prioritized": {"alpha": 0.7, "beta": 1}, "anneal": "constant"}
    trainer, batches = trainer_of(folder, "finetune", n_step=1, **section), []
    replay = trainer.collector.replay

    def surprise():
        if trainer.collected_frames == 20:
            replay._table[19, replay.layout.reward] = 1000

    trainer.register_op("pre_optim_steps", surprise)
    trainer.register_op("post_optim_log", batches.append)
    trainer.train()
    frames, weights = (torch.stack([b[key] for b in batches[-20:]]) for key in ("frame", "weight"))
    assert (frames[:, :16] == -1).all()
    assert (weights[:, :16] == 1).all()
    assert 0.2 < (frames[:, 16:] == 19).float().mean() < 0.99  # A uniform draw gives 0.02.
    # The newest frames take the largest priority, so the comparison is with older ones.
    assert weights[frames == 19].mean() < 0.5 * weights[(frames >= 0) & (frames < 19)].mean()


def test_the_critics_loss_takes_the_weights_and_gives_the_errors():
    q, weight = torch.tensor([[1.0, 5.0], [3.0, 5.0]]), torch.tensor([1.5, 0.5])
    zeros = Batch._make([torch.zeros(2)] * len(Batch._fields))
    batch = WeightedBatch(*zeros, weight, torch.arange(2), torch.zeros(2))
    assert bellman_error(q, batch, torch.zeros(2)) == (1.5 * (1 + 9) + 0.5 * (25 + 25)) / 2
    assert batch.td_error.tolist() == [2, 5]


def test_hard_updates_copy_the_networks_at_their_interval(folder):
    section = {"algorithm": "td3", "frames": 20, "critic_warmup": 0, "target_interval": 7}
    trainer, seen = trainer_of(folder, "finetune", **section), []
    loss = trainer.loss_module
    pairs = (loss.agent.critics, loss.agent.target_critics), (loss.agent.actor, loss.target_actor)

    def note():
        seen.append([torch.cat([weights(pair[side]) for pair in pairs]) for side in (0, 1)])

    note()
    trainer.register_op("post_optim", note)
    trainer.train()
    assert len(seen) == 21
    assert all(torch.equal(target, seen[n - n % 7][0]) for n, (_, target) in enumerate(seen))


@pytest.mark.parametrize("subprocesses", [False, True])
def test_a_hook_sees_the_numbers_in_info(folder, subprocesses):
    env = {"factory": "parts:Chatty", "subprocesses": subprocesses}
    file = quick_pipeline(folder, env=env, finetune={"frames": 40, "envs": 2})
    trainer, ticks = rlpipe.make_trainer(file, "finetune"), []
    trainer.register_op("pre_steps_log", lambda frames: ticks.append(frames["next"]))
    trainer.train()
    assert {key for tick in ticks for key in list(tick["info"].keys())} == {"age", "left"}
    for number, tick in enumerate(ticks):
        assert tick["info", "age"].tolist() == [[number % 10 + 1]] * 2
        left = tick["info"].get("left", torch.full((2, 1), torch.nan))
        assert torch.equal(left.isnan(), tick["observation"][:, :1] >= 1000)


def test_the_validation_hook_has_its_own_environment_where_the_pipeline_has_none(folder):
    def pretrained(**env):
        hooks = [OWN_ENV | {"env": OWN_ENV["env"] | env}]
        return Quick(folder, env=None, pretrain={"hooks": hooks}).pretrain()

    assert metric(pretrained(), "own_return") == pytest.approx([1000] * 3, abs=15)
    source = folder / "parts.py"
    assert not pretrained(factory="parts:Chatty").reused
    source.write_text(PARTS + "# edited")
    assert not pretrained(factory="parts:Chatty").reused
    with pytest.raises(InputError, match="hook own does not fit: actions are"):
        pretrained(factory="toy_line:Doors", kwargs={})


def returns_with(folder, **env):
    settings = load_pipeline(quick_pipeline(folder, env=env)).env
    with closing(make_env(settings)) as made:
        made.reset(seed=0)
        return [made.step(np.float32([70, 0]))[1] for _ in range(2)]


def test_the_parts_of_a_reward_are_weighed(folder):
    plain = np.array(returns_with(folder))
    expected = pytest.approx(2 * plain - 0.5 * np.array([1, 2]))
    assert returns_with(folder, factory="parts:TwoParts", reward_weights=[2, -0.5]) == expected
    named = {"factory": "parts:Chatty", "reward_weights": {"reward": 2, "age": -0.5}}
    assert returns_with(folder, **named) == expected
    assert returns_with(folder, frame_skip=2, **named)[0] == pytest.approx(2 * plain.sum() - 1.5)
    with pytest.raises(InputError, match="has 3 weights for 2 parts"):
        returns_with(folder, factory="parts:TwoParts", reward_weights=[1, 1, 1])
    with pytest.raises(InputError, match="no `costs`, only cost, is_success, reward"):
        returns_with(folder, reward_weights={"costs": 1})
