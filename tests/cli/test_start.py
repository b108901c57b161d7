import json
import shutil
import threading
from pathlib import Path

import h5py
import pytest
import yaml
from support.cli import rlpipe, rlpipe_process
from support.toy import STEPS, tiny_pipeline, write_log

import rlpipe as api
from rlpipe.config.load import load_pipeline
from rlpipe.operations.run import turn
from rlpipe.pipeline import run_of

BUILT = ("ingest", "pretrain", "finetune", "validate")
HEAVY = {"torch", "prefect", "pandas", "scipy.stats"}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    file = tiny_pipeline(tmp_path_factory.mktemp("first"))
    return file, rlpipe("run", file, "--json").json


@pytest.fixture
def done(first_run, tmp_path):
    """A pipeline that has run once, moved to another folder."""
    return shutil.copytree(first_run[0].parent, tmp_path / "moved") / "pipeline.yaml"


def reused(result):
    return [stage for stage in BUILT if result[stage] and result[stage]["reused"]]


def imported(*arguments):
    outcome = rlpipe_process(*arguments, python_options=["-X", "importtime"])
    return outcome, {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}


def test_json_has_the_keys_that_scripts_rely_on(first_run):
    result = first_run[1]
    training = {"policy", "updates", "curve", "resumed_from"}
    keys = {
        "ingest": {
            "episodes",
            "transitions",
            "mean_return",
            "observation_size",
            "action",
            "findings",
        },
        "pretrain": training,
        "finetune": training,
        "validate": {"method", "scores"},
        "promote": {"promoted", "reason", "version", "policy"},
    }
    assert (result.pop("fit"), result.pop("rehearse")) == (None, None)
    assert list(result) == [*keys, "report"]
    for stage, own in keys.items():
        assert own | {"path", "reused", "seconds"} <= result[stage].keys()
    assert reused(result) == []
    assert (result["promote"]["promoted"], result["promote"]["version"]) == (True, 1)
    assert result["validate"]["scores"].keys() == {"pretrained", "finetuned", "baseline"}
    assert Path(result["report"]).is_file()


def test_a_second_run_reuses_everything_without_heavy_imports(done):
    outcome, modules = imported("run", done, "--json")
    assert reused(outcome.json) == list(BUILT)
    assert "rlpipe.pipeline" in modules
    assert not modules & HEAVY


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["run", "absent.yaml"]])
def test_help_and_a_refusal_import_nothing_heavy(arguments):
    _, modules = imported(*arguments)
    assert "cyclopts" in modules
    assert not modules & (HEAVY | {"numpy", "gymnasium", "fsspec"})


def test_a_changed_setting_runs_only_the_stages_after_it(done):
    planned = rlpipe("run", done, "--set", "finetune.frames=60", "--dry-run", "--json").json
    result = rlpipe("run", done, "--set", "finetune.frames=60", "--json").json
    assert reused(result) == reused(planned) == ["ingest", "pretrain"]


def test_the_summary_shows_each_return_and_the_verdict(done, first_run):
    lines = rlpipe("run", done).out.splitlines()
    shown = {line.split()[0]: line.split()[1] for line in lines if len(line.split()) > 1}
    result = first_run[1]
    assert float(shown["baseline"]) == pytest.approx(result["ingest"]["mean_return"], rel=1e-3)
    for name, score in result["validate"]["scores"].items():
        assert float(shown[name]) == pytest.approx(score["mean"], rel=1e-3)
    assert any(result["promote"]["reason"] in line for line in lines)


def test_python_gives_the_same_result_and_a_policy_that_acts(done):
    result = api.run(done, overrides=["seed=0"])
    assert result.finetune.reused
    learned = api.run(done, overrides=["pretrain.steps=600", "pretrain.beta=3"])
    policy = api.load_policy(learned.promote.policy)
    assert policy([1008.0, 0.0])[0] < policy([992.0, 0.0])[0]


def test_python_saves_a_log_that_ingests(done):
    with h5py.File(done.parent / "log.hdf5") as log:
        saved = api.save_log(done.parent / "own.parquet", {name: log[name][:30] for name in log})
    assert rlpipe("ingest", done, "--from", saved, "--json").json["episodes"] == 3


def test_a_refusal_is_status_0_unless_promotion_is_required(done):
    strict = ["--set", "name=strict", "--set", "gate.min_return=100", "--json"]
    outcome = rlpipe("run", done, *strict)
    assert (outcome.status, outcome.json["promote"]["policy"]) == (0, None)
    assert rlpipe("run", done, *strict, "--require-promotion").status == 3
    assert rlpipe("run", done, "--require-promotion").status == 0


def test_standard_output_is_one_json_object_whatever_the_environment_prints(tmp_path):
    file = tiny_pipeline(tmp_path, env={"factory": "noisy:Line"})
    (tmp_path / "noisy.py").write_text(
        "import atexit, ctypes, os, sys\n"
        "from toy_line import Line\n"
        "print('python'); print('first', file=sys.__stdout__); os.system('echo child')\n"
        "ctypes.CDLL(None).puts(b'native'); atexit.register(print, 'late')\n"
    )
    outcome = rlpipe_process("ingest", file, "--json")
    assert outcome.json["episodes"] == 100
    assert {"python", "first", "child", "native", "late"} <= set(outcome.err.split())


