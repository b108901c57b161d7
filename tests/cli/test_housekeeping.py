import os
import shutil
from pathlib import Path

import pytest
from support.cli import rlpipe
from support.stores import build, settings_named
from support.toy import tiny_pipeline

from rlpipe.errors import InputError
from rlpipe.store.runs import record_run
from rlpipe.store.store import open_store

FIXTURE = Path(__file__).parents[1] / "store" / "fixtures" / "0.1.0" / "store"


@pytest.fixture
def pipeline(tmp_path):
    (tmp_path / "pipeline.yaml").write_text("{name: toy, data: {path: log.csv}}")
    return tmp_path / "pipeline.yaml"


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "runs"))


def test_an_empty_store_is_said_to_be_so_and_not_created(pipeline, tmp_path):
    assert "toy has no runs" in rlpipe("runs", pipeline).out
    assert rlpipe("runs", pipeline, "--json").json == {"runs": []}
    assert "Nothing to remove" in rlpipe("gc", pipeline).out
    assert not (tmp_path / "runs").exists()


def test_runs_shows_state_and_lineage(pipeline, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "runs")
    failed, done = rlpipe("runs", pipeline, "--json").json["runs"]
    assert "the valve is stuck" in failed["error"]
    assert done["stages"]["pretrain"]["artifact"] in done["stages"]["finetune"]["parents"].values()
    shown = rlpipe("runs", pipeline, done["id"][-6:]).out
    assert "promoted version 1" in shown
    assert done["stages"]["finetune"]["artifact"] in shown
    newest = rlpipe("runs", pipeline, "--limit", 1).out
    assert (failed["id"] in newest, done["id"] in newest) == (True, False)
    unknown = rlpipe("runs", pipeline, "nothing")
    assert (unknown.status, "`rlpipe runs` lists the ids" in unknown.err) == (2, True)


def test_runs_shows_the_settings_that_differ_and_takes_no_text_for_markup(pipeline, store):
    with pytest.raises(InputError), record_run(store, settings_named("toy", seed=7)) as record:
        raise InputError("no column [bold]x[/bold]")
    listing = rlpipe("runs", pipeline).out
    assert "seed=7" in listing
    assert "gamma" not in listing
    assert "[bold]x[/bold]" in rlpipe("runs", pipeline, record.id).out


def test_gc_keeps_what_is_recent_and_its_dry_run_removes_nothing(pipeline, store):
    unneeded = build(store, "unneeded")
    online = build(store, "online", "finetune", {"frames/table": b"costly"})
    assert rlpipe("gc", pipeline, "--json").json["removed"] == []
    dry = rlpipe("gc", pipeline, "--keep-days", 0, "--dry-run").out
    assert all(text in dry for text in (unneeded.reference, "Would remove", "--frames"))
    assert unneeded.path.exists()
    assert rlpipe("gc", pipeline, "--keep-days", 0, "--json").json["bytes"] > 0
    assert (unneeded.path.exists(), online.path.exists()) == (False, True)
    rlpipe("gc", pipeline, "--keep-days", 0, "--frames")
    assert not online.path.exists()


@pytest.mark.parametrize("days", ["-1", "nan", "1e99"])
def test_gc_refuses_a_wrong_number_of_days(pipeline, store, days):
    build(store, "any")
    assert rlpipe("gc", pipeline, f"--keep-days={days}").status == 2


def test_gc_frees_cached_logs_that_are_long_unused(tmp_path, monkeypatch):
    monkeypatch.setenv("RLPIPE_CACHE", str(cache := tmp_path / "cache"))
    file = tiny_pipeline(tmp_path, data={"path": "*.hdf5"})
    assert rlpipe("ingest", file).status == 0
    assert rlpipe("gc", file, "--json").json["cache_bytes"] == 0
    for path in cache.rglob("*"):
        os.utime(path, (1e9, 1e9))
    assert "Would free" in rlpipe("gc", file, "--dry-run").out
    assert rlpipe("gc", file, "--json").json["cache_bytes"] > 10_000
    assert not list(cache.glob("decoded-*/*"))
