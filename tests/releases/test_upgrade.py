"""A user's folder from an earlier release (see scripts/make_project_fixture.py) goes on working."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.cli import rlpipe as command
from support.surface import surface

import rlpipe

FIXTURES = Path(__file__).parent / "fixtures"


RELEASES = sorted(each.name for each in FIXTURES.glob("[0-9]*"))
since_0_2 = pytest.mark.parametrize("folder", RELEASES[1:], indirect=True)


@pytest.fixture(params=RELEASES)
def folder(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param)


def test_every_name_that_it_offered_is_still_there(folder):
    now = surface()
    for part, names in json.loads((folder / "surface.json").read_text()).items():
        assert [name for name in names if name not in now[part]] == []


def test_a_program_written_against_it_runs(folder, monkeypatch):
    monkeypatch.chdir(folder)
    program = runpy.run_path(str(Path(__file__).parent / f"program_{folder.name}.py"))
    assert program["main"](command) == "done"


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        (release, name)
        for release in RELEASES
        for name in json.loads((FIXTURES / release / "expected.json").read_text())["stopped"]
    ],
    indirect=["folder"],
)
def test_a_half_finished_stage_resumes_to_that_releases_result(folder, name):
    expected = json.loads((folder / "expected.json").read_text())
    result = rlpipe.run(folder / f"{name}.yaml")
    stage, unbroken = result.finetune or result.pretrain, expected["stopped"][name]
    assert stage.resumed_from == (20 if name == "cql" else 55)
    # Its guard had other rules, which hold only up to the stop.
    if (folder.name, name) == ("0.1.0", "sac"):
        np.testing.assert_allclose(stage.curve[:2], unbroken["curve"][:2], atol=0.01)
        assert (stage.updates, stage.curve[-1][0]) == (100, 100)
        return
    actions = rlpipe.load_policy(stage.policy)(np.array(expected["observations"]))
    # Not to the bit, since another processor may add in another order.
    np.testing.assert_allclose(actions, unbroken["actions"], atol=0.01)
    np.testing.assert_allclose(stage.curve, unbroken["curve"], atol=0.01)


@pytest.mark.parametrize("name", ["played", "continued", "estimated"])
def test_a_schedule_finds_nothing_new(folder, name):
    tick = command("retrain", folder / f"{name}.yaml", "--json").json
    assert not tick["retrained"]
    assert tick["pretrain"] is tick["finetune"] is None


@pytest.mark.parametrize("name", ["played", "estimated"])
def test_its_training_is_reused(folder, name):
    result = rlpipe.run(folder / f"{name}.yaml")
    assert result.pretrain.reused
    assert name == "estimated" or result.finetune.reused
    assert result.promote.version == (1 if name == "played" else None)


@since_0_2
@pytest.mark.parametrize("name", ["plant", "camera"])
def test_its_controller_is_reused_and_acts_the_same(folder, name):
    result = rlpipe.run(folder / name)
    assert all(each.reused for each in (result.fit, result.pretrain, result.finetune) if each)
    controller = rlpipe.load_controller((result.finetune or result.pretrain).policy)
    for readings, action in json.loads((folder / "expected.json").read_text())["controllers"][name]:
        assert controller.step(readings).action == pytest.approx(action, abs=1e-3)


@since_0_2
def test_its_service_log_is_read(folder):
    # Of its 40 steps, the first has no `prev(power)` and the last no `next(temp)`.
    assert command("ingest", folder / "served", "--json").json["transitions"] == 38
