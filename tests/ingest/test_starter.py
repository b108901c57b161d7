"""`rlpipe init --data` always writes a file to start from."""

import json
from importlib.util import find_spec

import pytest
from support.cli import rlpipe
from support.logs import quarter_hours, write_csv

from rlpipe.config.load import load_pipeline
from rlpipe.ingest.convert import inspect
from rlpipe.operations.starter import write_starter

TIMES = [line[:19] for line in quarter_hours(range(160))]


def started(folder, *lines):
    file = write_starter(folder / "new", str(write_csv(folder / "log", *lines)), None)
    return load_pipeline(file), file.read_text("utf-8")


def test_a_plants_roles_are_guessed_and_marked(tmp_path):
    rows = [f"{time},{60 + n / 4},{n},65,57.5,{40 + n}.5,AUTO" for n, time in enumerate(TIMES)]
    settings, text = started(tmp_path, "Zeit,TIC1.PV,level,TIC1.SP,Feed (m³/h),TIC1.OP,mode", *rows)
    columns = settings.data.columns
    assert (columns.time, columns.action) == (["Zeit"], ["TIC1.OP"])
    assert columns.exogenous == ["TIC1.SP", "Feed (m³/h)"]
    assert settings.data.reward == "-abs(next(`TIC1.PV`) - `TIC1.SP`)"
    assert settings.history == "auto"
    assert settings.simulator is not None
    assert (text.count("# guess"), "'mode'" in text, "# limits:" in text) == (5, True, True)
    assert inspect(settings.data).transitions == 159


@pytest.mark.parametrize("header", ["tag,time,value", "Messstelle,Zeit,Messwert"])
def test_the_tags_of_single_readings_are_listed(tmp_path, header):
    tags = ("temp", "temp_sp", "valve")
    rows = [f"{tag},{time},{n}.5" for n, time in enumerate(TIMES) for tag in tags]
    settings, text = started(tmp_path, header, *rows)
    assert "Its tags are 'temp', 'temp_sp', 'valve'" in text
    assert (settings.data.columns.action, inspect(settings.data).transitions) == (["valve"], 159)


def test_columns_without_telling_names_still_give_a_file_that_reads(tmp_path):
    settings, _ = started(tmp_path, "x1,x2,x3", *(f"{n},{n % 3},{n / 7}" for n in range(9)))
    assert inspect(settings.data).transitions == 8
    assert settings.simulator is None


@pytest.mark.parametrize("lines", [["Dear diary"], ["a,b", "x,y"], ["obs,action", "1,2,3,4", "x"]])
def test_a_log_that_cannot_be_read_gives_a_file_and_a_warning(tmp_path, caplog, lines):
    settings, _ = started(tmp_path, *lines)
    assert settings.data.path == str(tmp_path / "log")
    assert "log: " in caplog.text


@pytest.mark.parametrize("break_", ["\n", "\u2028", "\x85"])
def test_a_columns_name_cannot_add_a_setting(tmp_path, break_):
    name = f"obs_x{break_}env: trap:Trap #"
    for number, others in enumerate([{"valve": 0.5}, {"action": 0.5, "reward": 1}]):
        (folder := tmp_path / str(number)).mkdir()
        rows = [json.dumps({"time": t, name: n, "y: #": n} | others) for n, t in enumerate(TIMES)]
        assert started(folder, *rows)[0].env is None


def test_it_names_the_extra_that_the_log_s_environment_needs(tmp_path, caplog, public_logs):
    if find_spec("gymnasium_robotics"):
        pytest.skip("the `robotics` extra is installed")
    file = write_starter(tmp_path, str(public_logs / "minari/D4RL/door/human-v2"), None)
    assert load_pipeline(file).env.id == "AdroitHandDoor-v1"
    assert "`robotics` extra with: pip install gymnasium-robotics" in caplog.text


@pytest.mark.parametrize(("logged", "limit"), [(40, 40), (150, None)])
def test_its_gate_can_compare_with_the_log(tmp_path, logged, limit):
    log = tmp_path / "short.hdf5"
    short = tmp_path / "short.yaml"
    short.write_text(
        f"{{name: a, pretrain: null, env: {{id: Pendulum-v1, max_episode_steps: {logged}}}}}"
    )
    assert rlpipe("record", short, "--out", log, "--episodes", 10).status == 0
    file = write_starter(tmp_path / "new", str(log), "Pendulum-v1")
    assert load_pipeline(file).env.max_episode_steps == limit
    brief = ["pretrain={steps: 1, eval_interval: 0}", "finetune=null", "validation.episodes=2"]
    scores = rlpipe("run", file, *(f"--set={each}" for each in brief), "--json").json["validate"]
    assert (scores["incomparable"], scores["scores"]["baseline"]["episodes"]) == (None, 10)
