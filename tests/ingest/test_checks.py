import numpy as np
import pytest
from support.logs import look, read, said, steps, write_csv, write_hdf5

from rlpipe.data import dataset
from rlpipe.errors import InputError


@pytest.fixture
def log(tmp_path):
    return lambda *shape, **changes: write_hdf5(tmp_path / "log.h5", **steps(*shape, **changes))


def spoilt(field, row, value=np.nan):
    values = steps((5, 3))[field].astype(float)
    values[row] = value
    return {field: values}


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("field", ["observations", "actions", "rewards", "terminals"])
def test_a_bad_value_is_refused_with_its_place(log, field, value):
    with pytest.raises(InputError, match=rf"log\.h5, row 2, column '{field}.*data\.bad_rows"):
        read(log((5, 3), **spoilt(field, 2, value)))


def test_dropping_a_bad_observation_cuts_the_episode(log):
    found = read(log((5, 3), **spoilt("observations", 2)), bad_rows="drop_rows")
    assert found.pairs == [(0, 1), (3, 4), (100, 101), (101, 102)]
    assert found["last"].tolist() == [1, 1, 0, 1]
    assert found.summary.dropped == {"a bad value": 1, "no next observation": 3}


def test_a_row_with_a_bad_reward_still_supplies_its_observation(log):
    found = read(log((5, 3), **spoilt("rewards", 2)), bad_rows="drop_rows")
    assert found.pairs[:3] == [(0, 1), (1, 2), (3, 4)]


def test_dropping_episodes_counts_them(log):
    found = read(log((5, 3), **spoilt("actions", 2)), bad_rows="drop_episodes")
    assert found.pairs == [(100, 101), (101, 102)]
    assert found.summary.episodes == 1
    assert found.summary.dropped["in an episode with a bad row"] == 5


def test_a_log_with_nothing_left_is_refused(log):
    with pytest.raises(InputError, match="No transition is left"):
        read(log((1, 1)))


def pendulum(actions):
    seen = np.random.default_rng(0).uniform(-1, 1, (len(actions), 3))
    return {"observations": seen, "actions": np.array(actions)[:, None]}


def test_the_environments_bounds_win_and_large_overshoots_are_reported(log):
    path = log((5,), **pendulum([2.000001, -3, 0.5, 1.5, 0]))
    found = read(path, "Pendulum-v1", action_bounds=(-5, 5))
    assert found["action"].tolist() == [2, -2, 0.5, 1.5]
    assert "row 1, column 'actions': the action -3" in found.said("actions-outside")
    assert "of 1 rows" in found.said("actions-outside")
    assert found.said("action-bounds")


def test_bounds_come_from_the_setting_or_else_from_the_log(log):
    path = log((4,), actions=np.array([[0.5, -1], [80, 1], [3, 0], [3, 0]]))
    given = read(path, action_bounds=([0, -2], [100, 2]))
    assert given.summary.action_bounds == ([0, -2], [100, 2])
    assert not given.said("action-bounds")
    assert look(path).action_bounds == ([0.5, -1], [80, 1])
    assert "logged range" in said(look(path), "action-bounds")
    with pytest.raises(InputError, match="list of 2"):
        look(path, action_bounds=([0, 0, 0], 1))


def test_normalised_actions_are_reported_and_scaled_only_on_request(log):
    path = log((41,), **pendulum(np.linspace(-1, 1, 41)))
    assert read(path, "Pendulum-v1")["action"][0] == -1
    assert said(look(path, "Pendulum-v1"), "normalized-actions")
    assert not said(look(path, "Pendulum-v1", normalized_actions=False), "normalized-actions")
    assert read(path, "Pendulum-v1", normalized_actions=True)["action"][0] == -2


def test_whole_numbers_are_choices_only_when_nothing_says_otherwise(log):
    assert look(log((4,), actions=np.array([3.0, 12, 3, 12]))).action == "continuous:1"
    assert look(log((4,), **pendulum([0, 1, 1, 0])), "Pendulum-v1").action == "continuous:1"
    path = log((4,), actions=np.array([-1.0, 1, 0, 1]))
    guessed = read(path)
    assert (guessed.summary.action, guessed.dataset.spaces.action.start) == ("discrete:3", -1)
    assert guessed["action"].tolist() == [0, 2, 1]
    assert "data.action_kind" in guessed.said("action-kind")
    assert look(path, action_kind="continuous").action == "continuous:1"


