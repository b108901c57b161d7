import csv
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel
from support.cli import rlpipe
from support.toy import tiny_pipeline, write_log
from support.warm import warm  # noqa: F401

from rlpipe.config.load import load_pipeline
from rlpipe.errors import InputError
from rlpipe.operations.sweep import results
from rlpipe.operations.sweep.runs import sweep_overrides, sweep_runs_of
from rlpipe.operations.sweep.sweep import conclude
from rlpipe.pipeline import run_of
from rlpipe.text import number

pytestmark = pytest.mark.usefixtures("warm")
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
            assert score["low"] < score["iqm"] < score["high"]
            assert float(record[f"{name}_iqm"]) == score["iqm"]


def test_the_test_each_seed_and_the_curves_are_reported(swept):
    file, result = swept
    (tested,) = result["comparisons"]
    rows = {row["label"]: row for row in result["rows"]}
    best = max(
        (rows[result["winner"]][name] for name in ("pretrained", "finetuned")),
        key=lambda s: s["iqm"],
    )
    leads = np.subtract(best["values"], rows[tested["label"]][tested["policy"]]["values"])
    assert (tested["lead"], tested["seeds"]) == (pytest.approx(leads.mean()), 4)
    with Path(result["csv"]).open() as lines:
        records = {record["settings"]: record for record in csv.DictReader(lines)}
    assert float(records[tested["label"]]["p_value"]) == tested["p_value"]
    page, text = Path(result["report"]).read_text(), rlpipe("sweep", file, *GRID, "--jobs", 1).out
    assert result["conclusion"] in page
    assert result["conclusion"] in text
    for run in result["members"]:
        score = run["scores"]["finetuned"]
        assert float(records[run["label"]][f"finetuned_seed_{run['seed']}"]) == score
        assert (f"{run['seed']}: {number(score)}" in text, number(score) in page) == (True, True)
        assert [step for step, _ in run["curves"]["pretrained"]] == [100, 200]
    assert page.count('<g class="one-seed">') == 2 * 2 * 4


def concluded(**scores):
    """Each setting's scores by seed. None is a run that failed."""
    rows = results.rows_of(
        [
            results.Outcome(label=label, seed=seed, scores={"finetuned": value})
            if value is not None
            else results.Outcome(label=label, seed=seed, error="it broke")
            for label, values in scores.items()
            for seed, value in enumerate(values)
        ]
    )
    winner = results.winner_of(rows)
    comparisons = results.compare(winner, rows) if winner else []
    return results.conclusion_of(winner, comparisons), comparisons


@pytest.mark.parametrize(
    ("iql", "cql", "said"),
    [
        ([-1334, -1282, -1257], [-1261, -1370, -1320], "No clear winner. iql scores highest"),
        ([-200, -900, -510], [-300, -1010, -600], "Best: iql"),  # clear only seed by seed
        ([-200, None, -510, -100], [-300, -1010, -600, -205], "Best: iql"),
    ],
)
def test_settings_are_compared_as_scipy_does(iql, cql, said):
    conclusion, (tested,) = concluded(cql=cql, iql=iql)
    oracle = ttest_rel(np.array(iql, float), cql, nan_policy="omit")
    assert conclusion.startswith(said)
    assert tested.p_value == pytest.approx(oracle.pvalue)
    assert (tested.low, tested.high) == pytest.approx(oracle.confidence_interval())


@pytest.mark.parametrize(
    ("scores", "said"),
    [
        ({"a": [9], "b": [1]}, "No clear winner"),
        ({"a": [9, None], "b": [None, 1]}, "No clear winner"),
        ({"a": [500, 500], "b": [500, 500]}, "No clear winner"),
        ({"a": [9, 8, 7], "b": [1, 0.1, -1], "c": [9.5, 7, 7]}, "cannot tell it from c."),
        ({"a": [1, 2], "b": [None, None]}, "Only a has scores"),
        ({"a": [None]}, "No run finished"),
    ],
)
def test_no_setting_is_called_best_without_evidence(scores, said):
    assert said in concluded(**scores)[0]


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_a_rows_interval_holds_the_truth_as_often_as_it_says(seeds):
    draws = np.random.default_rng(seeds).normal(size=(500, seeds))
    rows = results.rows_of(
        [
            results.Outcome(label=str(row), seed=seed, scores={"finetuned": value})
            for (row, seed), value in np.ndenumerate(draws)
        ]
    )
    assert 0.92 < np.mean([row.finetuned.low < 0 < row.finetuned.high for row in rows]) < 0.98


def test_the_winner_is_judged_by_the_pipeline_and_not_by_its_variant(tmp_path):
    brief = {"pretrain": {"steps": 5, "eval_interval": 0}, "finetune": None}
    sweep = {"seeds": 1, "variants": {"easy": {"data.path": "other.hdf5"}}}
    file = tiny_pipeline(tmp_path, **brief, sweep=sweep)
    write_log(tmp_path / "other.hdf5", episodes=5, seed=1)
    runs = sweep_runs_of(str(file), [])
    outcome = results.Outcome(label="easy", seed=0, scores={"pretrained": 0})
    judged = conclude(run_of(load_pipeline(file)), runs, [outcome], promote=True).promote.validation
    assert str(judged.dataset.path) == rlpipe("ingest", file, "--json").json["path"]


def test_a_rehearsed_policy_can_win(tmp_path):
    file = str(tiny_pipeline(tmp_path))
    runs = sweep_runs_of(file, sweep_overrides(2, ["gamma=0.5,0.9"]))
    curves = {"rehearsed": [(0, 0.0), (10, 1.0)]}
    outcomes = [
        results.Outcome(
            label=run.label, seed=run.seed, scores={"pretrained": 0, "rehearsed": n}, curves=curves
        )
        for n, run in enumerate(runs)
    ]
    result = conclude(run_of(load_pipeline(file)), runs, outcomes, promote=False)
    assert (result.winner, result.comparisons[0].policy) == ("gamma=0.9", "rehearsed")
    assert "rehearsed_seed_1" in Path(result.csv).read_text()
    assert "rehearse, simulated frames" in Path(result.report).read_text()


def test_among_equal_settings_one_is_seldom_called_best():
    sweeps = np.random.default_rng(0).normal(size=(400, 3, 3))
    said = [concluded(a=a, b=b, c=c)[0] for a, b, c in sweeps]
    assert sum(each.startswith("Best") for each in said) <= 0.05 * len(sweeps)


def test_shared_stages_are_computed_once_and_give_a_plain_runs_weights(swept):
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


def test_a_run_that_dies_loses_no_other_and_the_sweep_resumes(tmp_path):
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
    runs = sweep_runs_of(file, sweep_overrides(2, ["network.hidden=[8],[4, 4]"], variants))
    assert [run.title for run in runs[:3]] == [
        "cautious network.hidden=[8], seed 5",
        "cautious network.hidden=[8], seed 6",
        "cautious network.hidden=[4,4], seed 5",
    ]
    first, last = (load_pipeline(file, runs[n].overrides) for n in (0, 7))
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
def test_a_wrong_sweep_is_refused_before_any_run_starts(tmp_path, options, said):
    outcome = rlpipe("sweep", tiny_pipeline(tmp_path), *options, "--json")
    assert outcome.status == 2
    assert said in json.loads(outcome.out)["error"]


def test_a_deployments_grid_is_held_to_the_allow_list():
    assert sweep_overrides(None, ["gamma=0.5,0.9"], trusted=False)
    with pytest.raises(InputError, match="cannot set `env`"):
        sweep_overrides(None, ["env=Pendulum-v1,os:Env"], trusted=False)
