import textwrap

import pytest
from support.lagging import lagging_pipeline
from support.training import Toy

from rlpipe.config.load import load_pipeline
from rlpipe.envs import rollout
from rlpipe.envs.pool import EnvPool
from rlpipe.errors import EnvError, InputError
from rlpipe.kinds.contract import check_simulator, most_steps

FAULTY = """
import gymnasium as gym, numpy as np
from toy_line import Line

class Env(Line):
{}

ONE = Env() if {} else None
make = lambda: gym.Wrapper(ONE or Env())
"""
STEP = "def step(self, action):\n    o, r, ended, cut, info = super().step(action)\n    "
IN_CLASS = "{0} = property(lambda _: Env.kept, lambda _, value: setattr(Env, 'kept', value))"
GOAL_IN_CLASS = f"""def reset(self, *, seed=None, options=None):
    Env.goal = seed
    return super().reset(seed=seed)
{STEP}return o, r + Env.goal, ended, cut, info"""
ONE_OPEN = """open = False
def __init__(self):
    assert not Env.open, "the model is loaded already"
    Env.open = super().__init__() is None
def close(self):
    Env.open = False"""
GLOBAL_NOISE = f"""def reset(self, *, seed=None, options=None):
    np.random.seed(seed)
    return super().reset(seed=seed)
{STEP}return o + np.random.normal(), r, ended, cut, info"""


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("toy")).dataset


@pytest.fixture
def settings_for(tmp_path, dataset):
    def made(body="pass", *overrides, shared=False):
        folder = next(each for each in dataset.folder.parents if (each / "toy_line.py").exists())
        name = f"sim_{abs(hash((tmp_path, body)))}"
        (folder / f"{name}.py").write_text(FAULTY.format(textwrap.indent(body, "    "), shared))
        return load_pipeline(folder / "pipeline.yaml", [f"env.factory={name}:make", *overrides])

    return made


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (IN_CLASS.format("position"), "changes an episode in another.*env.subprocesses"),
        (IN_CLASS.format("age"), "changes an episode in another"),
        (GOAL_IN_CLASS, "changes an episode in another"),
        (ONE_OPEN, "loaded already.*copy 2.*env.subprocesses.*env.eval_copies"),
        (STEP + "return o, r, cut, info", r"step 1 .*terminated, truncated, info\).*shimmy"),
        (STEP + "return o, [r, r], ended, cut, info", "the reward should be one number"),
        (STEP + "return o[:1], r, ended, cut, info", r"shape \(1,\).*observation_space"),
        (STEP + "return o, r, ended, False, info", "has not ended.*env.max_episode_steps"),
        ("def reset(self, **given): return super().reset(**given)[0]", r"\(observation, info\)"),
    ],
    ids=range(9),
)
def test_what_would_spoil_validation_is_refused(settings_for, dataset, monkeypatch, body, message):
    monkeypatch.setattr(rollout, "LONGEST_EPISODE", 50)
    with pytest.raises(InputError, match=message):
        check_simulator(settings_for(body), dataset)


def test_one_object_is_refused_unless_it_runs_one_episode_at_a_time(settings_for, dataset, caplog):
    with pytest.raises(InputError, match="same object twice"):
        check_simulator(settings_for(shared=True), dataset)
    alone = ("env.eval_copies=1", "finetune.eval_interval=0")
    check_simulator(settings_for("pass", *alone, shared=True), dataset)
    check_simulator(settings_for(ONE_OPEN, *alone), dataset)
    check_simulator(settings_for(ONE_OPEN, "env.subprocesses=true"), dataset)
    assert not caplog.text
    check_simulator(settings_for("pass", alone[0], shared=True), dataset)
    assert "curve will disturb" in caplog.text


@pytest.mark.parametrize(
    ("body", "overrides", "warning"),
    [
        ("pass", ["validation.info={cost: sum}"], None),
        ("pass", ["validation.info={costs: sum}"], "names costs"),
        ("def reset(self, **_): return super().reset()", [], "two different episodes for one seed"),
        ("def reset(self, **_): return super().reset(seed=1)", [], "rests on one episode"),
        (GLOBAL_NOISE, [], "share only a random generator"),
        (STEP + "raise OSError", ["env.restarts=1"], None),
        ("def reset(self, **_): raise OSError", ["env.real=true"], None),
    ],
    ids=range(7),
)
def test_what_is_only_doubtful_still_runs(settings_for, dataset, caplog, body, overrides, warning):
    check_simulator(settings_for(body, *overrides), dataset)
    assert warning in caplog.text if warning else not caplog.text


def test_the_longest_check_takes_the_steps_that_a_dry_run_counts(
    settings_for, dataset, monkeypatch
):
    taken, step = [], EnvPool.step
    monkeypatch.setattr(EnvPool, "step", lambda pool, a: taken.extend(a) or step(pool, a))
    settings = settings_for(
        GLOBAL_NOISE, "env.max_episode_steps=10", "validation.info={absent: sum}"
    )
    check_simulator(settings, dataset)
    assert len(taken) == most_steps(settings, 10)


def test_the_check_keeps_the_limits(tmp_path):
    """This environment fails on any action that breaks them."""
    sections = {"limits": {"valve": {"max_move": 0.1}}, "env": {"kwargs": {"max_move": 0.1}}}
    toy = Toy(tmp_path, pipeline=lagging_pipeline, **sections)
    assert check_simulator(toy.settings, toy.dataset) is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("raise SystemExit(0)", "make raised in step: SystemExit"),
        ("o = np.zeros(3)", r"make, in step 3 of an episode: observation has shape \(3,\)"),
        ("o = np.zeros((2, 2))", "make, in step 3 of an episode: the observation has 4 values"),
    ],
    ids=range(3),
)
def test_a_fault_in_mid_run_names_the_environment(settings_for, dataset, line, message):
    body = f"{STEP}if self.age == 3: {line}\n    return o, r, ended, cut, info"
    pool, action = (
        EnvPool(settings_for(body).env, dataset.spaces.observation),
        dataset.spaces.action,
    )
    pool.reset({0: 0})
    for _ in range(2):
        pool.step({0: action.for_env(dataset.table[0, dataset.layout.action])})
    with pytest.raises(EnvError, match=message):
        pool.step({0: action.for_env(dataset.table[0, dataset.layout.action])})
