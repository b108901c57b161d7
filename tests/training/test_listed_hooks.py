from pathlib import Path

import pytest
from support.own_code import install
from support.quick import Quick
from support.training import Toy, metric, same_weights, stop_at

from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError, StoppedError
from rlpipe.policy.header import Header, read_header

LONGER = {"steps": 200, "eval_interval": 0}


def points(result, name):
    rows = [line.split(",") for line in (Path(result.path) / "metrics.csv").read_text().split()]
    return {int(step): float(value) for step, key, value in rows if key == name}


def test_hooks_watch_without_changing_what_is_learned(tmp_path):
    hooks = [
        {"hook": "validation_reward", "interval": 70, "episodes": 3, "info": ["cost"]},
        {"hook": "validation_reward", "label": "noisy", "exploration": "random", "at_start": False},
        {"hook": "log"},
        {"hook": "snapshots", "interval": 45, "keep": 3},
    ]
    watched = Toy(tmp_path / "a", pretrain={**LONGER, "hooks": hooks}).pretrain()
    assert same_weights(watched.policy, Toy(tmp_path / "b", pretrain=LONGER).pretrain().policy)

    returns = points(watched, "validation_return")
    assert list(returns) == list(points(watched, "validation_cost")) == [0, 70, 140, 200]
    assert returns[200] > returns[0]
    assert points(watched, "noisy_length") == {200: 10}
    assert points(watched, "updates") == {100: 100, 200: 200}
    assert metric(watched, "action_0") == pytest.approx([50, 50], abs=3)
    assert min(metric(watched, "seconds_updating") + metric(watched, "seconds_elsewhere")) > 0

    snapshots = {int(file.stem): file for file in Path(watched.path).glob("snapshots/*")}
    assert {step: read_header(file, Header).steps for step, file in snapshots.items()} == {
        step: step for step in (135, 180, 200)
    }
    assert same_weights(snapshots[200], watched.policy)
    assert not same_weights(snapshots[180], watched.policy)


def test_random_exploration_takes_other_actions(tmp_path):
    def first_return(exploration):
        hook = {"hook": "validation_reward", "exploration": exploration, "episodes": 2}
        toy = Quick(tmp_path, pretrain={"steps": 1, "hooks": [hook]})
        return points(toy.pretrain(), "validation_return")[0]

    assert first_return("random") != first_return("deterministic")


def test_every_hooks_state_resumes(tmp_path):
    hooks = [
        {"hook": "validation_reward", "interval": 20, "episodes": 1, "exploration": "random"},
        {"hook": "log", "timings": False},
        {"hook": "snapshots", "interval": 30},
        {"hook": "early_stopping", "patience": 50},
        {"hook": "custom", "class": "own_code:Tally", "kwargs": {"start": 5}},
    ]
    sections = {"pretrain": None, "finetune": {"hooks": hooks}}
    unbroken = Quick(install(tmp_path / "a"), **sections).finetune()
    broken = Quick(install(tmp_path / "b"), stop_at(47), **sections)
    with pytest.raises(StoppedError):
        broken.finetune()
    assert broken.finetune().artifact.manifest.files == unbroken.artifact.manifest.files

    frames = Dataset(Path(unbroken.path) / "frames")
    rewards = frames.table[:, frames.layout.reward]
    assert metric(unbroken, "reward_mean") == pytest.approx([rewards.mean()])
    assert metric(unbroken, "tally") == pytest.approx([5 + rewards.cumsum()[:-1].mean()])
    assert (metric(unbroken, "frames"), metric(unbroken, "episodes")) == ([100], [10])


def test_early_stopping_ends_a_stage_whose_metric_stalls(tmp_path):
    hooks = [
        {"hook": "validation_reward", "interval": 10, "episodes": 1},
        {"hook": "early_stopping", "metric": "validation_length", "patience": 3},
    ]
    result = Quick(tmp_path, pretrain={**LONGER, "hooks": hooks}).pretrain()
    assert result.updates == 30
    assert "3 points of validation_length" in result.warnings[0]


def test_early_stopping_says_when_its_metric_never_came(tmp_path):
    hooks = [{"hook": "early_stopping", "metric": "los_actor"}]
    (warning,) = Quick(tmp_path, pretrain={"steps": 5, "hooks": hooks}).pretrain().warnings
    assert "never saw `los_actor`" in warning
    assert "loss_actor" in warning


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own_code:NoHook", "not a subclass of torchrl.trainers.TrainerHookBase"),
        ("own_code:network", "not a subclass"),
        ("own_code:Unfinished", "must define state_dict, load_state_dict"),
        ("own_code:Absent", "cannot import"),
    ],
)
def test_what_is_no_hook_is_refused_by_its_place_before_any_training(tmp_path, name, message):
    hooks = [{"hook": "log"}, {"hook": "custom", "class": name}]
    toy = Quick(install(tmp_path), finetune={"hooks": hooks})
    with pytest.raises(InputError, match=rf"finetune\.hooks\.1: .*{message}"):
        toy.pretrain()


def test_a_state_that_cannot_be_saved_is_refused_at_once(tmp_path):
    hooks = [{"hook": "custom", "class": "own_code:Unsaveable"}]
    with pytest.raises(InputError, match=r"pretrain\.hooks\.0: the state .* cannot be saved"):
        Quick(install(tmp_path), pretrain={"hooks": hooks}).pretrain()


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ({"hook": "snapshot"}, "Did you mean `snapshots`"),
        ({"hook": "snapshots", "intervall": 3}, r"Did you mean `pretrain.hooks\W+0\W+interval`"),
        ({"class": "a:B"}, "hook"),
        ("log", "should be a section"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, hook, message):
    with pytest.raises(InputError, match=rf"pretrain.hooks\W+0.*{message}"):
        Quick(tmp_path, pretrain={"hooks": [hook]})


def test_a_later_stages_optimizer_is_checked_before_pretraining(tmp_path):
    optimizers = {"actor": {"name": "SGD", "options": {"betas": [0.9, 0.9]}}}
    with pytest.raises(InputError, match=r"optimizers\.actor\.options"):
        Quick(tmp_path, finetune={"optimizers": optimizers}).pretrain()
