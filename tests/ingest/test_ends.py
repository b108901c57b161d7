import numpy as np
import pytest
from support.logs import look, read, said, steps, write_hdf5

from rlpipe.errors import InputError


@pytest.fixture
def log(tmp_path):
    return lambda *shape, **changes: write_hdf5(tmp_path / "log.h5", **steps(*shape, **changes))


def test_no_transition_crosses_a_time_limit(log):
    found = read(log())
    assert found.pairs == [(0, 1), (1, 2), (100, 101), (101, 102)]
    assert found["last"].tolist() == [0, 1, 0, 1]
    assert not found["terminated"].any()
    assert found.summary.dropped == {"no next observation": 2}
    assert found.summary.mean_return == pytest.approx(306 / 10 / 2)


def test_stored_final_observations_are_used(log):
    found = read(log(next_observations=steps()["observations"] + 1))
    assert found.pairs == [(0, 1), (1, 2), (2, 3), (100, 101), (101, 102), (102, 103)]


def test_a_terminal_step_keeps_its_reward_and_stays_in_its_episode(log):
    found = read(log((3, 4), terminal=[0]))
    assert found.pairs[2] == (2, 2)
    assert (found["reward"][2], found["terminated"][2]) == pytest.approx((0.2, 1))
    assert found["terminated"].sum() == 1


def merged(lengths):
    flags = steps(lengths)["timeouts"]
    return {"terminals": None, "timeouts": None, "dones": flags}


@pytest.mark.parametrize("known", [{"time_limit": 5}, {}])
def test_a_merged_flag_is_a_time_limit_at_the_longest_length(log, known):
    found = read(log((5, 2, 5), **merged((5, 2, 5))), **known)
    assert found["observation"][found["terminated"] > 0].tolist() == [101]
    assert "2 episodes" in found.said("timeouts-as-terminals")


@pytest.mark.parametrize(("ends", "terminals"), [("logged", 3), ("never", 0), ("short", 1)])
def test_the_user_decides_what_ends_are(log, ends, terminals):
    assert look(log((5, 2, 5), **merged((5, 2, 5))), ends=ends, time_limit=5).terminals == terminals


def test_short_ends_need_a_limit(log):
    with pytest.raises(InputError, match=r"data\.time_limit"):
        look(log(), ends="short")


def test_terminals_of_a_fixed_length_are_kept_but_questioned(log):
    summary = look(log((4, 4, 4), terminal=[0, 1, 2]))
    assert summary.terminals == 3
    assert "data.time_limit: 4" in said(summary, "timeouts-as-terminals")
    assert look(log((4, 4, 4), terminal=[0, 1, 2]), time_limit=4).terminals == 0


def test_a_true_end_on_the_limits_very_step_is_believed(log):
    assert look(log((4, 4, 4), terminal=[1]), time_limit=4).terminals == 1


def test_without_flags_episodes_are_cut_at_the_limit(log):
    found = read(log(terminals=None, timeouts=None), time_limit=3)
    assert found.pairs == [(0, 1), (1, 2), (100, 101), (101, 102)]
    assert found.said("unmarked-timeouts")
    assert said(look(log(terminals=None, timeouts=None)), "no-ends")


def test_without_flags_a_jump_in_the_observation_ends_the_episode(log):
    found = read(log(timeouts=None, next_observations=steps()["observations"] + 1))
    assert found["last"].tolist() == [0, 0, 1, 0, 0, 1]
    assert "row 2" in found.said("jumps")


def test_splitting_by_length_loses_no_transition(log):
    found = read(log((8,)), episode_length=3)
    assert found.pairs == [(n, n + 1) for n in range(7)]
    assert found.dataset.episodes["length"].tolist() == [3, 3, 1]


def test_episodes_that_outlast_the_environments_limit_are_reported(tmp_path):
    arrays = steps((250, 100), observations=np.zeros((350, 3)))
    summary = look(write_hdf5(tmp_path / "log.h5", **arrays), "Pendulum-v1")
    assert summary.episodes == 2
    assert "1 of 2 episodes outlast the 200-step limit" in said(summary, "outlasts-limit")


def test_a_doubled_terminal_without_other_ends_is_reported(log):
    flags = np.array([0, 0, 1, 1, 0, 0, 1, 1])
    assert "2 terminal flags" in said(look(log((4, 4), terminals=flags)), "doubled-terminals")
