import io
import json
import pickle
import sys
import zipfile

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from support.logs import look, read, said, steps, write_csv, write_hdf5

from rlpipe.errors import InputError

LINE = gym.spaces.Box(-np.inf, np.inf, (1,))
PAIRS = [(0, 1), (1, 2), (100, 101), (101, 102)]


def write_minari(folder, storage="hdf5", space=LINE, observe=lambda seen: seen):
    folder.mkdir(parents=True)
    store = MinariStorage.new(folder / "data", space, gym.spaces.Box(-2, 2, (1,)), None, storage)
    store.update_episodes(
        EpisodeBuffer(
            observations=observe(np.float32([[0], [1], [2]]) + 100 * number),
            actions=np.float32([[0.5], [-0.5]]),
            rewards=[1.0, 2.0],
            terminations=[False, number == 0],
            truncations=[False, number == 1],
            infos={},
        )
        for number in range(2)
    )
    return folder


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari_as_minari_writes_it(tmp_path, storage):
    found = read(write_minari(tmp_path / "log-v0", storage))
    assert found.pairs == PAIRS
    assert found["terminated"].tolist() == [0, 1, 0, 0]
    assert found["reward"].tolist() == [1, 2, 1, 2]
    assert found.summary.action_bounds == ([-2], [2])


@pytest.mark.parametrize("storage", ["hdf5", "parquet"])
def test_nested_observations_have_one_order(tmp_path, storage):
    space = gym.spaces.Dict([("z", LINE), ("a", gym.spaces.Tuple([LINE, LINE]))])
    path = write_minari(tmp_path / "log", storage, space, lambda x: {"z": x, "a": (x + 10, x + 20)})
    found = read(path)
    assert [part.path for part in found.dataset.spaces.observation.parts] == [
        ("a", 0),
        ("a", 1),
        ("z",),
    ]
    assert found["observation"][1].tolist() == [11, 21, 1]


class Keyed(gym.Env):
    observation_space = gym.spaces.Dict({"position": LINE, "speed": LINE})
    action_space = gym.spaces.Box(-2, 2, (1,))


