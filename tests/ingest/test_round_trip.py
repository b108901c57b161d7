import json

import minari
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.logs import look, read, steps

from rlpipe.data.dataset import Dataset, Layout, write_dataset
from rlpipe.data.saving import save_log
from rlpipe.data.writers import WRITERS, write_log
from rlpipe.errors import InputError
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationPart, ObservationSpec, Spaces
from rlpipe.store.documents import checksum

OBSERVATIONS = [
    ObservationSpec.vector(1),
    ObservationSpec.vector(12),
    ObservationSpec(
        parts=(
            ObservationPart(path=("arm", 0), shape=(2, 2)),
            ObservationPart(path=("arm", 1), shape=(1,)),
            ObservationPart(path=("goal",), shape=(3,)),
        )
    ),
]
ACTIONS = [
    Action.box((-2,), (2,)),
    Action.box((0,) * 11, (100,) * 11),
    Action.choice(3),
]
EPISODES = st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=4)


def random_dataset(folder, spaces, episodes, seed):
    random, action, rows = np.random.default_rng(seed), spaces.action, []
    for length, terminal in episodes:
        shape = (length + 1, spaces.observation.size)
        seen = random.normal(size=shape) * 10.0 ** random.integers(-6, 7, shape)
        if action.kind == "discrete":
            actions = random.integers(action.size, size=(length, 1))
        else:
            actions = random.uniform(action.low, action.high, (length, action.size))
        last = np.arange(length) == length - 1
        columns = [seen[:-1], seen[1:], actions, random.normal(size=length), last & terminal, last]
        rows.append(np.column_stack(columns))
    write_dataset(folder, spaces, np.concatenate(rows, dtype=np.float32))
    return Dataset(folder)


@pytest.mark.parametrize("suffix", WRITERS)
@settings(max_examples=15)
@given(st.sampled_from(OBSERVATIONS), st.sampled_from(ACTIONS), EPISODES, st.integers(0, 2**32))
def test_every_written_format_reads_back(tmp_path_factory, suffix, seen, action, episodes, seed):
    folder = tmp_path_factory.mktemp("log")
    written = random_dataset(folder / "d", Spaces(observation=seen, action=action), episodes, seed)
    write_log(written, folder / f"log{suffix}")
    found = read(folder / f"log{suffix}", action_kind=action.kind)
    np.testing.assert_array_equal(found.dataset.table, written.table)
    np.testing.assert_array_equal(found.dataset.episodes, written.episodes)


@pytest.mark.parametrize("suffix", WRITERS)
def test_masks_are_written_too(tmp_path, suffix):
    spaces = Spaces(observation=OBSERVATIONS[0], action=ACTIONS[2])
    table = np.float32([[0, 1, 2, 5, 0, 0, 0, 1, 1, 1, 1, 0], [1, 2, 0, 5, 0, 1, 1, 1, 0, 0, 0, 1]])
    assert table.shape[1] == Layout.of(spaces, masked=True).width
    write_dataset(tmp_path / "d", spaces, table)
    write_log(Dataset(tmp_path / "d"), tmp_path / f"log{suffix}")
    np.testing.assert_array_equal(read(tmp_path / f"log{suffix}").dataset.table, table)


def test_minari_itself_loads_what_is_written(tmp_path, monkeypatch):
    spaces = Spaces(observation=OBSERVATIONS[2], action=ACTIONS[0])
    written = random_dataset(tmp_path / "d", spaces, [(3, True), (2, False)], seed=0)
    write_log(written, tmp_path / "arm-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    first, second = loaded = minari.load_dataset("arm-v0")
    assert loaded.total_steps == 5
    assert first.observations["arm"][0].shape == (4, 2, 2)
    np.testing.assert_array_equal(first.observations["goal"][:3], written.table[:3, 5:8])
    assert first.terminations.tolist() == [False, False, True]
    assert (second.terminations.any(), second.truncations.tolist()) == (False, [False, True])


def test_a_dataset_folder_is_a_log_whose_flags_and_actions_stand(tmp_path):
    spaces = Spaces(observation=OBSERVATIONS[1], action=ACTIONS[0])
    written = random_dataset(tmp_path / "artifact/frames", spaces, [(3, True)] * 3, seed=0)
    table = tmp_path / "artifact/frames/table.f32"
    manifest = {"files": {"frames/table.f32": checksum(table)}}
    (tmp_path / "artifact/manifest.json").write_text(json.dumps(manifest))
    for path in ("artifact", "artifact/frames"):
        found = read(tmp_path / path, normalized_actions=True, ends="never")
        np.testing.assert_array_equal(found.dataset.table, written.table)
    table.write_bytes(table.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"frames/table\.f32 is damaged"):
        look(tmp_path / "artifact")


def test_a_newer_dataset_is_refused(tmp_path):
    random_dataset(tmp_path, Spaces(observation=OBSERVATIONS[0], action=ACTIONS[0]), [(2, True)], 0)
    file = tmp_path / "dataset.json"
    file.write_text(file.read_text().replace('"format":3', '"format":99'))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        look(tmp_path)


def test_arrays_from_python(tmp_path):
    seen = steps()["observations"]
    found = read(save_log(tmp_path / "log.parquet", steps(observations={"x": seen, "v": -seen})))
    assert found["observation"].tolist() == [[0, 0], [1, -1], [100, -100], [101, -101]]
    with pytest.raises(InputError, match="rewards has 5 rows, where 6"):
        save_log(tmp_path / "log.parquet", steps(rewards=np.zeros(5)))


def test_a_data_frame_from_python_with_times_as_its_index(tmp_path):
    times = pd.to_datetime(["2025-01-01 00:02", "2025-01-01 00:00", "2025-01-01 00:01"])
    frame = pd.DataFrame({"temp": [22, 20, 21], "valve": [0.5, 0.25, 0.75]}, index=times)
    columns = {"observation": "temp", "action": "valve"}
    found = read(save_log(tmp_path / "log.parquet", frame), columns=columns, reward="next(temp)")
    assert (found.pairs, found["reward"].tolist()) == ([(20, 21), (21, 22)], [21, 22])
