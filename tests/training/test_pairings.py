"""What each pretraining hands to each fine-tuner."""

import pytest
import torch
from support.panel import panel_pipeline
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy

from rlpipe.errors import InputError
from rlpipe.policy.agent import load_agent
from rlpipe.policy.header import Header, read_header

ON_POLICY = ["ppo", "a2c", "reinforce"]


# Each algorithm comes at least once, and each fine-tuner that needs a value function lacks it once.
@pytest.mark.parametrize(
    ("pipeline", "first", "seconds"),
    [
        (tiny_pipeline, "iql", ["sac", "rebrac", "ppo"]),
        (tiny_pipeline, "cql", ["iql", "td3", "a2c"]),
        (tiny_pipeline, "bc", ["cql", "iql"]),
        (tiny_pipeline, "td3_bc", ["ddpg", "reinforce"]),
        (tiny_pipeline, "rebrac", ["sac", "ppo"]),
        (doors_pipeline, "iql", ["dqn", "cql", "reinforce"]),
        (doors_pipeline, "cql", ["sac", "iql", "dqn"]),
        (panel_pipeline, "iql", ["sac", "cql", "ppo"]),
    ],
)
def test_a_pairing_hands_over_the_networks_and_says_what_it_lacks(
    tmp_path, pipeline, first, seconds
):
    start = Toy(tmp_path, pipeline=pipeline, pretrain={"algorithm": first, "steps": 4}).pretrain()
    weights = load_agent(start.policy).state_dict()
    for second in seconds:
        finetune = {"algorithm": second, "frames": 4, "eval_interval": 0}
        finetune |= {"rollout": 4} if second in ON_POLICY else {}
        toy = Toy(tmp_path, pipeline=pipeline, finetune=finetune)
        with toy.trainer("finetune", start.policy) as trainer:
            torch.testing.assert_close(trainer.loss_module.weights(), weights, rtol=0, atol=0)
            trainer.train()
        assert trainer.optimization_stepper.updates
        said = " ".join(trainer.warnings)
        lacks_value = first in ("cql", "td3_bc", "rebrac") and second in ("iql", *ON_POLICY)
        assert ("no value function" in said) == lacks_value, second
        assert ("frame 0 may differ" in said) == (second == "dqn")


def test_an_on_policy_learner_has_no_critics_to_hand_over(tmp_path):
    first = Toy(tmp_path, finetune={"algorithm": "a2c", "frames": 10, "rollout": 10}).finetune()
    second = Toy(tmp_path, finetune={"frames": 5, "guard": None}).finetune(first.checkpoint)
    assert second.warnings == ["a2c trained no critics to hand over, so sac must learn that first."]
    assert read_header(second.policy, Header).steps == 200 + 10 + 5


@pytest.mark.parametrize(
    ("pipeline", "stage", "algorithm", "offered"),
    [
        (tiny_pipeline, "finetune", "dqn", "sac, iql, cql, td3, rebrac, ddpg, ppo"),
        (doors_pipeline, "finetune", "td3", "sac, iql, cql, dqn, ppo"),
        (doors_pipeline, "pretrain", "td3_bc", r"iql, cql, bc, clone\."),
    ],
)
def test_the_wrong_kind_of_action_is_refused_before_any_training(
    tmp_path, pipeline, stage, algorithm, offered
):
    toy = Toy(tmp_path, pipeline=pipeline, **{stage: {"algorithm": algorithm}})
    with pytest.raises(
        InputError, match=f"{stage}.algorithm: {algorithm} .* one of auto, {offered}"
    ):
        toy.pretrain()


def test_a_breached_floor_publishes_the_policy_as_it_acted(tmp_path):
    finetune = {"algorithm": "dqn", "floor": {"min_return": 100, "episodes": 1}}
    toy = Toy(tmp_path, pipeline=doors_pipeline, pretrain={"steps": 20}, finetune=finetune)
    assert toy.score(toy.finetune().policy) == toy.score(toy.pretrain().policy)
    assert not read_header(toy.finetune().policy, Header).greedy
