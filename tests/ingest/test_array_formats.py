"""The logs of robot tools and laboratory rigs."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import torch
from support.logs import look, read, said, steps, successive, write_csv, write_hdf5
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rlpipe import save_log
from rlpipe.errors import InputError

LENGTHS = (5, 6, 7)


def frames(episode, flag="next.done"):
    rows = np.arange(LENGTHS[episode])
    return {
        "observation.state": [[100.0 * episode + n] for n in rows],
        "action": [[0.5, -0.5]] * len(rows),
        "episode_index": np.full(len(rows), episode),
        "frame_index": rows,
        "timestamp": np.float32(rows / 30),
        "next.reward": np.float32(rows == rows[-1]),
        flag: rows == rows[-1],
    }


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_lerobot_folder_is_one_dataset(tmp_path, version):
    root, camera = tmp_path / "robot", "observation.images.top"
    tables = [
        pa.table(frames(n) | {camera: [{"bytes": b"x", "path": "a"}] * size})
        for n, size in enumerate(LENGTHS)
    ]
    for folder in ("data/chunk-000", "meta/episodes", "videos"):
        (root / folder).mkdir(parents=True)
    for n, table in enumerate(tables if version == "v2.1" else [pa.concat_tables(tables)]):
        pq.write_table(table, root / f"data/chunk-000/file-{n:03}.parquet")
    pq.write_table(pa.table({"episode_index": [0]}), root / "meta/episodes/file-000.parquet")
    info = {
        "codebase_version": version,
        "total_frames": 18,
        "features": {camera: {"dtype": "image"}},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    found = read(root)
    assert (len(found.pairs), found["terminated"].sum(), found["reward"].sum()) == (18, 3, 3)
    assert (found.summary.kept_return, found.said("not-a-log")) == (1, "")
    assert camera in found.said("images-left-out")


def test_rewards_do_not_vanish_with_an_end_flag_of_an_unknown_name(tmp_path):
    path = tmp_path / "log.parquet"
    pq.write_table(pa.concat_tables(pa.table(frames(n, "fertig")) for n in range(3)), path)
    assert read(path)["reward"].sum() == 3
    summary = look(path, columns={"done": []})
    assert (summary.mean_return, summary.kept_return) == (1, 0)
    with pytest.raises(InputError, match=r"100% of the reward.*'fertig'"):
        read(path, columns={"done": []})
    assert read(path, columns={"terminated": "fertig"}).summary.kept_return == 1


def demonstrations(path, parent="data", name="demo_{}", **changes):
    with h5py.File(path, "w") as file:
        file["mask/train"] = [b"demo_0"]
        for n in (10, 2, 0):
            seen = 100.0 * n + np.arange(5)[:, None]
            arrays = {
                "obs/position": seen[:-1],
                "obs/gripper": -seen[:-1],
                "next_obs/position": seen[1:],
                "next_obs/gripper": -seen[1:],
                "states": np.zeros((4, 9)),
                "actions": np.full((4, 2), 0.5),
                "rewards": [0.0, 0, 1, 1],
                "dones": [0, 0, 1, 1],
            }
            for key, values in arrays.items():
                if key.split("/")[0] not in changes:
                    file[f"{parent}/{name.format(n)}/{key}"] = values
            for key, make in changes.items():
                if make:
                    file[f"{parent}/{name.format(n)}/{key}"] = make(seen)
    return path


EPISODES = successive(range(5), range(200, 205), range(1000, 1005))


def test_robomimics_groups_are_episodes(tmp_path):
    path = demonstrations(tmp_path / "log.hdf5")
    found = read(path, ends="logged")
    assert found["observation"].tolist() == [[-seen, seen] for seen, _ in EPISODES]
    assert found["terminated"].tolist() == [0, 0, 0, 1] * 3
    assert (found.summary.episodes, found.summary.mean_return) == (3, 2)
    for name in ("position", "obs/position"):
        found = read(path, columns={"observation": name}, reward="obs.gripper")
        assert (found.pairs, found["reward"].tolist()) == (EPISODES, [-a for a, _ in EPISODES])


@pytest.mark.parametrize(("parent", "name"), [("", "traj_{}"), ("", "episode_{}"), ("runs", "{}")])
@pytest.mark.parametrize("reward", [None, "next(obs)"])
def test_a_group_may_hold_its_final_observation(tmp_path, parent, name, reward):
    path = demonstrations(tmp_path / "log.h5", parent, name, obs=lambda seen: seen, next_obs=None)
    found = read(path, reward=reward)
    assert found.pairs == EPISODES
    assert found["reward"].tolist() == ([b for _, b in EPISODES] if reward else [0, 0, 1, 1] * 3)


@pytest.mark.parametrize("suffix", ["npz", "h5"])
@pytest.mark.parametrize("rewards", [None, np.ones(8)])
def test_arrays_take_their_reward_from_the_formula(tmp_path, suffix, rewards):
    arrays = steps((4, 4), (0, 1), rewards=rewards, timeouts=None, qpos=np.eye(8, 2) + 7)
    path = tmp_path / f"log.{suffix}"
    np.savez(path, **arrays) if suffix == "npz" else write_hdf5(path, **arrays)
    found = read(path, reward="next(observations[0]) + qpos[1]")
    assert found.pairs == successive(range(4), range(100, 104))
    assert found["reward"].tolist() == [8, 10, 10, 108, 109, 110]
    assert (found.summary.episodes, found.summary.terminals) == (2, 0)


def test_imitations_demonstrations_take_it_too(tmp_path):
    seen, path = np.float32([0, 1, 2, 100, 101, 102, 103])[:, None], tmp_path / "log.npz"
    np.savez(path, obs=seen, acts=np.full((5, 1), 0.5), indices=[2], terminal=[True, False])
    found = read(path, reward="next(obs)")
    assert found.pairs == successive(range(3), range(100, 104))
    assert found["terminated"].tolist() == [0, 1, 0, 0, 0]


def test_settings_for_a_folders_tables_leave_its_whole_arrays_alone(tmp_path):
    write_hdf5(tmp_path / "a.h5", **steps())
    write_csv(tmp_path / "b.csv", "temp,valve", "7,.5", "8,.5")
    found = read(
        tmp_path / "*.*", columns={"observation": "temp", "action": "valve"}, reward="temp"
    )
    assert found.pairs == successive(range(3), range(100, 103), (7, 8))


def save_7_3(path, variables):
    """As MATLAB does: behind a header of 512 bytes, and with the dimensions reversed."""

    def write(group, tree):
        for name, value in tree.items():
            if isinstance(value, dict):
                write(group.create_group(name), value)
            else:
                text = isinstance(value, str)
                group[name] = np.atleast_2d(np.uint16(list(map(ord, value))) if text else value).T
                group[name].attrs["MATLAB_class"] = np.bytes_("char" if text else "double")

    with h5py.File(path, "w", userblock_size=512) as file:
        write(file, variables)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


SAVES = {
    "5": scipy.io.savemat,
    "7": lambda *given: scipy.io.savemat(*given, do_compression=True, oned_as="column"),
    "7.3": save_7_3,
}
RIG = {"t": np.arange(9) / 10, "temp": np.arange(9.0), "valve": np.arange(9) + 0.5}
MATRIX = np.array(list(RIG.values()))


@pytest.mark.parametrize("version", SAVES)
@pytest.mark.parametrize(
    ("variables", "names"),
    [
        (RIG | {"Ts": 0.1, "note": "the rig, on Monday", "gains": np.eye(2)}, list(RIG)),
        (RIG | {"spectrum": np.arange(512.0)}, list(RIG)),
        ({"log": RIG}, list(RIG)),
        ({"log": RIG, "Ts": 0.1}, [f"log.{name}" for name in RIG]),
        ({"data": MATRIX}, ["data[0]", "data[1]", "data[2]"]),
        ({"data": MATRIX.T}, ["data[0]", "data[1]", "data[2]"]),
    ],
)
def test_matlabs_files(tmp_path, version, variables, names):
    SAVES[version](path := tmp_path / "log.mat", variables)
    columns = dict(zip(("time", "observation", "action"), names, strict=True))
    found = read(path, columns=columns, reward=f"-next({names[1]})")
    assert (found.pairs, found.summary.period) == (successive(range(9)), 0.1)
    assert found["action"].tolist() == RIG["valve"][:-1].tolist()


def test_matlab_4_struct_arrays_simulinks_signals_and_serial_dates(tmp_path):
    path, plant = tmp_path / "log.mat", {"observation": "temp", "action": "valve"}
    scipy.io.savemat(path, RIG | {"time": 739_751 + np.arange(9) / 1440}, format="4")
    assert look(path, columns=plant, reward="temp").period == 60
    signals = np.array(
        [(RIG[name], name) for name in plant.values()], [("values", "O"), ("label", "O")]
    )
    scipy.io.savemat(path, {"scope": {"time": RIG["t"], "signals": signals}})
    assert read(path, columns=plant, reward="temp").pairs == successive(range(9))
    runs = np.array(
        [(RIG["temp"] + n, RIG["valve"]) for n in (0, 100)], [("temp", "O"), ("valve", "O")]
    )
    scipy.io.savemat(path, {"runs": runs})
    assert read(path, columns=plant, reward="temp").pairs == successive(range(9), range(100, 109))


def test_a_matlab_object_or_damage_is_named(tmp_path):
    save_7_3(path := tmp_path / "log.mat", {"results": np.ones(6)})
    with h5py.File(path, "r+") as file:
        file["results"].attrs["MATLAB_object_decode"] = 3
    with pytest.raises(InputError, match=r"'results' is an object.*writetable"):
        look(path)
    SAVES["7"](path, RIG)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cut short or damaged"):
        look(path)


def rollout(first=0, length=12, discrete=False):
    """Episodes of four steps, of which the odd ones end truly."""
    step = torch.arange(first, first + length)[:, None]
    seen, done = (100 * (step // 4) + step % 4).float(), step % 4 == 3
    terminated = done & (step // 4 % 2 == 1)
    flags = {"done": done, "terminated": terminated, "truncated": done & ~terminated}
    action = torch.eye(3).long()[step[:, 0] % 3] if discrete else seen / 1000
    after = {"observation": seen + 1, "reward": seen / 10} | flags
    before = {name: torch.zeros_like(done) for name in flags}
    return TensorDict({"observation": seen, "action": action, "next": after} | before, [length])


def dumped(folder, size, *batches, ndim=1):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(size, ndim=ndim))
    for batch in batches:
        buffer.extend(batch)
    buffer.dumps(folder / "buffer")
    return folder / "buffer"


def episodes(*numbers):
    return successive(*(range(100 * n, 100 * n + 5) for n in numbers))


def test_torchrls_replay_buffer_gives_its_filled_rows(tmp_path):
    found = read(dumped(tmp_path, 20, rollout(discrete=True)))
    assert (found.pairs, found.summary.episodes) == (episodes(0, 1, 2), 3)
    assert np.flatnonzero(found["terminated"]).tolist() == [7]
    assert (found.summary.action, found["action"].tolist()) == ("discrete:3", [0, 1, 2] * 4)


def test_a_full_buffer_starts_at_its_oldest_row(tmp_path):
    found = read(dumped(tmp_path, 12, rollout(0, 10), rollout(10, 6)))
    assert (found.pairs, found.summary.episodes) == (episodes(1, 2, 3), 3)


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_buffer_of_batched_environments(tmp_path, ndim):
    found = read(dumped(tmp_path, 40, torch.stack([rollout(0, 8), rollout(20, 8)]), ndim=ndim))
    assert (found.pairs, said(found.summary, "jumps")) == (episodes(0, 1, 5, 6), "")


def test_a_buffer_of_other_keys_is_read_once_its_steps_are_saved_as_advised(tmp_path):
    arrays = {name: torch.tensor(values) for name, values in steps().items()}
    path = dumped(tmp_path, 6, TensorDict(arrays, [6]))
    with pytest.raises(InputError, match=r"Load it, and write its steps with rlpipe\.save_log"):
        look(path)
    (buffer := TensorDictReplayBuffer(storage=LazyTensorStorage(6))).loads(path)
    save_log(tmp_path / "log.parquet", buffer[:].exclude("index").numpy())
    assert read(tmp_path / "log.parquet").pairs == successive(range(3), range(100, 103))


def test_a_group_that_holds_itself_is_refused(tmp_path):
    path = write_hdf5(tmp_path / "log.h5", **steps(observations=None))
    with h5py.File(path, "a") as file:
        file["observations/again"] = file.create_group("observations")
    with pytest.raises(InputError, match="observations is nested more than 16 levels deep"):
        look(path)


def test_episodes_of_other_sizes_are_refused(tmp_path):
    one, other = steps([3]), steps([3], actions=np.zeros((3, 2)))
    arrays = {
        f"run_{n}/{name}": a for n, each in enumerate([one, other]) for name, a in each.items()
    }
    with pytest.raises(InputError, match=r"action .* changes its size after the first 3 rows"):
        look(write_hdf5(tmp_path / "log.h5", **arrays))
