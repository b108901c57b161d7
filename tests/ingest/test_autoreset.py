import gymnasium as gym
import numpy as np
import pytest
from support.logs import read, write_hdf5

from rlpipe import save_log


def played(name, copies, steps=260):
    """Each copy's steps in turn, as a loop over a vector environment logs them."""
    envs = gym.make_vec(name, copies, max_episode_steps=25, vectorization_mode="sync")
    seen, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    rows, resetting, episode = [], np.zeros(copies, bool), np.arange(copies)
    for step in range(steps):
        action = envs.action_space.sample()
        after, reward, ended, cut, _ = envs.step(action)
        rows.append((seen, action, reward, ended, cut, after, episode, [step] * copies, resetting))
        seen, resetting = after, ended | cut
        episode = episode + copies * resetting
    names = [
        "obs",
        "action",
        "reward",
        "terminated",
        "truncated",
        "next_obs",
        "episode",
        "step",
        "reset",
    ]
    columns = (np.concatenate(np.swapaxes(each, 0, 1)) for each in zip(*rows, strict=True))
    return dict(zip(names, columns, strict=True))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    ("copies", "without", "write"),
    [
        (1, ["episode", "step"], lambda path, arrays: write_hdf5(path, **arrays)),
        (1, ["episode", "step", "next_obs"], lambda path, arrays: write_hdf5(path, **arrays)),
        (1, ["next_obs"], save_log),
        (3, [], save_log),
    ],
)
def test_a_vector_environments_resets_give_no_transition(tmp_path, name, copies, without, write):
    log = played(name, copies)
    real = ~log.pop("reset")
    write(tmp_path / "log.parquet", {key: log[key] for key in log if key not in without})
    found = read(tmp_path / "log.parquet", name)
    assert f"{(~real).sum()} rows only reset" in found.said("autoreset")
    true = {
        (*one, *other) for one, other in zip(log["obs"][real], log["next_obs"][real], strict=True)
    }
    going_on = found["terminated"] == 0
    assert {*map(tuple, found.dataset.table[going_on, : 2 * log["obs"].shape[1]])} <= true
    lacks_final_observations = without == ["next_obs"]
    assert real.sum() - found.summary.transitions <= (11 if lacks_final_observations else 1)
    assert found.summary.terminals == log["terminated"].sum()


@pytest.mark.parametrize("stored", [True, False])
def test_steps_that_earn_nothing_are_no_resets(tmp_path, stored):
    """A system that runs on through its time-outs, and is seldom rewarded."""
    seen = np.cumsum(np.random.default_rng(0).normal(size=(201, 3)), axis=0)
    arrays = {"obs": seen[:-1], "action": seen[1:, 0], "reward": np.arange(200) % 20 == 7}
    arrays |= {"timeouts": np.arange(200) % 20 == 19} | ({"next_obs": seen[1:]} if stored else {})
    assert not read(write_hdf5(tmp_path / "log", **arrays)).said("autoreset")
