import pytest
from support.quick import Quick
from support.training import Toy, metric, same_weights
from torchrl.trainers import TrainerHookBase

from rlpipe.config.load import load_pipeline
from rlpipe.data.dataset import Dataset
from rlpipe.training.metrics import MOST_POINTS

WIDE = {"network": {"hidden": [64, 64]}}


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_evaluation_never_changes_training(tmp_path, stage):
    budget = {"steps" if stage == "pretrain" else "frames": 40}
    budget["hooks"] = [{"hook": "snapshots", "interval": 40}]
    never, often = (
        getattr(Quick(tmp_path, **{stage: budget | {"eval_interval": interval}}), stage)()
        for interval in (0, 7)
    )
    assert (never.curve, never.best_policy) == ([], None)
    assert len(often.curve) > 5
    assert same_weights(*(f"{each.path}/snapshots/40.safetensors" for each in (never, often)))


def test_the_best_checkpoint_is_kept_beside_the_last(tmp_path):
    harmful = {"guard": None, "average_rate": None, "critic_warmup": 0, "eval_interval": 10}
    harmful["optimizers"] = {"actor": {"options": {"maximize": True}, "learning_rate": 0.03}}
    toy = Toy(tmp_path, finetune=harmful | {"patience": 3}, **WIDE)
    result = toy.finetune()
    assert [step for step, _ in result.curve] == [0, 10, 20, 30]
    assert "Stopped early at step 30" in result.warnings[0]
    assert same_weights(result.best_policy, toy.pretrain().policy)
    assert toy.score(result.policy) < toy.score(result.best_policy) - 3


class Wrecker(TrainerHookBase):
    """Drives the actor to its bounds in update 50."""

    def register(self, trainer, name):
        def wreck():
            if trainer.optimization_stepper.updates == 50:
                trainer.loss_module.agent.actor.body.layer(-1)[1].data += 5

        trainer.register_op("post_optim", wreck)

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


@pytest.mark.parametrize("bonus", [0, 1000])
def test_pretraining_does_not_hand_on_a_collapsed_policy(tmp_path, monkeypatch, bonus):
    monkeypatch.setattr("support.toy.Wrecker", Wrecker, raising=False)
    hooks = [{"hook": "custom", "class": "support.toy:Wrecker"}]
    pretrain = {"steps": 50, "eval_interval": 20, "hooks": hooks}
    toy = Toy(tmp_path, env={"kwargs": {"bonus": bonus}}, pretrain=pretrain)
    toy.dataset.episodes["return"] += 10 * bonus
    monkeypatch.setattr(Dataset, "episodes", toy.dataset.episodes)
    result = toy.pretrain()
    (step, best), (_, last) = max(result.curve, key=lambda point: point[1]), result.curve[-1]
    assert last < best - 3
    assert same_weights(result.policy, result.best_policy)
    assert result.warnings == [
        f"The return dropped from {best:.4g} at step {step} to {last:.4g} at the end, so the "
        f"policy is that of step {step}. A lower `learning_rate` or another `algorithm` may train "
        "more steadily."
    ]


def test_the_floor_stops_collection_and_keeps_the_starting_policy(tmp_path, caplog):
    toy = Quick(tmp_path, finetune={"floor": {"min_return": 0, "episodes": 4}})
    result = toy.finetune()
    assert result.updates == 40
    assert "4 collected episodes in a row returned less than the floor of 0" in caplog.text
    assert same_weights(result.policy, toy.pretrain().policy)
    unharmed = Quick(tmp_path, finetune={"floor": {"min_return": -20}}).finetune()
    assert len(Dataset(unharmed.artifact.path / "frames").table) == 100


def test_values_beyond_the_rewards_raise_a_warning(tmp_path):
    ascending = {"critics": {"options": {"maximize": True}, "learning_rate": 0.1}}
    diverging = Toy(tmp_path, pretrain={"optimizers": ascending, "beta": 0, "steps": 400}, **WIDE)
    (warning,) = diverging.pretrain().warnings
    assert "the rewards allow at most ±15" in warning
    assert Toy(tmp_path, **WIDE).pretrain().warnings == []


def test_collected_returns_are_logged_in_raw_units(tmp_path):
    result = Quick(tmp_path, env={"kwargs": {"bonus": 7}}).finetune()
    assert 60 < metric(result, "collected_return")[0] < 70


def test_a_long_stage_keeps_a_bounded_log(tmp_path):
    with Quick(tmp_path, env=None, pretrain={"steps": 10**7}).trainer("pretrain") as trainer:
        for trainer.collected_frames in range(0, 10**7, 5000):
            trainer._log(anything=1.0)
            trainer.module("logbook").post_steps()
    assert len(trainer.metrics.points["anything"]) <= MOST_POINTS
    assert not trainer._log_dict


def test_a_real_system_runs_no_curve_unless_asked(tmp_path):
    file = tmp_path / "pipeline.yaml"
    file.write_text("{name: a, data: {path: log.csv}, env: {factory: 'plant:connect'}}")

    def intervals(*overrides):
        settings = load_pipeline(file, overrides)
        return settings.pretrain.eval_interval, settings.finetune.eval_interval

    assert intervals() == (2000, 2000)
    assert intervals("env.real=true") == (0, 0)
    assert intervals("env.real=true", "pretrain.patience=3", "finetune.eval_interval=9") == (
        2000,
        9,
    )