def test_a_logs_keys_are_put_in_the_environments_order(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Keyed-v0", gym.envs.registration.EnvSpec("Keyed-v0", Keyed))
    rows = [{"obs": {"speed": -n, "position": n}, "action": 0.5, "reward": 1} for n in (1, 2, 3)]
    path = write_csv(tmp_path / "log.jsonl", *map(json.dumps, rows))
    assert read(path, "Keyed-v0")["observation"].tolist() == [[1, -1], [2, -2]]
    path.write_text(path.read_text().replace("speed", "pace"))
    with pytest.raises(InputError, match="lacks 'speed'"):
        read(path, "Keyed-v0")


def test_minari_by_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    write_minari(tmp_path / "team/line-v0")
    assert look("team/line-v0").episodes == 2
    with pytest.raises(InputError, match=f"nor is it a Minari dataset in {tmp_path}"):
        look("team/line-v1")


def as_minari_04(folder):
    metadata = json.loads((folder / "data/metadata.json").read_text())
    (folder / "data/metadata.json").unlink()
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file.attrs.update({key: metadata[key] for key in ("observation_space", "action_space")})
        file.attrs["env_spec"] = json.dumps({"id": "trap:Line-v0", "entry_point": "trap:make"})
        rewards = file["episode_0"].pop("rewards")[:]
        file["episode_0/rewards"] = rewards[:, None]
        with h5py.File(folder / "data/additional_data_0.hdf5", "w") as other:
            file.copy("episode_1", other)
        del file["episode_1"]
        file["episode_1"] = h5py.ExternalLink("additional_data_0.hdf5", "episode_1")
    return folder


def test_minari_04_with_a_link_inside_its_folder_and_no_import(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    found = read(as_minari_04(write_minari(tmp_path / "log")))
    assert (found.pairs, found.summary.env) == (PAIRS, "trap:Line-v0")
    assert "trap" not in sys.modules


def test_a_minari_episode_without_its_final_observation_is_named(tmp_path):
    with h5py.File(write_minari(tmp_path / "log") / "data/main_data.hdf5", "a") as file:
        file["episode_1/observations"] = file["episode_1"].pop("observations")[:-1]
    with pytest.raises(InputError, match="episode 1: observations has 2 rows, where 3"):
        look(tmp_path / "log")


def test_a_minari_link_may_not_leave_its_folder(tmp_path):
    write_minari(tmp_path / "other")
    with h5py.File(write_minari(tmp_path / "log") / "data/main_data.hdf5", "a") as file:
        file["episode_2"] = h5py.ExternalLink("../../other/data/main_data.hdf5", "episode_0")
    with pytest.raises(InputError, match="never read"):
        look(tmp_path / "log")


@pytest.mark.parametrize("trick", ["link", "soft link", "storage", "virtual"])
def test_hdf5_cannot_reach_into_other_files(tmp_path, trick):
    other = str(write_hdf5(tmp_path / "other.h5", values=np.ones(6)))
    with h5py.File(write_hdf5(tmp_path / "log.h5", **steps(rewards=None)), "a") as file:
        if trick == "link":
            file["rewards"] = h5py.ExternalLink(other, "values")
        elif trick == "soft link":
            file["door"] = h5py.ExternalLink(other, "/")
            file["rewards"] = h5py.SoftLink("/door/values")
        elif trick == "storage":
            file.create_dataset("rewards", (6,), "u1", external=[(other, 0, 6)])
        else:
            layout = h5py.VirtualLayout((6,), float)
            layout[:] = h5py.VirtualSource(other, "values", (6,))
            file.create_virtual_dataset("rewards", layout)
    with pytest.raises(InputError, match="never read"):
        look(tmp_path / "log.h5")


@pytest.mark.parametrize(("rows", "message"), [(10**11, "max_gigabytes"), (1000, "not all")])
def test_arrays_that_are_only_declared_are_refused(tmp_path, rows, message):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(name, (rows,), "f4", chunks=(100,))
    with pytest.raises(InputError, match=message):
        look(tmp_path / "log.h5")


def test_an_npz_header_past_the_limit_is_refused(tmp_path):
    header = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": (10**12, 3)}
    np.lib.format.write_array_header_1_0(header, description)
    with zipfile.ZipFile(tmp_path / "log.npz", "w") as file:
        for name in ("obs", "actions"):
            file.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(InputError, match="max_gigabytes"):
        look(tmp_path / "log.npz")


@pytest.mark.parametrize("suffix", ["parquet", "csv.gz", "h5"])
def test_the_size_limit_is_adjustable(tmp_path, suffix):
    path, arrays = tmp_path / f"log.{suffix}", steps((3000,))
    frame = pd.DataFrame({name: values.ravel() for name, values in arrays.items()})
    writers = {"parquet": frame.to_parquet, "csv.gz": frame.to_csv}
    writers.get(suffix, lambda path: write_hdf5(path, **arrays))(path)
    with pytest.raises(InputError, match=r"limit is 1e-05 GB"):
        look(path, max_gigabytes=1e-5)
    assert look(path, max_gigabytes=1e-3).transitions == 2999


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_pickles_are_never_loaded(tmp_path):
    trap = Touches(tmp_path / "ran")
    (tmp_path / "log.pkl").write_bytes(pickle.dumps(trap))
    np.savez(tmp_path / "used.npz", **steps(observations=np.array([trap] * 6)))
    np.savez(tmp_path / "spare.npz", **steps(infos=np.array([trap] * 6)))
    for name in ("log.pkl", "used.npz"):
        with pytest.raises(InputError, match="pickle"):
            look(tmp_path / name)
    assert look(tmp_path / "spare.npz").transitions == 4
    assert not trap.path.exists()


def test_d3rlpy_2(tmp_path):
    arrays = {"num_episodes": 2, "version": "2.1", "columns": ["observations", "actions"]}
    for number in range(2):
        seen = np.float32([[0], [1], [2]]) + 100 * number
        arrays |= {
            f"observations_{number}_0": seen,
            f"observations_{number}_1": -seen,
            f"actions_{number}": [[0], [1], [1]],
            f"rewards_{number}": [[1.0], [2.0], [3.0]],
            f"terminated_{number}": number == 0,
        }
    found = read(write_hdf5(tmp_path / "log.h5", **arrays))
    assert found["observation"].tolist() == [[0, 0], [1, -1], [2, -2], [100, -100], [101, -101]]
    assert found["terminated"].tolist() == [0, 0, 1, 0, 0]
    assert found.summary.action == "discrete:2"


def test_d3rlpy_1_0_has_rewards_and_terminals_one_row_late(tmp_path):
    arrays = steps(terminal=[0], timeouts=None, rewards=[0.0, 1, 2, 0, 3, 4])
    ends = {"episode_terminals": [0, 0, 1, 0, 0, 1], "discrete_action": False}
    found = read(write_hdf5(tmp_path / "log.h5", **arrays, **ends))
    assert found.pairs == PAIRS
    assert found["reward"].tolist() == [1, 2, 3, 4]
    assert found["terminated"].tolist() == [0, 1, 0, 0]


def rllib_batch(seen, **changes):
    return {
        "type": "SampleBatch",
        "eps_id": [value // 100 for value in seen],
        "obs": [[value] for value in seen],
        "new_obs": [[value + 1] for value in seen],
        "actions": [[0.5]] * len(seen),
        "rewards": [1.0] * len(seen),
        "terminateds": [value == 1 for value in seen],
        "truncateds": [value == 101 for value in seen],
    } | changes


def test_rllib_episodes_span_and_share_lines(tmp_path):
    alone = {"type": "MultiAgentBatch", "policy_batches": {"default": rllib_batch([101])}}
    lines = [rllib_batch([0]), rllib_batch([100, 1]), alone]
    found = read(write_csv(tmp_path / "log.json", *map(json.dumps, lines)))
    assert found.pairs == PAIRS
    assert found["terminated"].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (rllib_batch([0, 1], rewards=[1.0]), "line 1: rewards has 1 rows, where 2"),
        (rllib_batch([0, 1], obs="BCJNGGhAjg"), "pickle"),
        ({"type": "MultiAgentBatch", "policy_batches": {"a": {}, "b": {}}}, "several policies"),
    ],
)
def test_rllib_batches_that_cannot_be_used(tmp_path, batch, message):
    with pytest.raises(InputError, match=message):
        look(write_csv(tmp_path / "log.json", json.dumps(batch)))


def test_parquet_maps_and_categories(tmp_path):
    states = [[(10, 1.0), (2, -1.0)], [(2, -2.0), (10, 2.0)], [(2, -3.0), (10, 3.0)]]
    table = pa.table(
        {
            "mdp_id": pa.array(["a"] * 3).dictionary_encode(),
            "state_features": pa.array(states, pa.map_(pa.int64(), pa.float64())),
            "action": [0.5, 0.25, 0.0],
            "reward": [1, 2, 3],
        }
    )
    pq.write_table(table, tmp_path / "log")
    assert read(tmp_path / "log")["observation"].tolist() == [[-1, 1], [-2, 2]]


@pytest.mark.parametrize("suffix", ["h5", "npz", "parquet", "csv.gz", "csv.bz2", "jsonl"])
def test_a_file_that_is_cut_short_is_refused_by_name(tmp_path, suffix):
    path, arrays = tmp_path / f"log.{suffix}", steps((200,))
    frame = pd.DataFrame({name: values.ravel() for name, values in arrays.items()})
    {
        "h5": lambda path: write_hdf5(path, **arrays),
        "npz": lambda path: np.savez(path, **arrays),
        "parquet": frame.to_parquet,
        "jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
    }.get(suffix, frame.to_csv)(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=rf"log\.{suffix}: .*(cut short|not JSON)"):
        look(path)


def test_formats_merge_and_other_files_are_passed_over(tmp_path):
    write_minari(tmp_path / "logs/a-v0")
    write_hdf5(tmp_path / "logs/b.csv", **steps(start=2))
    write_csv(tmp_path / "logs/c.h5", "obs,action,reward", "400,.5,1", "401,.5,1")
    (tmp_path / "logs/notes.txt").write_text("Recorded on Monday.")
    (tmp_path / "logs/d.csv.part").write_text("obs,act")
    found = read(tmp_path / "logs")
    assert found["observation"].tolist() == [0, 1, 100, 101, 200, 201, 300, 301, 400]
    assert said(found.summary, "not-a-log").count("Passed over") == 1


@pytest.mark.parametrize(("header", "doubt"), [("obs_speed,obs_position", 0), ("obs_1,obs_0", 1)])
def test_columns_find_the_environments_keys(tmp_path, monkeypatch, header, doubt):
    monkeypatch.setitem(gym.registry, "Keyed-v0", gym.envs.registration.EnvSpec("Keyed-v0", Keyed))
    path = write_csv(tmp_path / "log.csv", f"{header},action,reward", "-1,1,.5,1", "-2,2,.5,1")
    found = read(path, "Keyed-v0")
    assert found["observation"].tolist() == [[1, -1]]
    assert bool(found.said("observation-order")) == doubt


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minaris_masks_are_kept(tmp_path, storage):
    masks = np.int8([[1, 1, 0], [0, 1, 1], [1, 0, 1]])
    store = MinariStorage.new(tmp_path / "data", LINE, gym.spaces.Discrete(3), None, storage)
    episode = EpisodeBuffer(
        observations=np.float32([[0], [1], [2]]),
        actions=np.array([0, 1]),
        rewards=[1.0, 1.0],
        terminations=[False, False],
        truncations=[False, True],
        infos={"action_mask": masks, "other": np.arange(3)},
    )
    store.update_episodes([episode])
    found = read(tmp_path / "data")
    assert (found["mask"].tolist(), found["next_mask"].tolist()) == (
        masks[:2].tolist(),
        masks[1:].tolist(),
    )
    assert "never tries 1 action of 3: 2" in found.said("untried-actions")


def test_a_formula_that_no_log_can_use_is_refused(tmp_path):
    write_minari(tmp_path / "a-v0")
    with pytest.raises(InputError, match=r"data\.reward does not fit this log"):
        look(tmp_path / "a-v0", reward="observations[0]")
