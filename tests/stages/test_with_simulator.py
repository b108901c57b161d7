"""Which stages a pipeline with `simulator` has, and what each one's result depends on."""

import pytest
from support.cli import rlpipe
from support.judge import brief_judge
from support.toy import tiny_pipeline
from support.training import metric

from rlpipe import InputError, run
from rlpipe.config.load import load_pipeline

SMALL = {"steps": 100, "members": 2, "judges": 2}


@pytest.mark.parametrize(
    ("settings", "algorithms"),
    [
        ([], ("clone", None, "bptt")),
        (["finetune.steps=5", "pretrain.steps=5"], ("clone", None, "bptt")),
        (["pretrain.expectile=0.9"], ("iql", None, "bptt")),
        (["finetune.frames=5"], ("iql", None, "sac")),
        (["recipe=cal_ql"], ("cql", None, "cql")),
        (["finetune=null"], ("clone", None, None)),
        (["env=Pendulum-v1"], ("iql", "bptt", "sac")),
        (["env=Pendulum-v1", "rehearse.frames=5"], ("iql", "sac", "sac")),
        (["env=Pendulum-v1", "rehearse=null"], ("iql", None, "sac")),
        (["env=Pendulum-v1", "finetune.algorithm=bptt"], ("iql", None, "bptt")),
    ],
)
def test_the_default_algorithms(tmp_path, settings, algorithms):
    (tmp_path / "pipeline.yaml").write_text("{name: a, data: {path: log.csv}, simulator: {}}")
    loaded = load_pipeline(tmp_path, settings)
    sections = (loaded.pretrain, loaded.rehearse, loaded.finetune)
    assert tuple(each and each.algorithm for each in sections) == algorithms


@pytest.mark.parametrize("override", ["finetune={algorithm: bptt}", "rehearse={}"])
def test_what_needs_a_simulator_says_so(tmp_path, override):
    with pytest.raises(InputError, match="needs `simulator`"):
        load_pipeline(tiny_pipeline(tmp_path), [override])


@brief_judge()
def test_iql_then_annealed_sac_learn_in_it(tmp_path):
    finetune = {"frames": 200, "guard": None, "eval_interval": 0}
    file = tiny_pipeline(tmp_path, env=None, simulator=SMALL, finetune=finetune)
    assert rlpipe("fit", file, "--json").json["history"] == 1
    result = run(file)
    assert (result.fit.reused, result.validate.method) == (True, "simulator")
    shares = metric(result.finetune, "offline_share")
    assert shares[0] > shares[-1] > 0
    assert result.validate.scores["finetuned"].mean > result.validate.scores["baseline"].mean
    other = ["--set", "simulator.members=3", "--json"]
    assert rlpipe("pretrain", file, *other).json["reused"]
    assert not rlpipe("finetune", file, *other).json["reused"]


def test_with_a_real_environment_the_learned_one_serves_first(tmp_path):
    sections = {"pretrain": {"steps": 20}, "finetune": {"frames": 10}}
    rehearse = {"steps": 40, "learning_rate": 0.05}  # a plain actor takes a fifth of it
    file = tiny_pipeline(tmp_path, simulator=SMALL, rehearse=rehearse, **sections)
    assert rlpipe("run", file, "--dry-run", "--json").json["rehearse"]["simulator_steps"] == 0
    result = run(file)
    assert result.validate.method == "rollout"
    # Before its first real frame, fine-tuning is far ahead of where pretraining left off.
    assert result.finetune.curve[0][1] > result.pretrain.curve[-1][1] + 2
