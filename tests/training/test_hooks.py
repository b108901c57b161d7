import pytest
from support.training import Toy, metric, same_weights

from rlpipe.training.metrics import MOST_POINTS


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_evaluation_never_changes_training(tmp_path, stage):
    never, often = (
        getattr(Toy(tmp_path, **{stage: {"eval_interval": interval}}), stage)()
        for interval in (0, 7)
    )
    assert (never.curve, never.best_policy) == ([], None)
    assert len(often.curve) > 14
    assert same_weights(never.policy, often.policy)


def test_the_best_checkpoint_is_kept_beside_the_last(tmp_path):
    harmful = {"guard": None, "average_rate": None, "critic_warmup": 0, "eval_interval": 10}
    harmful["optimizers"] = {"actor": {"options": {"maximize": True}, "learning_rate": 0.03}}
    toy = Toy(tmp_path, finetune=harmful | {"patience": 3})
    result = toy.finetune()
    assert [step for step, _ in result.curve] == [0, 10, 20, 30]
    assert "Stopped early at step 30" in result.warnings[0]
    assert same_weights(result.best_policy, toy.pretrain().policy)
    assert toy.score(result.policy) < toy.score(result.best_policy) - 3


def test_the_floor_stops_collection_and_keeps_the_starting_policy(tmp_path, caplog):
    toy = Toy(tmp_path, finetune={"floor": {"min_return": 0, "episodes": 4}})
    result = toy.finetune()
    assert result.updates == 40
    assert "4 collected episodes in a row returned less than the floor of 0" in caplog.text
    assert same_weights(result.policy, toy.pretrain().policy)
    assert Toy(tmp_path, finetune={"floor": {"min_return": -20}}).finetune().updates == 100


def test_values_beyond_the_rewards_raise_a_warning(tmp_path):
    ascending = {"critics": {"options": {"maximize": True}, "learning_rate": 0.1}}
    diverging = Toy(tmp_path, pretrain={"optimizers": ascending, "beta": 0, "steps": 400})
    (warning,) = diverging.pretrain().warnings
    assert "the rewards allow at most ±15" in warning
    assert Toy(tmp_path).pretrain().warnings == []


def test_collected_returns_are_logged_in_raw_units(tmp_path):
    result = Toy(tmp_path, env={"kwargs": {"bonus": 7}}).finetune()
    assert 60 < metric(result, "collected_return")[0] < 70


def test_a_long_stage_keeps_a_bounded_log(tmp_path):
    with Toy(tmp_path, env=None, pretrain={"steps": 10**7}).trainer("pretrain") as trainer:
        for trainer.collected_frames in range(0, 10**7, 1000):
            trainer._log(anything=1.0)
            trainer.module("logbook").post_steps()
    assert len(trainer.metrics.points["anything"]) <= MOST_POINTS
    assert not trainer._log_dict