def test_a_dry_run_writes_nothing_and_bounds_the_simulator_steps(tmp_path):
    counter = tmp_path / "steps"
    env = {"factory": "counted:Counted", "max_episode_steps": STEPS}
    file = tiny_pipeline(tmp_path, env=env)
    (tmp_path / "counted.py").write_text(
        "from toy_line import Line\n"
        "class Counted(Line):\n"
        "    def step(self, action):\n"
        f"        with open({str(counter)!r}, 'a') as file: file.write('.')\n"
        "        return super().step(action)\n"
    )
    planned = rlpipe("run", file, "--dry-run", "--json").json
    assert not (tmp_path / "runs").exists()
    assert not counter.exists()
    assert rlpipe("run", file).status == 0
    assert 0.7 * planned["simulator_steps"] < counter.stat().st_size <= planned["simulator_steps"]
    assert rlpipe("run", file, "--dry-run", "--json").json["simulator_steps"] == 0


def test_a_dry_run_does_not_guess_the_length_of_episodes_with_no_limit(tmp_path):
    file = tiny_pipeline(tmp_path, pretrain={"eval_interval": 0})
    planned = rlpipe("run", file, "--dry-run", "--json").json
    assert planned["pretrain"]["simulator_steps"] == 0
    assert planned["validate"]["simulator_steps"] is planned["simulator_steps"] is None


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("data.path=absent.csv", "absent.csv"),
        ("data.path=toy_line.py", "toy_line.py"),
        ("env=Pendulum-v1", "observation"),
        ("env=Pendulun-v1", "Pendulum"),
        ("pretrain.stpes=1", "pretrain.steps"),
        ("finetune.from=absent", "absent"),
    ],
)
def test_wrong_input_is_status_2_before_any_training(tmp_path, override, said):
    outcome = rlpipe("run", tiny_pipeline(tmp_path), "--set", override, "--json")
    assert outcome.status == 2
    assert said in outcome.err
    assert said in json.loads(outcome.out)["error"]
    assert "Traceback" not in outcome.err
    assert not list(tmp_path.glob("runs/*/pretrain"))


def test_a_failing_environment_is_status_1(tmp_path):
    file = tiny_pipeline(tmp_path, env={"kwargs": {"fault": "raise", "fault_at": 3}})
    outcome = rlpipe("run", file)
    assert outcome.status == 1
    assert "the valve is stuck" in outcome.err


def test_a_message_cannot_steer_the_terminal(tmp_path):
    outcome = rlpipe("run", tmp_path / "[bold]\x1b[2J.yaml")
    assert "[bold]\\x1b[2J.yaml" in outcome.err


def test_a_named_start_replaces_pretraining_and_is_a_candidate(first_run, tmp_path):
    start = first_run[1]["pretrain"]["policy"]
    file = tiny_pipeline(tmp_path, finetune={"from": start})
    result = rlpipe("run", file, "--json").json
    assert result["pretrain"] is None
    assert result["validate"]["scores"] == first_run[1]["validate"]["scores"]


def test_from_champion_pretrains_until_there_is_one(tmp_path):
    file = tiny_pipeline(tmp_path, finetune={"from": "champion"})
    alone = rlpipe("finetune", file)
    assert (alone.status, "no champion" in alone.err) == (2, True)
    assert rlpipe("run", file, "--json").json["pretrain"]
    second = rlpipe("run", file, "--json").json
    assert second["pretrain"] is None
    assert second["validate"]["scores"].keys() == {"finetuned", "champion", "baseline"}


@pytest.mark.parametrize(("stage", "left"), [("pretrain", "finetuned"), ("finetune", "pretrained")])
def test_a_null_stage_is_skipped(done, stage, left):
    result = rlpipe("run", done, "--set", f"{stage}=null", "--set", "name=one", "--json").json
    assert result[stage] is None
    assert result["validate"]["scores"].keys() == {left, "baseline"}


def test_a_run_waits_for_the_one_before(done):
    second = threading.Thread(target=api.run, args=[done])
    with turn(run_of(load_pipeline(done))):
        second.start()
        second.join(2)
        assert second.is_alive()
    second.join(300)
    assert not second.is_alive()


def test_init_writes_a_sample_that_ingests_and_never_replaces_it(tmp_path):
    assert rlpipe("init", tmp_path / "demo").status == 0
    assert rlpipe("ingest", tmp_path / "demo", "--json").json["action"] == "continuous:1"
    (tmp_path / "demo" / "pipeline.yaml").write_text("mine")
    assert rlpipe("init", tmp_path / "demo").status == 2
    assert (tmp_path / "demo" / "pipeline.yaml").read_text() == "mine"


@pytest.mark.parametrize("log", ["a: #1.hdf5", "*.hdf5"])
def test_init_points_at_the_users_log_from_another_folder(tmp_path, monkeypatch, log):
    monkeypatch.chdir(tmp_path)
    write_log("a: #1.hdf5", episodes=7)
    assert rlpipe("init", "my pump", "--data", log).status == 0
    assert yaml.safe_load(Path("my pump/pipeline.yaml").read_text())["name"] == "my-pump"
    assert rlpipe("ingest", "my pump/pipeline.yaml", "--json").json["episodes"] == 7


@pytest.mark.parametrize("options", [["--data", "absent.csv"], ["--env", "Hopper-v5"]])
def test_init_writes_nothing_for_wrong_input(tmp_path, options):
    outcome = rlpipe("init", tmp_path / "new", *options)
    assert (outcome.status, options[1] in outcome.err) == (2, True)
    assert not (tmp_path / "new").exists()
