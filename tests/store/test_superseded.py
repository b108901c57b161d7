"""Earlier datasets are kept as differences, and come back byte for byte."""

import random
from contextvars import Context

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cli import rlpipe
from support.stores import DAMAGES, build, key_ending, settings_named, writing
from support.toy import tiny_pipeline, write_log

from rlpipe.errors import StoreError
from rlpipe.stages.base import ArtifactResult
from rlpipe.store import deltas, disk, gc
from rlpipe.store.artifact import Recipe
from rlpipe.store.documents import digest_of
from rlpipe.store.runs import record_run
from rlpipe.store.store import open_store

NIGHT = 100_000


@pytest.fixture
def folder(tmp_path):
    return open_store(str(tmp_path / "store"))


def logs(*nights):
    return b"".join(random.Random(night).randbytes(NIGHT) for night in nights)


def ingest(store, content, name="p"):
    recipe = Recipe("ingest", {}, {"logs": digest_of(content.hex())})
    with record_run(store, settings_named(name)) as record:
        artifact, reused = store.build(recipe, writing({"table": content, "empty": b""}))
        record.stage("ingest", ArtifactResult(path="", reused=reused, seconds=0, artifact=artifact))
    return artifact


def nightly(store, nights):
    return [ingest(store, logs(*range(night + 1))) for night in range(nights)]


def table(store, artifact):
    return (store.get(artifact.reference).path / "table").read_bytes()


def is_whole(artifact):
    return (artifact.path / "table").exists()


def size(folder):
    return sum(path.stat().st_size for path in disk.files_below(folder))


def test_the_store_and_its_cache_grow_with_the_logs_and_lose_nothing(store):
    made = nightly(store, 7)
    stored = sum(entry.size for entry in store.backend.entries("_artifacts"))
    assert max(stored, size(store.backend.folder / "_artifacts")) < 2 * 7 * NIGHT
    for night, artifact in enumerate(made):
        assert table(store, artifact) == logs(*range(night + 1))
    ingest(store, logs(*range(8)))
    assert not any(map(is_whole, made[:-1]))
    assert table(store, made[0]) == logs(0)


def test_a_log_for_each_night_through_the_command_line(tmp_path):
    file, datasets = tiny_pipeline(tmp_path, data={"path": "*.hdf5"}), []
    for night in range(12):
        write_log(tmp_path / f"night{night}.hdf5", seed=night + 1)  # night10 sorts into the middle
        datasets.append(rlpipe("ingest", file, "--json").json["path"])
    assert size(tmp_path / "runs") < 3 * size(datasets[-1])
    for night in range(3, 12):
        (tmp_path / f"night{night}.hdf5").unlink()
    again = rlpipe("ingest", file, "--json").json
    assert (again["reused"], again["path"], again["episodes"]) == (True, datasets[2], 400)


def test_what_is_in_use_or_unlike_the_newest_stays_whole(folder):
    others, unlike = ingest(folder, logs(0), "other"), ingest(folder, logs(99))
    used = ingest(folder, logs(0, 1))
    with record_run(folder, settings_named("p")):
        folder.get(used.reference)
        later = [Context().run(ingest, folder, logs(*range(nights))) for nights in (3, 4, 5)]
    assert [is_whole(each) for each in (others, unlike, used, *later)] == [1, 1, 1, 0, 1, 1]


def test_gc_keeps_what_a_needed_dataset_rests_on(folder):
    made = nightly(folder, 6)
    folder.save("p/pins/first.json", gc.Pins(artifacts=[made[0].reference]))
    assert gc.collect(folder, keep_days=-1, keep_runs=0).removed
    assert table(folder, made[0]) == logs(0)
    folder.clear("p")
    gc.collect(folder, keep_days=-1, keep_runs=0)
    assert folder.keys("_artifacts") == []


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("night", "name"), [(0, deltas.INDEX), (0, deltas.FRAMES), (2, "table")])
def test_a_damaged_difference_is_reported_and_rebuilt(folder, caplog, damage, night, name):
    made = nightly(folder, 3)
    damage(folder, key_ending(folder, f"_artifacts/{made[night].reference}", name))
    assert folder.get(made[0].reference) is None
    assert f"{made[0].reference} will not be used" in caplog.text
    assert table(folder, ingest(folder, logs(0))) == logs(0)


@pytest.mark.parametrize("changes", range(4))
def test_shrinking_that_is_cut_off_loses_nothing(folder, monkeypatch, changes):
    first, allowed = nightly(folder, 2)[0], iter(range(changes))

    def failing(change):
        def attempt(key, *content):
            if first.reference in key and next(allowed, None) is None:
                raise StoreError("the disk is gone")
            change(key, *content)

        return attempt

    for method in ("write", "delete"):
        monkeypatch.setattr(folder.backend, method, failing(getattr(folder.backend, method)))
    ingest(folder, logs(0, 1, 2))
    assert table(folder, first) == logs(0)


@given(st.lists(st.tuples(st.integers(0, 60_000), st.integers(0, 2000), st.integers(0, 3000))))
def test_any_edit_of_a_file_of_many_pieces_is_undone(tmp_path_factory, edits):
    store = open_store(str(tmp_path_factory.mktemp("store")))
    old = new = logs(0)
    for at, removed, added in edits[:5]:
        new = new[:at] + logs(at + 1)[:added] + new[at + removed :]
    versions = [build(store, str(n), files={"table": each}) for n, each in enumerate([old, new])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deltas, "_PIECE", 20_000)
        delta, frames = deltas.difference(*versions)
    store.write("frames", frames)
    out = store.backend.folder / "out"
    deltas.restore(versions[0].manifest, [(delta, store.local("frames"))], versions[1].path, out)
    assert (out / "table").read_bytes() == old
