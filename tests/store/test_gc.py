import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from support.stores import build, flip_a_bit, settings_named

from rlpipe.store import gc
from rlpipe.store.artifact import Recipe
from rlpipe.store.documents import DamagedError, NewerFormatError
from rlpipe.store.registry import Registry
from rlpipe.store.registry_records import Entry, Version
from rlpipe.store.runs import list_runs, record_run
from rlpipe.store.store import open_store

NOTHING_IS_RECENT = {"keep_days": -1, "keep_runs": 0}


@pytest.fixture
def folder(tmp_path):
    return open_store(str(tmp_path / "store"))


def clear_out(store, **options):
    return {item.key for item in gc.collect(store, **NOTHING_IS_RECENT | options).removed}


def stored(store):
    return {"/".join(key.split("/")[1:3]) for key in store.keys("_artifacts")}


def references(*artifacts):
    return {artifact.reference for artifact in artifacts}


def promote(store, name, artifact):
    version = Version(
        **{"number": 1, "candidate": "pretrained", "replaces": None, "method": "rollout"},
        **{"score": 0, "task": None, "holdout": 0, "dataset": "", "origin": artifact.reference},
        weights=artifact.manifest.files["weights"],
        lineage=[artifact.reference],
    )

    def edit(ledger):
        ledger.versions = [version]
        ledger.history = [Entry(event="promoted", reason="", champion=1)]

    Registry(store, name).change(edit, artifact.path / "weights")


def interrupted(store, label, frames):
    def stop(workspace):
        workspace.checkpoints.save(1, b"state", frames)
        raise KeyboardInterrupt

    recipe = Recipe("finetune", {"label": label})
    with pytest.raises(KeyboardInterrupt):
        store.build(recipe, stop)
    return f"_work/{recipe.reference}"


def test_only_what_no_pipeline_needs_goes(store):
    log = build(store, "log", "ingest")
    champion = build(store, "champion", parents=[log])
    promote(store, "other", champion)
    pinned, reused, unneeded = (build(store, label) for label in ("pinned", "reused", "unneeded"))
    store.save("third/pins/experience.json", gc.Pins(artifacts=[pinned.reference]))
    with record_run(store, settings_named("live")):
        store.get(reused.reference)
        before = stored(store)
        expected = {f"_artifacts/{unneeded.reference}"}
        assert (clear_out(store, dry_run=True), stored(store)) == (expected, before)
        assert clear_out(store) == expected
    assert stored(store) == references(log, champion, pinned, reused)
    assert not unneeded.path.exists()
    assert Registry(store, "other").champion().policy.read_bytes() == b"champion"


def test_online_frames_go_only_when_asked(store):
    finished = build(store, "finished", "finetune", {"frames/table": b"costly"})
    with_frames, without = interrupted(store, "a", b"frames"), interrupted(store, "b", b"")
    store.write("p/damaged", b"?")
    store.set_aside("p/damaged")
    collection = gc.collect(store, **NOTHING_IS_RECENT)
    assert [item.key for item in collection.removed] == [without]
    kept = {item.key for item in collection.frames_kept}
    assert kept > {f"_artifacts/{finished.reference}", with_frames}
    assert clear_out(store, frames=True) == kept
    assert store.keys("_artifacts") == store.keys("_work") == store.keys("_aside") == []


def test_recent_means_within_the_days_or_among_each_pipelines_newest(folder):
    made = {}
    for label in ("a1", "b1", "a2", "a3"):
        with record_run(folder, settings_named(label[0])):
            made[label] = build(folder, label)
    unrecorded = build(folder, "unrecorded")
    assert clear_out(folder, keep_days=1) == set()
    clear_out(folder, keep_runs=2)
    assert stored(folder) == references(made["b1"], made["a2"], made["a3"])
    assert not unrecorded.path.exists()
    assert len(list_runs(folder)) == 3


def test_an_old_artifact_that_a_recent_run_reused_stays(folder):
    old, older = build(folder, "old"), build(folder, "older")
    last_year = (datetime.now(UTC) - timedelta(days=365)).timestamp()
    abandoned = folder.backend.folder / "p" / f".{'0' * 32}.part"
    folder.write("p/notes.part", b"the user's")
    abandoned.write_bytes(b"half")
    for path in folder.backend.folder.rglob("*"):
        os.utime(path, (last_year, last_year))
    with record_run(folder, settings_named("p")):
        build(folder, "old")
    assert clear_out(folder, keep_days=7) == {
        f"_artifacts/{older.reference}",
        f"p/{abandoned.name}",
    }
    assert stored(folder) == references(old)


def test_a_live_run_keeps_each_of_many_artifacts(folder):
    with record_run(folder, settings_named("p")):
        parts = [build(folder, str(number), "part") for number in range(30)]
        assert clear_out(folder) == set()
    assert set(list_runs(folder)[0].uses) == references(*parts)


def test_a_stage_at_work_keeps_its_checkpoints(folder):
    def make(workspace):
        workspace.checkpoints.save(1, b"state")
        return {"removed": [*clear_out(folder, dry_run=True), *clear_out(folder)]}

    assert folder.build(Recipe("pretrain", {}), make)[0].manifest.summary == {"removed": []}


def test_a_run_that_starts_during_gc_is_not_handed_what_is_about_to_go(folder, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rlpipe")
    doomed, decided, remove = build(folder, "doomed"), threading.Event(), gc._remove

    def once_the_run_waits(store, garbage):
        decided.set()
        deadline = time.monotonic() + 30
        while "Waiting for `rlpipe gc`" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        return remove(store, garbage)

    monkeypatch.setattr(gc, "_remove", once_the_run_waits)
    with ThreadPoolExecutor() as pool:
        pool.submit(clear_out, folder)
        assert decided.wait(60)
        with record_run(folder, settings_named("p")):
            assert folder.get(doomed.reference) is None


def test_nothing_goes_while_a_registry_is_damaged_or_a_manifest_is_newer(folder):
    champion, unneeded = build(folder, "champion"), build(folder, "unneeded")
    promote(folder, "other", champion)
    folder.write("_artifacts/later/0/manifest.json", b'{"format": 2}')
    with pytest.raises(NewerFormatError):
        clear_out(folder)
    folder.clear("_artifacts/later")
    flip_a_bit(folder, "other/registry.json")
    with pytest.raises(DamagedError, match=r"other/registry\.json"):
        clear_out(folder)
    assert stored(folder) == references(champion, unneeded)


def test_what_another_machine_removed_leaves_this_ones_cache(bucket, tmp_path, monkeypatch):
    here = open_store(bucket)
    cached = build(here, "cached")
    monkeypatch.setenv("RLPIPE_CACHE", str(tmp_path / "another"))
    clear_out(open_store(bucket))
    assert cached.path.exists()
    clear_out(here)
    assert not cached.path.exists()
