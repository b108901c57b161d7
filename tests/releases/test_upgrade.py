"""A user's folder from an earlier release (see scripts/make_project_fixture.py) goes on working."""

import json
import runpy
import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest
from support.cli import rlpipe as command
from support.judge import brief_judge
from support.service import Site
from support.toy import Line
from support.warm import warm  # noqa: F401

import rlpipe
from rlpipe.data.dataset import Dataset
from rlpipe.stages.base import TrainingResult
from rlpipe.store.registry import Registry
from rlpipe.store.store import open_store

FIXTURES = Path(__file__).parent / "fixtures"


RELEASES = sorted(each.name for each in FIXTURES.glob("[0-9]*"))
since_0_2 = pytest.mark.parametrize("folder", RELEASES[1:], indirect=True)


@pytest.fixture(params=RELEASES)
def folder(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param)


@brief_judge()
def test_a_program_written_against_it_runs(folder, monkeypatch):
    monkeypatch.chdir(folder)
    # The changelog's upgrade step for one who wants barely trained policies promoted, as then.
    with Path("played.yaml").open("a") as file:
        file.write("gate: {must_beat_baseline: false}\n")
    program = runpy.run_path(str(Path(__file__).parent / f"program_{folder.name}.py"))
    assert program["main"](command) == "done"


def logs_of_frames(folder):
    """By pipeline."""
    manifests = (folder / "runs/_artifacts/frames").glob("*/manifest.json")
    return {json.loads(m.read_text())["summary"]["pipeline"]: m.parent for m in manifests}


def assert_holds_55_steps_of_the_toy(log):
    dataset, env = Dataset(log / "frames"), Line()
    assert dataset.episodes["length"].tolist() == [10, 10, 10, 10, 10, 5]
    env.reset()
    for row in dataset.table:
        layout = dataset.layout
        env.position, env.age = (row[0] - 1000) / 10, round(10 * row[1])
        observation, reward, *_ = env.step(row[layout.action])
        np.testing.assert_allclose(row[layout.next_observation], observation, atol=1e-3)
        assert row[layout.reward] == pytest.approx(reward, abs=1e-4)


def test_a_half_finished_stage_begins_again_and_its_frames_become_a_log(folder, caplog):
    quicker = ["finetune.frames=20", "finetune.hooks=[]"]
    assert rlpipe.run(folder / "sac.yaml", quicker).finetune.resumed_from is None
    ((name, log),) = logs_of_frames(folder).items()
    assert name == "sac"
    assert_holds_55_steps_of_the_toy(log)
    assert f"Its 55 frames are now a log, which you can add to `data.path`: {log}" in caplog.text
    joined = command("ingest", folder / "sac.yaml", f"--set=data.path=[log.hdf5, {log}]", "--json")
    assert joined.json["transitions"] == 200 + 55
    caplog.clear()
    assert rlpipe.run(folder / "sac.yaml", quicker).finetune.reused
    assert "now a log" not in caplog.text


def test_gc_leaves_every_frame_in_a_log(folder):
    (finished,) = folder.glob("runs/_artifacts/finetune/*/frames")
    stopped = json.loads((folder / "expected.json").read_text())["stopped"].keys() - {"cql"}
    for _ in range(2):
        assert command("gc", folder / "played.yaml", "--keep-days=0", "--keep-runs=0").status == 0
    assert not list(folder.glob("runs/_runs/sac/*"))
    assert logs_of_frames(folder).keys() == stopped
    for log in logs_of_frames(folder).values():
        assert_holds_55_steps_of_the_toy(log)
    assert len(Dataset(finished).table) == 100


def test_a_stage_that_is_made_again_leaves_the_earlier_frames_and_rollback_works(folder):
    file, store = folder / "played.yaml", open_store(str(folder / "runs"))
    (frames,) = folder.glob("runs/_artifacts/finetune/*/frames/table.f32")
    before, first = frames.read_bytes(), Registry(store, "played").champion()
    better = ["pretrain.steps=400", "pretrain.beta=3", "pretrain.learning_rate=0.01"]
    result = rlpipe.run(file, [*better, "finetune.frames=20", "validation.episodes=30"])
    assert (result.finetune.reused, result.promote.version) == (False, 2), result.promote.reason
    assert command("rollback", file).status == 0
    assert command("gc", file, "--keep-days=0", "--keep-runs=0").status == 0
    assert Registry(store, "played").champion().record.weights == first.record.weights
    assert frames.read_bytes() == before


@pytest.mark.usefixtures("warm")
def test_its_champion_serves(folder):
    site, observation = Site(folder, None, None), [995.0, 0.2]
    site.file = folder / "played.yaml"
    policy = rlpipe.load_policy(Registry(site.store, "played").champion().policy)
    with site.host() as host:
        request = {"readings": observation}
        answer = httpx.post(f"http://{host.address}/step", json=request, trust_env=False).json()
    assert (answer["status"], answer["version"]) == ("ok", 1)
    np.testing.assert_allclose(list(answer["action"].values()), policy(observation), atol=2e-3)


def test_a_stage_that_ran_on_a_kernel_of_then_opens(folder):
    store = open_store(str(folder / "runs"))
    origin = Registry(store, "played").champion().record.origin
    manifest = store.manifest(origin)
    manifest.summary["runtime"]["kernel"] = "onednn"
    store.save(f"_artifacts/{origin}/manifest.json", manifest)
    assert TrainingResult.of(store.get(origin)).runtime["kernel"] == "onednn"


@since_0_2
@pytest.mark.parametrize(("name", "stage"), [("plant", "finetune"), ("camera", "pretrain")])
def test_its_controller_acts_the_same(folder, name, stage):
    (policy,) = folder.glob(f"{name}/runs/_artifacts/{stage}/*/policy.safetensors")
    controller = rlpipe.load_controller(policy)
    for readings, action in json.loads((folder / "expected.json").read_text())["controllers"][name]:
        assert controller.step(readings).action == pytest.approx(action, abs=1e-3)


@since_0_2
def test_its_service_log_is_read(folder):
    # Of its 40 steps, the first has no `prev(power)` and the last no `next(temp)`.
    assert command("ingest", folder / "served", "--json").json["transitions"] == 38
