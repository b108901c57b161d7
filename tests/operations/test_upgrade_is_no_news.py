"""An upgrade gives neither a schedule nor a refused candidate another roll of the dice."""

import shutil
from pathlib import Path

import pytest
from support.cli import rlpipe
from support.contest import Contest
from support.toy import write_log

from rlpipe.stages.promote import promote
from rlpipe.store.runs import record_run

FIXTURES = Path(__file__).parents[1] / "releases" / "fixtures"


@pytest.fixture(params=["0.1.0", "0.2.0"])
def folder(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param)


@pytest.mark.parametrize("name", ["played", "continued", "estimated"])
def test_a_schedule_finds_nothing_new_in_an_earlier_release_s_store(folder, name):
    for _ in range(2):
        tick = rlpipe("retrain", folder / f"{name}.yaml", "--json").json
        assert (tick["retrained"], tick["pretrain"]) == (False, None), tick["reason"]


@pytest.mark.parametrize("folder", ["0.2.0"], indirect=True)
def test_a_setting_or_a_log_that_came_with_the_upgrade_is_news(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    tick = rlpipe("retrain", other / "estimated.yaml", "--set=pretrain.steps=2", "--json").json
    assert tick["reason"] == "The settings changed since the last run."
    write_log(folder / "log.hdf5", episodes=21)
    few = ["--set=retrain.min_new_transitions=11", "--set=data.settle_seconds=0"]
    assert "10 transitions" in rlpipe("retrain", folder / "estimated.yaml", *few).out


@pytest.mark.parametrize(("gate", "reopened"), [(["gate.min_return=9"], False), ([], True)])
def test_a_refusal_outlasts_an_upgrade_unless_the_gate_changed(
    tmp_path, monkeypatch, gate, reopened
):
    contest = Contest(tmp_path)
    run = contest.run("gate.min_return=9")
    with monkeypatch.context() as earlier, record_run(run.store, run.settings):
        earlier.setattr("rlpipe.stages.terms._release", lambda: "0.0.1")
        assert not promote(run, contest.validate((4, -1), "gate.min_return=9")).promoted
    result = contest.judge(4, *gate)  # Alone, it gets other seeds.
    assert (result.reused, result.promoted) == (not reopened, reopened)
