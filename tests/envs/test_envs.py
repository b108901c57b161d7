import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support.toy import Line, tiny_pipeline

from rlpipe.config.load import load_pipeline
from rlpipe.envs import rollout
from rlpipe.envs.make import describe_env, env_identity
from rlpipe.envs.rollout import run_episodes
from rlpipe.envs.spaces import spaces_of
from rlpipe.errors import InputError
from rlpipe.validation.own_controller import OwnController

SPACES = spaces_of(Line.observation_space, Line.action_space)
IDLE = OwnController("idle", lambda _: [50, 0], SPACES)


def env_in(folder, **env):
    return load_pipeline(tiny_pipeline(folder, env=env)).env


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"eval_copies": 3},
        {"real": True},
        {"subprocesses": True, "eval_copies": 2},
        {"restarts": 9, "eval_copies": 2, "kwargs": {"fault": "raise", "fault_at": 15}},
    ],
    ids=str,
)
def test_each_seed_gives_its_own_episode_however_it_is_played(tmp_path, how):
    played = run_episodes(IDLE, SPACES, env_in(tmp_path, **how), range(7), info_keys=["is_success"])
    starts = [abs(np.random.default_rng(seed).uniform(-1, 1)) for seed in range(7)]
    assert [episode.total for episode in played] == pytest.approx([-10 * x for x in starts])
    assert [episode.info["is_success"] for episode in played] == [x < 0.1 for x in starts]
    assert {episode.length for episode in played} == {10}


def test_frame_skip_and_a_step_limit(tmp_path):
    env = env_in(tmp_path, frame_skip=3, max_episode_steps=7)
    (episode,), (whole,) = (
        run_episodes(IDLE, SPACES, env, [0]),
        run_episodes(IDLE, SPACES, env_in(tmp_path), [0]),
    )
    assert episode.length == describe_env(env).max_episode_steps == 3
    assert episode.total == pytest.approx(0.7 * whole.total)


def test_an_endless_episode_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout, "LONGEST_EPISODE", 5)
    with pytest.raises(InputError, match=r"env.max_episode_steps"):
        run_episodes(IDLE, SPACES, env_in(tmp_path), [0])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"factory": None, "id": "Pendulm-v1"}, "unknown environment 'Pendulm-v1'.*Pendulum"),
        ({"factory": None, "id": "Pendulum-v1", "kwargs": {"mass": 1}}, "cannot make.*mass"),
        ({"factory": "absent:make"}, "cannot import absent:make"),
        ({"factory": "toy_line:absent"}, "has no attribute 'absent'"),
        ({"factory": "builtins:dict"}, "returned a dict"),
    ],
)
def test_an_environment_that_cannot_be_made_is_named(tmp_path, env, message):
    with pytest.raises(InputError, match=message):
        describe_env(env_in(tmp_path, **env))


def test_nested_observations_have_one_order_whatever_the_environments():
    box = gym.spaces.Box(-1, 1, (2,))
    nested = gym.spaces.Dict([("b", box), ("a", gym.spaces.Tuple([gym.spaces.Discrete(9), box]))])
    spec = spaces_of(nested, box).observation
    assert spec.flatten({"b": [4, 5], "a": (1, [2, 3])}).tolist() == [1, 2, 3, 4, 5]
    assert spec.flatten({"a": ([1, 1], np.ones((2, 2))), "b": np.ones((2, 2))}).shape == (2, 5)
    with pytest.raises(InputError, match="no part 'b'"):
        spec.flatten({"a": (1, [2, 3])})


def test_identity_follows_the_source_and_not_the_folder(tmp_path):
    def identity(folder, source, **env):
        name = f"sim_{tmp_path.name}"
        settings = env_in(tmp_path / folder, factory=f"{name}:make", **env)
        (tmp_path / folder / f"{name}.py").write_text(source)
        return env_identity(settings)

    first = identity("a", "make = 1")
    assert identity("moved", "make = 1", restarts=3) == first
    assert identity("edited", "make = 2") != first
    assert identity("a", "make = 1", version=2) != first
    assert identity("a", "make = 1", kwargs={"wind": 1}) != first


def test_one_process_gets_each_pipelines_own_simulator_as_it_is_now(tmp_path):
    def step_limit(folder, steps):
        settings = env_in(tmp_path / folder, factory="own_sim:make")
        source = f"import gymnasium\nmake = lambda: gymnasium.make('Pendulum-v1', {steps})"
        (tmp_path / folder / "own_sim.py").write_text(source)
        return describe_env(settings).max_episode_steps

    assert [step_limit("a", 5), step_limit("b", 6), step_limit("b", 70)] == [5, 6, 70]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hung_child_does_not_outlive_a_killed_parent(tmp_path):
    kwargs = {"fault": "hang", "fault_at": 1, "once": str(tmp_path / "hung")}
    file = tiny_pipeline(tmp_path, env={"subprocesses": True, "kwargs": kwargs})
    script = f"""
import numpy
from rlpipe.config.load import load_pipeline
from rlpipe.envs.pool import EnvPool
from rlpipe.spaces.specs import ObservationSpec
pool = EnvPool(load_pipeline({str(file)!r}).env, ObservationSpec.vector(2))
pool.reset({{0: 0}})
print(pool._workers[0]._process.pid, flush=True)
pool.step({{0: numpy.float32([0, 0])}})
"""

    def eventually(condition):
        deadline = time.monotonic() + 60
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.05)
        return condition()

    def child_is_gone():
        with suppress(OSError):
            return not Path(f"/proc/{child}/exe").readlink()
        return True

    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        assert eventually((tmp_path / "hung").exists)
        assert not child_is_gone()
        parent.send_signal(signal.SIGKILL)
    assert eventually(child_is_gone)
