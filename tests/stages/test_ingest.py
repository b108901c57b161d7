import os
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.logs import look, quarter_hours, steps, write_csv, write_hdf5
from support.s3 import bucket, s3_server  # noqa: F401

from rlpipe.config.load import load_pipeline
from rlpipe.data.dataset import Dataset
from rlpipe.data.rolling import new_episodes
from rlpipe.errors import InputError, LogChangedError, NoLogsError
from rlpipe.ingest import cache, readers
from rlpipe.pipeline import run_of
from rlpipe.stages.ingest import ingest, recipe
from rlpipe.store.remote import file_system
from rlpipe.store.superseded import shrink_superseded


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.setenv("RLPIPE_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "project/logs").mkdir(parents=True)
    (folder.parent / "pipeline.yaml").write_text("name: a\ndata: {path: logs, settle_seconds: 0}")
    write_hdf5(folder / "1.h5", **steps())
    return folder


def run(logs, *overrides):
    return run_of(load_pipeline(logs.parent, overrides))


def spy(monkeypatch, module, name, then=lambda path: None):
    seen, original = [], getattr(module, name)

    def watched(path, *arguments):
        result = original(path, *arguments)
        seen.append(path.name)
        then(path)
        return result

    monkeypatch.setattr(module, name, watched)
    return seen


def test_identity_goes_by_content_and_by_the_settings_that_matter(logs, tmp_path):
    first = ingest(run(logs))
    assert sorted(first.artifact.manifest.files) == ["dataset.json", "episodes.npy", "table.f32"]
    moved = shutil.move(logs.parent, tmp_path / "moved") / "logs"
    (moved / "1.h5").rename(moved / "renamed")
    again = ingest(run(moved, "seed=3", "data.max_gigabytes=1"))
    assert (first.reused, again.reused, again.findings) == (False, True, first.findings)
    assert not ingest(run(moved, "data.action_bounds=[-1, 1]")).reused


def test_an_edit_that_keeps_the_size_and_the_date_is_seen(logs):
    time.sleep(0.05)
    before, status = recipe(run(logs)), (logs / "1.h5").stat()
    write_hdf5(logs / "1.h5", **steps(start=1))
    os.utime(logs / "1.h5", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (logs / "1.h5").stat().st_size == status.st_size
    assert recipe(run(logs)).identity != before.identity


def test_old_files_are_not_read_again(logs, monkeypatch, tmp_path):
    write_csv(logs / "2.csv", "episode,step,obs,action,reward", "7,0,700,.5,1", "7,1,701,.5,1")
    time.sleep(0.05)
    ingest(run(logs))
    write_csv(logs / "3.csv", "episode,step,obs,action,reward", "7,2,702,.5,1")
    hashed, decoded = spy(monkeypatch, cache, "checksum"), spy(monkeypatch, readers, "read")
    grown = ingest(run(logs))
    assert decoded == [name for name in hashed if "records" not in name] == ["3.csv"]
    assert (grown.episodes, grown.transitions) == (3, 6)
    for records in (tmp_path / "cache").rglob("records"):
        records.write_bytes(bytes(records.stat().st_size))
    afresh = ingest(run(logs, "store=other"))
    assert afresh.artifact.content == grown.artifact.content


def test_a_cache_that_cannot_be_written_is_done_without(logs, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert ingest(run(logs)).transitions == 4


@pytest.mark.parametrize(("module", "name"), [(cache, "checksum"), (readers, "read")])
def test_a_log_that_changes_while_it_is_read_is_noticed(logs, monkeypatch, module, name):
    with monkeypatch.context() as patch:
        spy(patch, module, name, then=lambda path: write_hdf5(path, **steps((4, 4, 4))))
        with pytest.raises(LogChangedError, match=r"1\.h5"):
            ingest(run(logs))
    assert ingest(run(logs)).episodes == 3


def test_files_that_are_being_written_are_left_for_later(logs):
    whole = write_hdf5(logs / "2.h5", **steps(start=2)).read_bytes()
    (logs / "2.h5").write_bytes(whole[:-50])
    with (logs / "3.csv").open("w") as paused:
        print("obs,action,reward\n1,.5,1\n2,.5,1", file=paused, flush=True)
        result = ingest(run(logs), settled_only=True)
    expected = ["logs/2.h5", "logs/3.csv"] if sys.platform == "linux" else ["logs/2.h5"]
    assert sorted(result.left_out) == expected
    os.utime(logs / "2.h5", (0, 0))
    with pytest.raises(InputError, match=r"2\.h5: .*cut short"):
        ingest(run(logs), settled_only=True)
    (logs / "2.h5").write_bytes(whole)
    assert ingest(run(logs), settled_only=True).episodes == 5


def test_a_file_that_keeps_growing_is_not_settled(logs):
    stop = threading.Event()

    def grow():
        while not stop.wait(0.01):
            with (logs / "1.h5").open("ab") as file:
                file.write(b"\0")

    (writer := threading.Thread(target=grow)).start()
    try:
        with pytest.raises(NoLogsError, match="still being written"):
            ingest(run(logs, "data.settle_seconds=2"), settled_only=True)
    finally:
        stop.set()
        writer.join()


def test_the_window_goes_by_file_dates_and_spares_experience(logs):
    frames = ingest(run(logs)).artifact.path
    write_hdf5(logs / "2.h5", **steps(start=5))
    os.utime(logs / "1.h5", (1e9, 1e9))
    os.utime(logs / "2.h5", (1e9 + 3 * 86400,) * 2)
    assert ingest(run(logs, "data.window.days=4")).episodes == 4
    assert ingest(run(logs, "data.window.days=2")).episodes == 2
    joined = ingest(run(logs, "data.window.episodes=1"), experience=[frames])
    assert Dataset(joined.artifact.path).table[::2, 0].tolist() == [600, 0, 100]


def test_the_store_is_not_taken_for_a_log(logs):
    first = ingest(run(logs, "data.path=."))
    assert ingest(run(logs, "data.path=.")).path == first.path


def test_no_log_is_an_input_error(logs):
    for path in ("missing.h5", "logs/*.csv"):
        with pytest.raises(NoLogsError, match=r"project/(missing|logs)"):
            ingest(run(logs, f"data.path={path}"))


def test_a_reused_ingest_imports_nothing_heavy(logs):
    ingest(run(logs))
    script = (
        "import sys; from rlpipe.config.load import load_pipeline as load;"
        "from rlpipe.pipeline import run_of; from rlpipe.stages.ingest import ingest;"
        f"print(ingest(run_of(load({str(logs.parent)!r}))).reused,"
        "{'torch', 'pandas', 'pyarrow', 'h5py', 'minari'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"


def test_logs_in_a_bucket(logs, bucket):  # noqa: F811
    files, folder = file_system(bucket)
    in_bucket = run(logs, f"data.path={bucket}/logs/*.h5")
    with pytest.raises(NoLogsError):
        ingest(in_bucket)
    files.put_file(str(logs / "1.h5"), f"{folder}/logs/1.h5")
    local = ingest(run(logs))
    assert ingest(in_bucket).path == local.path
    files.put_file(str(write_hdf5(logs / "2.h5", **steps(start=2))), f"{folder}/logs/2.h5")
    assert ingest(in_bucket).episodes == 4


def test_only_the_latest_copy_of_a_growing_file_stays_in_the_cache(logs, tmp_path):
    for night in range(2, 6):
        write_csv(logs / "2.csv", "obs,action,reward", *(f"{n},.5,1" for n in range(night)))
        assert ingest(run(logs)).transitions == 3 + night
    assert len(list((tmp_path / "cache").rglob("records"))) == 2


@pytest.mark.parametrize("length", [None, 20])
def test_a_rolling_export_keeps_its_episodes_and_what_is_held_out(logs, length):
    (logs / "1.h5").unlink()
    plant = ["data.columns={observation: temp, action: valve}", "data.reward=-temp"]
    plant += [f"data.episode_length={length}"] if length else []

    def night(first, stop):
        lines = quarter_hours(n for n in range(first, stop) if n != 250)
        write_csv(logs / "1.csv", "timestamp,temp,valve", *lines)
        return Dataset(ingest(run(logs, *plant)).artifact.path)

    def keys(dataset):
        each = np.repeat(dataset.episodes["key"], dataset.episodes["length"])
        return dict(zip(dataset.table[:, 0].tolist(), each.tolist(), strict=True))

    earlier = night(0, 400)
    for first, stop, grown in [(33, 400, 0), (47, 400, 0), (260, 450, 1), (275, 507, 1)]:
        later = night(first, stop)
        kept = {row: key for row, key in keys(earlier).items() if row >= first}
        assert kept.items() <= keys(later).items()
        assert new_episodes(later, earlier).any() == grown
        assert not length or set(later.episodes["length"][1:-1]) <= {20, 9}
        earlier = later


def test_only_the_rows_that_were_added_are_new(logs):
    (logs / "1.h5").unlink()
    plant = run(logs, "data.columns={observation: temp, action: valve}", "data.reward=-temp")

    def dataset(rows):
        write_csv(logs / "1.csv", "timestamp,temp,valve", *quarter_hours(range(rows)))
        return ingest(plant).artifact.path

    earlier = dataset(400)
    assert plant.kind.new_transitions(dataset(410), earlier) == 10


def test_episodes_that_are_alike_are_new_once(logs):
    earlier = ingest(run(logs)).artifact.path
    episode = steps([5], start=7)
    write_hdf5(logs / "2.h5", **{k: np.concatenate([v, v, v]) for k, v in episode.items()})
    assert run(logs).kind.new_transitions(ingest(run(logs)).artifact.path, earlier) == 4


def test_a_dataset_that_the_store_has_shrunk_can_still_be_named_as_a_log(logs):
    made = []
    for night in range(3):
        write_hdf5(logs / f"{night}.h5", **steps([4000], start=100 * night))
        made.append(ingest(run(logs)))
    shrink_superseded(run(logs).store, made[-1].artifact, ())
    assert not (made[0].artifact.path / "table.f32").exists()
    assert look(made[0].artifact.path).transitions == made[0].transitions
