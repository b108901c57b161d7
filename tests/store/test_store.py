"""The store's promises, on a folder and on a real S3 server."""

import json
import logging
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.stores import DAMAGES, flip_a_bit, key_ending, writing

from rlpipe.errors import InputError
from rlpipe.store.artifact import Recipe
from rlpipe.store.documents import DamagedError, Document, NewerFormatError, checksum, digest_of
from rlpipe.store.store import open_store

RECIPE = Recipe("pretrain", {"steps": 3}, {"dataset": "abc"})
FILES = {"weights": b"0123456789", "more/curve é.csv": b"step,value\n"}
KEY = f"_artifacts/{RECIPE.reference}"


class Tally(Document):
    names: list[str]


def never(workspace):
    raise AssertionError("it should have been reused")


def contents(artifact):
    return {name: (artifact.path / name).read_bytes() for name in artifact.manifest.files}


@pytest.fixture
def elsewhere(tmp_path_factory, monkeypatch):
    """Opens a store as another machine would, with an empty cache."""

    def reopen(store):
        monkeypatch.setenv("RLPIPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        return open_store(store.location)

    return reopen


def test_an_artifact_is_built_once_and_found_by_another_machine(store, elsewhere):
    assert store.find(RECIPE) is None
    built, reused = store.build(RECIPE, writing(FILES))
    again, reused_again = elsewhere(store).build(RECIPE, never)
    assert (reused, reused_again) == (False, True)
    assert contents(built) == contents(again) == FILES
    assert again.manifest == built.manifest
    assert {"python", "torch", "torchrl", "rlpipe"} <= set(again.manifest.libraries)
    assert json.loads((again.path / "manifest.json").read_text())["format"] == 1
    assert store.keys("_work") == store.keys("_locks") == []


def test_a_failed_attempt_leaves_only_checkpoints_for_the_next_machine(store, elsewhere):
    def fail(workspace):
        (workspace.out / "half").write_bytes(b"...")
        workspace.checkpoints.save(7, b"state", b"frames")
        raise ZeroDivisionError

    def resume(workspace):
        saved = workspace.checkpoints.latest()
        return {"from": [saved.step, saved.state.decode(), b"".join(saved.frames).decode()]}

    with pytest.raises(ZeroDivisionError):
        store.build(RECIPE, fail)
    assert store.find(RECIPE) is None
    manifest = elsewhere(store).build(RECIPE, resume)[0].manifest
    assert (manifest.summary, manifest.files) == ({"from": [7, "state", "frames"]}, {})


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["weights", "manifest.json"])
def test_a_damaged_artifact_is_named_and_rebuilt(store, elsewhere, damage, name, caplog):
    store.build(RECIPE, writing(FILES))
    key = key_ending(store, KEY, name)
    damage(store, key)
    store = elsewhere(store)
    assert store.find(RECIPE) is None
    if store.read(key) or name == "weights":  # without a manifest it is simply absent
        assert store.describe(key) in caplog.text
    assert not store.build(RECIPE, writing(FILES))[1]
    assert contents(elsewhere(store).find(RECIPE)) == FILES
    assert store.keys("_aside") == []


def test_the_frames_of_a_damaged_artifact_are_set_aside(store, elsewhere, caplog):
    store.build(RECIPE, writing({**FILES, "frames/table": b"costly"}))
    flip_a_bit(store, key_ending(store, KEY, "weights"))
    rebuilt, _ = elsewhere(store).build(RECIPE, writing({"frames/table": b"new"}))
    assert contents(rebuilt) == {"frames/table": b"new"}
    kept = key_ending(store, "_aside", "frames/table")
    assert store.read(kept) == b"costly"
    assert store.describe(kept.partition(KEY)[0]) in caplog.text


def rewrite_manifest(store, **changes):
    body = json.loads(store.read(f"{KEY}/manifest.json")) | changes
    del body["checksum"]
    store.write(f"{KEY}/manifest.json", json.dumps({**body, "checksum": digest_of(body)}).encode())


def test_a_newer_artifact_is_refused_and_left_alone(store):
    store.build(RECIPE, writing(FILES))
    rewrite_manifest(store, format=2)
    before = store.backend.entries(KEY)
    with pytest.raises(NewerFormatError, match=r"manifest\.json has format 2"):
        store.build(RECIPE, never)
    assert store.backend.entries(KEY) == before


