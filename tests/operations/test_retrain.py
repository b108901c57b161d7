import os
import shutil
import signal
from pathlib import Path

import h5py
import pytest
from support.cli import rlpipe, rlpipe_process
from support.toy import STEPS, tiny_pipeline, write_log
from support.warm import warm  # noqa: F401

from rlpipe.config.load import load_pipeline
from rlpipe.errors import (
    DivergenceError,
    EnvError,
    InputError,
    LogChangedError,
    StoppedError,
    StoreError,
)
from rlpipe.operations.run import turn
from rlpipe.operations.steps import retrying
from rlpipe.pipeline import run_of
from rlpipe.store.documents import DamagedError


def pipeline(folder, **sections):
    brief = {
        "data": {"path": "*.hdf5", "settle_seconds": 0},
        "pretrain": {"steps": 5, "eval_interval": 0},
        "finetune": {"frames": 10, "eval_interval": 0},
        "validation": {"episodes": 2},
        "gate": {"baseline": None},
    }
    for name, section in sections.items():
        brief[name] = section and brief.get(name, {}) | section
    return tiny_pipeline(folder, **brief)


def tick(file, *overrides):
    options = [part for override in overrides for part in ("--set", override)]
    return rlpipe("retrain", file, *options, "--json").json


@pytest.fixture(scope="module")
def first_tick(tmp_path_factory):
    file = pipeline(tmp_path_factory.mktemp("first"))
    assert tick(file)["retrained"]
    return file


@pytest.fixture
def file(first_tick, tmp_path):
    return shutil.copytree(first_tick.parent, tmp_path / "moved") / "pipeline.yaml"


def test_new_data_goes_by_content_and_not_by_clock_or_name(file):
    log = (file.parent / "log.hdf5").rename(file.parent / "renamed.hdf5")
    os.utime(log, (1e9, 1e9))
    skipped = tick(file, "runtime.checkpoint_seconds=5")
    assert (skipped["retrained"], skipped["pretrain"]) == (False, None)
    assert "Nothing new" in rlpipe("retrain", file).out
    assert rlpipe("retrain", file, "--require-promotion").status == 3
    with h5py.File(log, "r+") as content:
        content["actions"][15] = [1, 1]
    os.utime(log, (1e9, 1e9))
    assert tick(file)["reason"] == "1 transition is new."


def test_new_transitions_add_up_until_they_reach_the_minimum(file):
    least = "retrain.min_new_transitions=100"
    write_log(file.parent / "monday.hdf5", episodes=6, seed=1)
    assert "60 transitions, and 100" in tick(file, least)["reason"]
    write_log(file.parent / "tuesday.hdf5", episodes=4, seed=2)
    result = tick(file, least)
    assert (result["retrained"], result["ingest"]["episodes"]) == (True, 110)
    assert "champion" in result["validate"]["scores"]
    assert not tick(file, least)["retrained"]


@pytest.mark.usefixtures("warm")
def test_a_changed_algorithm_or_simulator_retrains(file):
    assert tick(file, "pretrain.algorithm=bc")["retrained"]
    source = file.parent / "toy_line.py"
    source.write_text(source.read_text().replace("0.05 * action", "0.06 * action"))
    again = rlpipe_process("retrain", file, "--set", "pretrain.algorithm=bc", "--json")
    assert again.json["retrained"]


def test_a_new_champion_to_start_from_is_not_news(tmp_path):
    file = pipeline(tmp_path, finetune={"from": "champion"})
    assert rlpipe("run", file, "--json").json["promote"]["promoted"]
    assert not tick(file)["retrained"]
    write_log(tmp_path / "more.hdf5", episodes=5, seed=1)
    result = tick(file)
    assert (result["retrained"], result["pretrain"]) == (True, None)