@pytest.mark.parametrize(
    ("changes", "env", "message"),
    [
        ({}, "Pendulum-v1", "observations are 1 values, but 3 values in Pendulum-v1"),
        ({"observations": np.zeros((6, 3)), "actions": np.zeros((6, 2))}, "Pendulum-v1", "actions"),
        ({"observations": np.zeros((6, 4))}, "CartPole-v1", "not one of the choices of CartPole"),
        ({"rewards": np.zeros(5)}, None, "rewards has 5 rows, where 6"),
        ({"observations": np.zeros((6, 8, 8, 3), np.uint8)}, "Pendulum-v1", "but 3 values in"),
        ({"rewards": None}, None, "no reward"),
    ],
)
def test_a_log_that_does_not_fit_is_refused(log, changes, env, message):
    with pytest.raises(InputError, match=message):
        read(log(**changes), env)


def test_one_hot_actions_become_choices(log):
    path = log((4,), observations=np.zeros((4, 4)), actions=np.eye(2)[[1, 0, 1, 1]])
    assert read(path, "CartPole-v1")["action"].tolist() == [1, 0, 1]


def test_constant_and_stuck_columns_are_named(log, monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 2000)
    seen = np.random.default_rng(0).normal(size=(500, 4))
    seen[:, 1], seen[200:350, 2], seen[:, 3] = 7, 0.5, np.arange(500) // 200
    summary = look(log((500,), observations=seen))
    assert "'observations[1]'" in said(summary, "constant-column")
    (stuck,) = said(summary, "stuck-column").splitlines()
    assert "row 349, column 'observations[2]': the value is stuck for the 150 rows" in stuck


def test_the_dataset_does_not_depend_on_the_size_of_blocks(log, monkeypatch):
    path = log((7, 1, 30, 4), terminal=[1, 3])
    whole = read(path)
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 100)
    pieces = read(path)
    np.testing.assert_array_equal(pieces.dataset.table, whole.dataset.table)
    statistics = pieces.dataset.statistics
    assert statistics.observation_mean[0] == pytest.approx(whole["observation"].mean())
    assert statistics.observation_std[0] == pytest.approx(whole["observation"].std())


def test_episodes_in_two_files_count_once(tmp_path):
    first = write_hdf5(tmp_path / "a.h5", **steps((4, 4)))
    np.savez(tmp_path / "b.npz", **steps((4, 4), start=1))
    paths = [first, tmp_path / "b.npz"]
    assert look(paths, duplicates="keep").episodes == 4
    assert "b.npz, row 0: 1 episode" in said(look(paths), "duplicate-episodes")
    assert read(paths)["observation"][::3].tolist() == [0, 100, 200]


def test_the_window_keeps_the_last_episodes_and_ignores_faults_before_it(tmp_path):
    write_hdf5(tmp_path / "day9.h5", **steps((5, 3), **spoilt("rewards", 0)))
    write_hdf5(tmp_path / "day10.h5", **steps((3, 3), start=2))
    found = read(tmp_path / "*.h5", window={"episodes": 3})
    assert found["observation"][::2].tolist() == [100, 200, 300]


def test_masks_come_from_a_column_and_follow_the_next_row(tmp_path):
    rows = ['0,0,1,"[1,1,0]",0', '1,2,1,"[0,1,1]",0', '2,1,1,"[0,1,0]",1']
    path = write_csv(tmp_path / "log.csv", "obs,action,reward,action_mask,terminated", *rows)
    found = read(path)
    assert found.summary.action == "discrete:3"
    assert found["mask"].tolist() == [[1, 1, 0], [0, 1, 1], [0, 1, 0]]
    assert found["next_mask"].tolist() == [[0, 1, 1], [0, 1, 0], [1, 1, 1]]
    path.write_text(path.read_text().replace("1,2,1", "1,0,1"))
    with pytest.raises(InputError, match=r"line 3.*mask forbids"):
        read(path)


def test_masks_come_from_a_dict_observation(tmp_path):
    arrays = steps((3,), observations=None, actions=np.array([0, 1, 1]))
    parts = {"observations/x": np.arange(3.0), "observations/action_mask": np.eye(2)[[0, 1, 1]]}
    found = read(write_hdf5(tmp_path / "log.h5", **arrays, **parts))
    assert found["mask"].tolist() == [[1, 0], [0, 1]]
    assert found["next_mask"].tolist() == [[0, 1], [0, 1]]