def test_a_newer_store_is_refused(store):
    store.write("_store.json", b'{"format": 2}')
    with pytest.raises(NewerFormatError, match=r"_store\.json has format 2"):
        open_store(store.location)


def test_a_manifest_cannot_name_a_file_outside_or_stand_for_another_artifact(store):
    built, _ = store.build(RECIPE, writing(FILES))
    rewrite_manifest(store, identity="another")
    assert store.find(RECIPE) is None
    (built.path.parent / "outside").write_bytes(b"x")
    outside = {"../outside": checksum(built.path.parent / "outside")}
    rewrite_manifest(store, identity=RECIPE.identity, files=outside)
    assert store.find(RECIPE) is None


def test_the_second_of_two_builders_says_that_it_waits_and_then_reuses(store, elsewhere, caplog):
    caplog.set_level(logging.INFO, "rlpipe")
    started = threading.Event()

    def until_somebody_waits(workspace):
        started.set()
        deadline = time.monotonic() + 60
        while "Waiting for another run" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        return writing(FILES)(workspace)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(store.build, RECIPE, until_somebody_waits)
        assert started.wait(60)
        second, reused = elsewhere(store).build(RECIPE, never)
    assert (first.result()[1], reused, contents(second)) == (False, True, FILES)
    assert caplog.text.count("Waiting for another run") == 1


def test_simultaneous_updates_lose_nothing(store):
    def add(name):
        store.update("p/tally", Tally, lambda old: Tally(names=[*(old.names if old else []), name]))

    names = [f"{number:02d}" for number in range(24)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, names))
    assert sorted(store.update("p/tally", Tally, lambda old: None).names) == names


def test_a_lock_has_one_holder_at_a_time(store):
    inside, most = [], []

    def enter(number):
        with store.lock("one"):
            inside.append(number)
            time.sleep(0.01)
            most.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enter, range(12)))
    assert most == [1] * 12
    with store.lock("one"), store.try_lock("one") as same, store.try_lock("two") as other:
        assert (same, other, store.backend.is_locked("one")) == (False, True, True)
    assert not store.backend.is_locked("one")


def test_named_objects(store, elsewhere):
    store.write("p/versions/1", b"one")
    store.write("pq/other", b"")
    path = elsewhere(store).local("p/versions/1")
    assert path.read_bytes() == b"one"
    assert (store.keys("p"), store.pipelines()) == (["p/versions/1"], ["p", "pq"])
    assert store.read("p/versions/2") is None
    with pytest.raises(DamagedError, match="p/versions/1 is damaged"):
        store.local("p/versions/1", "0" * 64)
    assert store.set_aside("p/versions/1").endswith("p/versions/1")
    with pytest.raises(DamagedError, match="p/versions/1 is missing"):
        store.local("p/versions/1")
    with pytest.raises(DamagedError, match="inside the store"):
        store.read("p/../../secret")


def test_a_moved_folder_rebuilds_nothing_and_stray_files_do_no_harm(tmp_path):
    built, _ = open_store(str(tmp_path / "a")).build(RECIPE, writing(FILES))
    (built.path / ".DS_Store").write_bytes(b"finder")
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert contents(open_store(f"file://{tmp_path}/b").build(RECIPE, never)[0]) == FILES


def test_looking_into_a_store_does_not_create_it(tmp_path):
    assert open_store(str(tmp_path / "runs")).find(RECIPE) is None
    assert list(tmp_path.iterdir()) == []


def test_a_place_that_cannot_be_a_store_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        open_store(str(tmp_path / "file"))
    with pytest.raises(InputError, match=r"memory://runs: .*conditional writes"):
        open_store("memory://runs")


def test_a_discarded_stage_starts_afresh_and_its_frames_are_set_aside(store):
    recipe, resumed = Recipe("finetune", {}), []

    def interrupted(workspace):
        workspace.checkpoints.save(1, b"state", b"early frames")
        raise KeyboardInterrupt

    def finishing(workspace):
        resumed.append(workspace.checkpoints.latest())
        return writing({"frames/table": b"all frames"})(workspace)

    with pytest.raises(KeyboardInterrupt):
        store.build(recipe, interrupted)
    for _ in range(2):
        store.discard(recipe)
        assert store.build(recipe, finishing)[1] is False
    assert resumed == [None, None]
    aside = b"".join(map(store.read, store.keys("_aside")))
    assert (b"early frames" in aside, b"all frames" in aside) == (True, True)
