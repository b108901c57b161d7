import csv
import hashlib
import json
from pathlib import Path

import pytest
from support.cli import rlpipe
from support.toy import tiny_pipeline

from rlpipe.config.load import load_pipeline
from rlpipe.errors import InputError
from rlpipe.operations.sweep.runs import members_of, sweep_overrides

GRID = ["--seeds", "4", "--grid", "finetune.frames=40,60"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    file = tiny_pipeline(tmp_path_factory.mktemp("sweep"))
    return file, rlpipe("sweep", file, *GRID, "--jobs", "2", "--json").json


def test_a_row_has_the_interquartile_mean_of_its_seeds_in_every_form(swept):
    _, result = swept
    with Path(result["csv"]).open() as lines:
        records = list(csv.DictReader(lines))
    assert [row["label"] for row in result["rows"]] == ["finetune.frames=40", "finetune.frames=60"]
    for row, record in zip(result["rows"], records, strict=True):
        assert row["label"] in Path(result["report"]).read_text()
        for name in ("pretrained", "finetuned"):
            own = [m["scores"][name] for m in result["members"] if m["label"] == row["label"]]
            score = row[name]
            assert score["iqm"] == pytest.approx(sum(sorted(own)[1:3]) / 2)
            assert min(own) <= score["low"] < score["iqm"] < score["high"] <= max(own)
            assert float(record[f"{name}_iqm"]) == score["iqm"]


def test_shared_stages_are_computed_once_and_a_member_equals_a_run(swept):
    file, result = swept
    runs = rlpipe("runs", file, "--json").out
    assert len(list(file.parent.glob("runs/_artifacts/pretrain/*"))) == 4, runs
    options = ["--set", "seed=3", "--set", "finetune.frames=60", "--set", "store=apart"]
    policy = Path(rlpipe("run", file, *options, "--json").json["finetune"]["policy"])
    digest = hashlib.sha256(policy.read_bytes()).hexdigest()
    assert result["members"][-1]["weights"]["finetuned"] == digest


def test_it_promotes_only_when_asked_and_on_other_seeds(swept):
    file, result = swept
    assert result["promote"] is None
    assert not (file.parent / "runs" / "toy" / "champion.json").exists()
    again = rlpipe("sweep", file, *GRID, "--jobs", "1", "--promote", "--json").json
    assert all(member["reused"] for member in again["members"])
    assert again["rows"] == result["rows"]
    name = again["promote"]["candidate"]
    rivals = [member for member in again["members"] if member["label"] == again["winner"]]
    best = max(rivals, key=lambda member: member["scores"][name])
    champion = Path(again["promote"]["policy"]).read_bytes()
    assert hashlib.sha256(champion).hexdigest() == best["weights"][name]
    fresh = rlpipe("validate", file, "--from", again["promote"]["policy"], "--json").json
    assert best["scores"][name] not in [score["mean"] for score in fresh["scores"].values()]


def test_a_member_that_dies_loses_no_other_and_the_sweep_resumes(tmp_path):
    dies = {"env.kwargs": {"fault": "die", "fault_at": 3, "once": str(tmp_path / "died")}}
    file = tiny_pipeline(tmp_path, sweep={"seeds": 1, "variants": {"=dies": dies, "plain": None}})
    first = rlpipe("sweep", file, "--jobs", "1")
    assert first.status == 1
    assert "Failed: =dies, seed 0: Its process ended with status 7" in first.out
    second = rlpipe("sweep", file, "--jobs", "1", "--json").json
    assert [member["reused"] for member in second["members"]] == [False, True]
    assert Path(second["csv"]).read_text().splitlines()[1].startswith("'=dies,")


def test_variants_change_only_their_keys_and_cross_with_the_grid(tmp_path):
    file = str(tiny_pipeline(tmp_path, seed=5))
    variants = [
        "cautious={pretrain: {algorithm: cql}, finetune.frames: 7}",
        "offline={finetune: null}",
    ]
    members = members_of(file, sweep_overrides(2, ["network.hidden=[8],[4, 4]"], variants))
    assert [member.title for member in members[:3]] == [
        "cautious network.hidden=[8], seed 5",
        "cautious network.hidden=[8], seed 6",
        "cautious network.hidden=[4,4], seed 5",
    ]
    first, last = (load_pipeline(file, members[n].overrides) for n in (0, 7))
    assert (first.pretrain.algorithm, first.pretrain.steps, first.finetune.frames) == (
        "cql",
        200,
        7,
    )
    assert (last.finetune, last.network.hidden, last.seed) == (None, (4, 4), 6)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--grid", "pretrain.algorithm=iql,cqll"], "Did you mean `cql`"),
        (["--grid", "pretrain.stpes=1,2"], "pretrain.steps"),
        (["--grid", "gamma"], "--grid takes"),
        (["--grid", "gamma="], "sweep.grid.gamma"),
        (["--grid", "gamma=0.5,0.5"], "twice"),
        (["--grid", "seed=1,2"], "use --seeds"),
        (["--grid", "gamma=0.5", "--variant", "a={gamma: 0.6}"], "Both the grid and the variant"),
        (["--seeds", "0"], "--seeds"),
        (["--seeds", "1000000000"], "the limit is 1,000"),
        (["--set", "data.path=absent.csv"], "absent.csv"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_member_runs(tmp_path, options, said):
    outcome = rlpipe("sweep", tiny_pipeline(tmp_path), *options, "--json")
    assert outcome.status == 2
    assert said in json.loads(outcome.out)["error"]


def test_a_deployments_grid_is_held_to_the_allow_list():
    assert sweep_overrides(None, ["gamma=0.5,0.9"], trusted=False)
    with pytest.raises(InputError, match="cannot set `env`"):
        sweep_overrides(None, ["env=Pendulum-v1,os:Env"], trusted=False)