def test_experience_joins_the_log_survives_gc_and_is_not_news(tmp_path):
    file = pipeline(tmp_path, retrain={"keep_experience": 1}, gate={"min_return": 100})
    assert tick(file)["ingest"]["transitions"] == 1000
    assert not tick(file)["retrained"]
    assert rlpipe("gc", file, "--keep-days", "0", "--keep-runs", "0").status == 0
    for day in (1, 2):
        write_log(tmp_path / f"day{day}.hdf5", episodes=1, seed=day)
        assert tick(file)["ingest"]["transitions"] == 1000 + day * STEPS + 10


def test_a_tick_with_nothing_new_repairs_the_champion_or_fails(tmp_path):
    file = pipeline(tmp_path, finetune=None)
    policy, pointer = Path(tick(file)["promote"]["policy"]), tmp_path / "runs/toy/champion.json"
    whole = policy.read_bytes(), pointer.read_bytes()
    pointer.unlink()
    policy.write_bytes(whole[0][:-1] + bytes([whole[0][-1] ^ 1]))
    assert not tick(file)["retrained"]
    assert (policy.read_bytes(), pointer.read_bytes()) == whole
    policy.write_bytes(b"")
    shutil.rmtree(tmp_path / "runs/_artifacts/pretrain")
    outcome = rlpipe("retrain", file)
    assert (outcome.status, "cannot be rebuilt" in outcome.err) == (1, True)


def test_a_tick_is_skipped_while_another_run_is_under_way(file):
    write_log(file.parent / "more.hdf5", episodes=5, seed=1)
    with turn(run_of(load_pipeline(file))):
        result = tick(file)
    assert (result["retrained"], result["ingest"]) == (False, None)


def test_a_half_written_log_is_left_for_the_next_tick(file):
    whole = write_log(file.parent / "more.hdf5", episodes=5, seed=1).read_bytes()
    (file.parent / "more.hdf5").write_bytes(whole[: len(whole) // 2])
    assert not tick(file)["retrained"]
    (file.parent / "more.hdf5").write_bytes(whole)
    assert tick(file)["ingest"]["episodes"] == 105


def test_an_unfinished_first_log_is_waited_for_but_a_missing_one_is_an_error(tmp_path):
    file, log = pipeline(tmp_path), tmp_path / "log.hdf5"
    log.write_bytes(log.read_bytes()[:5000])
    assert "no finished log" in tick(file)["reason"]
    log.unlink()
    outcome = rlpipe("retrain", file)
    assert (outcome.status, "*.hdf5" in outcome.err) == (2, True)


def faulty(folder, fault, **sections):
    kwargs = {"fault": fault, "fault_at": 15, "once": str(folder / "happened")}
    return pipeline(folder, env={"kwargs": kwargs}, finetune={"frames": 20}, **sections)


def test_an_interrupted_run_resumes_before_newer_logs_get_their_turn(tmp_path):
    file = faulty(tmp_path, int(signal.SIGTERM))
    assert rlpipe("retrain", file).status == 1
    write_log(tmp_path / "more.hdf5", episodes=5, seed=1)
    resumed = tick(file)
    assert resumed["finetune"]["resumed_from"] >= 15
    assert resumed["ingest"]["episodes"] == 100
    assert tick(file)["ingest"]["episodes"] == 105


def test_a_passing_fault_of_the_simulator_is_retried(tmp_path):
    outcome = rlpipe("retrain", faulty(tmp_path, "raise", retrain={"retry_seconds": 0}), "--json")
    assert outcome.json["retrained"]
    assert "finetune failed, and is tried again" in outcome.err


@pytest.mark.parametrize(
    ("error", "real", "attempts"),
    [
        (StoreError, False, 3),
        (LogChangedError, False, 3),
        (EnvError, False, 3),
        (EnvError, True, 1),
        *((kind, False, 1) for kind in (InputError, DamagedError, DivergenceError, StoppedError)),
        (KeyError, False, 1),
    ],
)
def test_only_faults_that_may_pass_are_retried(first_tick, error, real, attempts):
    settings = load_pipeline(first_tick, ["retrain.retry_seconds=0", f"env.real={real}"])
    calls = []

    def work():
        calls.append(error)
        raise error("it broke")

    with pytest.raises(error):
        retrying(run_of(settings)).runner("stage", work)
    assert len(calls) == attempts
