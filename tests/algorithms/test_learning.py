"""Every learner, judged by what it learns. Random actions score -5.9 here, and the best -0.3."""

import h5py
import pytest
import torchrl.trainers
from support.toy import write_log
from support.training import Toy, metric

from rlpipe.config.recipes import RECIPES
from rlpipe.policy.policy import load_policy
from rlpipe.training.trainer import Trainer


@pytest.mark.parametrize("algorithm", ["iql", "cql"])
def test_pretraining_beats_a_random_log(tmp_path, algorithm):
    toy = Toy(tmp_path, pretrain={"algorithm": algorithm, "steps": 400})
    with toy.trainer("pretrain") as trainer:
        assert type(trainer) is Trainer
        assert isinstance(trainer, torchrl.trainers.Trainer)
    result = toy.pretrain()
    assert toy.score(result.policy) > -2
    assert [step for step, _ in result.curve] == [100, 200, 300, 400]
    assert result.updates == 400


def test_cloning_copies_the_logged_controller_whatever_it_earned(tmp_path):
    with h5py.File(write_log(tmp_path / "log.hdf5"), "r+") as log:
        observations = log["observations"][:]
        away_from_zero = 50 + 3 * (observations[:, 0] - 1000)
        log["actions"][:, 0] = away_from_zero
    toy = Toy(tmp_path, pretrain={"algorithm": "bc", "steps": 400})
    cloned = load_policy(toy.pretrain().policy)(observations)[:, 0]
    assert abs(cloned - away_from_zero).mean() < 2


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_improves_a_barely_trained_policy(tmp_path, recipe):
    finetune = {"frames": 400, "eval_interval": 400, "learning_starts": 20, "updates_per_frame": 1}
    # The guard spends episodes on evidence, and the toy's returns depend much on luck.
    guarded = {"frames": 1500, "critic_warmup": 50, "average_rate": 0.05}
    finetune |= {
        "auto": guarded,
        "guarded": guarded,
        "rebrac": guarded,
        "sac": {"alpha": 0.1},
        "rlpd": {"random_frames": 20, "actor_interval": 1, "alpha": 0.1},
    }.get(recipe, {})
    rates = {part: {"learning_rate": 3e-3} for part in ("actor", "temperature")}
    pretrain = None if recipe == "rlpd" else {"steps": 1}
    toy = Toy(tmp_path, recipe=recipe, pretrain=pretrain, finetune=finetune | {"optimizers": rates})
    result = toy.finetune()
    assert result.curve[0][0] == 0
    assert result.curve[0][1] < -3
    assert toy.score(result.policy) > -2
    in_the_guards_test = 230 if finetune["frames"] == guarded["frames"] else 0
    assert result.updates == finetune["frames"] - 20 - in_the_guards_test
    assert metric(result, "gradient_norm_critics")


def test_reduced_precision_learns_the_same(tmp_path):
    scores = {}
    for precision in ("float32", "bfloat16"):
        toy = Toy(tmp_path / precision, runtime={"precision": precision}, pretrain={"steps": 400})
        result = toy.pretrain()
        assert result.runtime["precision"] == precision
        scores[precision] = toy.score(result.policy)
    assert scores["bfloat16"] != scores["float32"]
    assert scores["bfloat16"] == pytest.approx(scores["float32"], abs=0.2)
