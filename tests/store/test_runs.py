import pytest
from support.stores import build, flip_a_bit, settings_named

from rlpipe.errors import InputError, StoppedError
from rlpipe.stages.base import ArtifactResult
from rlpipe.store.runs import list_runs, record_run
from rlpipe.store.store import open_store


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


def test_a_run_is_recorded_with_its_settings_and_lineage(store):
    dataset = build(store, "log", "ingest")
    with record_run(store, settings_named("p", seed=5), "pretrain") as record:
        policy = build(open_store(store.location), "policy", parents=[dataset])
        record.stage("pretrain", ArtifactResult(path="", reused=False, seconds=2, artifact=policy))
        assert [run.state for run in list_runs(store, "p")] == ["running"]
    (run,) = list_runs(store, "p")
    assert (run.id, run.state, run.command) == (record.id, "done", "pretrain")
    assert (run.settings["seed"], run.uses) == (5, [policy.reference])
    assert run.stages["pretrain"].artifact == policy.reference
    assert list(run.stages["pretrain"].parents.values()) == [dataset.reference]
    assert list_runs(store, "another") == []


@pytest.mark.parametrize(
    ("error", "state", "message"),
    [
        (InputError("no such log"), "failed", "no such log"),
        (KeyError("a"), "failed", "KeyError: 'a'"),
        (StoppedError("by SIGTERM"), "stopped", None),
        (KeyboardInterrupt(), "stopped", None),
    ],
)
def test_how_a_run_ended(store, error, state, message):
    with pytest.raises(type(error)), record_run(store, settings_named("p")):
        raise error
    assert [(run.state, run.error) for run in list_runs(store)] == [(state, message)]


def test_a_record_that_its_run_never_ended_shows_as_killed(store):
    with record_run(store, settings_named("p")):
        (key,) = store.keys("_runs")
        midway = store.read(key)
    store.write(key, midway)
    assert [run.state for run in list_runs(store)] == ["killed"]


def test_runs_are_listed_newest_first_and_a_damaged_one_is_left_out(store, caplog):
    for seed in range(6):
        with record_run(store, settings_named("p", seed=seed)):
            pass
    runs = list_runs(store)
    assert [run.settings["seed"] for run in runs] == [5, 4, 3, 2, 1, 0]
    assert list_runs(store, limit=2) == runs[:2]
    flip_a_bit(store, runs[0].key)
    assert list_runs(store) == runs[1:]
    assert runs[0].key in caplog.text
