"""From a log alone to a verdict."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from safetensors.torch import load_file
from support.cli import rlpipe as command
from support.cli import rlpipe_process
from support.judge import brief_judge
from support.loop import (
    DELAY,
    GAIN,
    RATE,
    REWARD,
    SMALL,
    loop_pipeline,
    operate,
    pi_controller,
    true_cost,
)

import rlpipe
from rlpipe.config.env import EnvSettings
from rlpipe.config.load import load_pipeline
from rlpipe.control import Decision
from rlpipe.data.dataset import Dataset
from rlpipe.envs.rollout import run_episodes
from rlpipe.plant.description import MODELS_FILE
from rlpipe.plant.gym_env import LearnedEnv
from rlpipe.plant.stored import Fitted
from rlpipe.plant.trust.stretches import Stretches
from rlpipe.policy.agent import load_agent, save_agent
from rlpipe.policy.network_controller import NetworkController
from rlpipe.progress import silent
from rlpipe.validation.estimators.judge import Judge
from rlpipe.validation.own_controller import OwnController, controller_of


def logging_pi():
    """Its kicks take the valve over the range that a better controller needs."""
    return pi_controller(proportional=1.8)


def served(policy):
    controller = rlpipe.load_controller(policy)
    return lambda tags: controller.step(tags).action["valve"]


@pytest.fixture(scope="module")
def table():
    return operate(logging_pi(), 4500, manual=0.002).drop(range(1000, 1040))


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, table):
    return loop_pipeline(tmp_path_factory.mktemp("loop"), table)


@pytest.fixture(scope="module")
def result(pipeline):
    return rlpipe.run(pipeline)


@pytest.fixture(scope="module")
def fitted(result):
    return Fitted.load(Path(result.fit.path), Dataset(Path(result.ingest.path)))


def test_the_policy_beats_the_pid_by_what_the_judge_says(result):
    logged = true_cost(logging_pi())
    gain, claimed = (
        1 - true_cost(served(result.finetune.policy)) / logged,
        result.validate.improvement,
    )
    assert gain > 0.3
    assert 0 < claimed.low < gain < claimed.high
    assert claimed.mean == pytest.approx(gain, abs=0.1)
    assert (result.validate.method, result.validate.trusted) == ("simulator", True)
    assert result.promote.outcome == "awaiting_approval"
    assert true_cost(served(result.pretrain.policy)) == pytest.approx(logged, rel=0.01)
    assert not result.pretrain.warnings


class PID:
    """Its state is the last error and the last action."""

    memory = 2

    def start(self, history):
        if not history.shape[1]:
            return np.zeros((len(history), 2))
        history = np.asarray(history)
        return np.stack([history[:, -2, 1] - history[:, -2, 0], history[:, -1, 3]], 1)

    def step(self, state, readings):
        (level, setpoint, _), told = np.asarray(readings.observation).T, readings.position[:, 0]
        error, valve = setpoint - level, np.where(np.isnan(np.asarray(told)), state[:, 1], told)
        valve = np.clip(valve + 1.8 * (error - state[:, 0]) + 0.03 * error, 0, 100)
        return Decision(valve[:, None], np.stack([error, valve], 1), np.zeros(len(state)))


def test_a_pid_a_function_and_a_network_run_through_one_loop(fitted, result):
    simulator = fitted.for_judging
    spaces, env = simulator.log.spaces, EnvSettings(factory="support.loop:Level", eval_copies=8)
    network = NetworkController(rlpipe.load_policy(result.finetune.policy))
    in_model, in_env = [], []
    for controller in (PID(), OwnController("pi", lambda: logging_pi(), spaces), network):
        run = Stretches.of(simulator, 120).run(controller, simulator)
        in_model.append(float(-run.rewards.mean()))
        episodes = run_episodes(controller, spaces, env, range(12))
        in_env.append(-np.mean([each.total / each.length for each in episodes]))
    for pid, function, learned in (in_model, in_env):
        assert function == pytest.approx(pid, rel=0.03)
        assert learned < 0.6 * pid
    assert in_model == pytest.approx(in_env, rel=0.3)


def test_whoever_is_compared_keeps_the_files_present_limits(pipeline, fitted, result):
    settings = load_pipeline(pipeline, ["limits.valve={max: 55, max_move: 1}"])
    simulator = fitted.for_judging
    own = OwnController("pi", lambda: logging_pi(), simulator.log.spaces)
    for policy in (Path(result.finetune.policy), fitted.baseline, own):
        controller = controller_of(policy, settings, simulator.log.spaces)
        valve = Stretches.of(simulator, 60).run(controller, simulator).frames[..., 3]
        assert valve.max() == 55
        assert valve.diff().abs().max() == pytest.approx(1, abs=1e-4)


class Equations:
    """The plant's own, with the level as a hidden state. Its members differ in their gain."""

    memory = DELAY

    def __init__(self, gains):
        self.gains, self.members = gains, len(gains)

    def select(self, members):
        return Equations(self.gains[members])

    def start(self, history):
        return history[..., -1, 0], history[..., 3]

    def step(self, state, action, given):
        level, pipe = state
        level = level + RATE * (self.gains[:, None] * pipe[..., 0] + given[..., 2] - level)
        return level[..., None].expand_as(given), (level, torch.cat([pipe[..., 1:], action], -1))


def test_the_judge_takes_another_dynamics(pipeline, fitted, result):
    def claimed(gain):
        dynamics = Equations(gain * torch.tensor([0.999, 1, 1.001]))
        changed = replace(fitted, for_judging=replace(fitted.for_judging, dynamics=dynamics))
        judge = Judge(load_pipeline(pipeline), changed)
        own, clone = (
            judge.score(policy, "test", None, silent)
            for policy in (Path(result.finetune.policy), "log")
        )
        return 1 - sum(own.values) / sum(clone.values), own.doubts

    improvement, doubts = claimed(GAIN)
    assert (improvement, doubts) == (pytest.approx(result.validate.improvement.mean, abs=0.05), [])
    assert "the log says too little about what valve does" in claimed(GAIN / 3)[1]


@brief_judge(steps=500)
def test_a_constant_in_the_reward_changes_neither_training_nor_trust(pipeline, result):
    shifted = rlpipe.run(pipeline, [f"data.reward={REWARD} + 100", "name=shifted"])
    samples = [each.validate.evidence().test for each in (result, shifted)]
    gains = [np.subtract(each["finetuned"].values, each["baseline"].values) for each in samples]
    # The offset rounds the rewards, and training carries that on.
    assert gains[1].mean() == pytest.approx(gains[0].mean(), rel=0.01)
    plain, offset = (each["finetuned"] for each in samples)
    assert offset.error == pytest.approx(plain.error, rel=0.01)
    assert offset.diagnostics == pytest.approx(plain.diagnostics, abs=3e-3)
    assert (shifted.validate.trusted, shifted.promote.outcome) == (True, result.promote.outcome)


def test_the_report_has_the_plants_view(result):
    view = result.validate.evidence().plant
    assert view.period == 60
    assert [(each.action, each.reading) for each in view.responses] == [("valve", "level")]
    (fit,), (response,) = view.fits, view.responses
    assert max(fit.error, fit.linear_error) < fit.unchanged / 10
    assert len(fit.logged) == len(fit.predicted) == len(fit.linear) == fit.steps
    assert response.gain == pytest.approx(GAIN, rel=0.03)
    assert response.lag == pytest.approx(-1 / np.log(1 - RATE), rel=0.1)
    assert response.dead_time == pytest.approx(DELAY, abs=0.3)
    page = Path(result.report).read_text()
    assert "<th>dead time</th>" in page
    assert "linear model" in page
    assert [each.tag for each in view.ranges] == ["level", "level_sp", "load", "valve"]


def test_fit_gives_held_out_errors_and_is_reused_without_torch(pipeline, result):
    outcome = rlpipe_process("fit", pipeline, "--json", python_options=["-X", "importtime"])
    fit = outcome.json
    assert (fit["reused"], fit["history"], list(fit["errors"])) == (True, 8, ["level"])
    assert [each["steps"] for each in fit["errors"]["level"]] == [1, 10, 50]
    assert fit["errors"]["level"][-1]["model"] < 0.1 < 3 < fit["errors"]["level"][-1]["unchanged"]
    assert "| torch\n" not in outcome.err


def test_an_interrupted_fit_goes_on_to_the_same_files(tmp_path, table, result, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    pipeline = loop_pipeline(tmp_path, table)
    with monkeypatch.context() as patch:
        patch.setattr("rlpipe.stages.fitting.fit_clone", interrupted)
        with pytest.raises(KeyboardInterrupt):
            rlpipe.run(pipeline)
    fit = command("fit", pipeline, "--json").json
    assert fit["resumed_from"] == 2
    manifest = json.loads((tmp_path / fit["path"] / "manifest.json").read_text())
    assert manifest["files"] == result.fit.artifact.manifest.files


def test_the_model_learns_from_every_row_and_the_judge_from_the_latest(tmp_path, table, result):
    changed = table.assign(level=table.level + 0.1 * np.sin(table.index) * (table.index < 1000))
    fit = command("fit", loop_pipeline(tmp_path, changed), "--json").json
    before, after = (load_file(Path(each) / MODELS_FILE) for each in (result.fit.path, fit["path"]))
    differing = {name.split(".")[0] for name in before if not before[name].equal(after[name])}
    assert differing == {"training"}


def test_the_log_stands_for_a_controller_that_its_clone_misses(pipeline, fitted, result, tmp_path):
    agent = load_agent(fitted.baseline)
    agent.actor.cloned.mul_(0.1)
    save_agent(poor := tmp_path / "poor.safetensors", agent.header, agent.state_dict())
    exact, replayed = (
        Judge(load_pipeline(pipeline), each).score("log", "test", None, silent)
        for each in (fitted, replace(fitted, baseline=poor))
    )
    assert replayed.values == pytest.approx(exact.values, rel=0.2)
    assert sum(replayed.values) == pytest.approx(sum(exact.values), rel=0.03)
    assert not replayed.doubts


@brief_judge()
def test_a_quiet_log_is_not_trusted_and_the_verdict_says_what_to_log(tmp_path):
    result = rlpipe.run(loop_pipeline(tmp_path, operate(logging_pi(), 1500, quiet=True)))
    assert not result.validate.trusted
    assert result.promote.outcome == "refused"
    assert "the log says too little about what valve does" in result.promote.reason
    assert "Step valve by 5 and hold it for" in result.promote.reason
    assert " minutes (" in result.promote.reason
    costs = [true_cost(each, quiet=True) for each in (served(result.finetune.policy), logging_pi())]
    assert costs[0] == pytest.approx(costs[1], rel=0.01), "training must leave the clone alone"


@brief_judge()
def test_a_baseline_that_leaves_the_logged_region_is_doubted(pipeline, result):
    (pipeline.parent / "wide_open.py").write_text("def act(readings):\n    return [100]\n")
    again = rlpipe.run(pipeline, ["gate.baseline=wide_open:act"]).validate
    assert again.scores["baseline"].mean < 5 * result.validate.scores["baseline"].mean
    assert any(
        "leaves the logged range of" in doubt for doubt in again.evidence().test["baseline"].doubts
    )


def test_a_readings_limit_holds_the_policy_below_its_setpoint(pipeline, result):
    overrides = ["limits.level.max=44", "finetune={steps: 40, batch_size: 32}"]
    limited = rlpipe.run(pipeline, overrides, until="finetune")
    excess = [
        (operate(served(each.finetune.policy), 600, seed=5).level - 44).clip(0).mean()
        for each in (limited, result)
    ]
    assert excess[0] < excess[1] / 3
    assert (limited.fit.reused, limited.fit.resumed_from) == (False, 2), "the models must be reused"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_learned_environment_is_a_gymnasium_one(result):
    env = LearnedEnv(result.fit.path, result.ingest.path)
    check_env(env, skip_render_check=True)
    _, info = env.reset(seed=0)
    steps = [env.step(info["actuator_position"]) for _ in range(60)]
    (level, _, load), (_, setpoint, _) = steps[-1][0], steps[-2][0]
    assert level == pytest.approx(0.8 * info["actuator_position"][0] + load, abs=1.5)
    assert steps[-1][1] == pytest.approx(-abs(level - setpoint), abs=1e-4)


def test_iql_and_then_sac_train_in_it(tmp_path, table):
    sections = {
        "pretrain": {"algorithm": "iql", "steps": 30, "eval_interval": 0},
        "finetune": {"algorithm": "sac", "frames": 60, "eval_interval": 0},
    }
    result = rlpipe.run(loop_pipeline(tmp_path, table[:1500], **sections), until="finetune")
    assert result.finetune.updates > 0
    assert true_cost(served(result.finetune.policy)) < 1.2 * true_cost(logging_pi())


@brief_judge()
def test_a_log_of_arrays_with_discrete_actions_and_true_ends(tmp_path):
    """Nothing has a name, and the reward and the ends are learned. No row shows a fall's end."""
    env, random, rows = gym.make("CartPole-v1"), np.random.default_rng(0), []
    while len(rows) < 4000:
        (seen, _), ended = env.reset(seed=len(rows)), False
        while not ended:
            action = int(random.random() < (0.6 if seen[2] > 0 else 0.4))
            following, reward, ended, *_ = env.step(action)
            rows.append((seen, action, reward, ended))
            seen = following
    names = ("observations", "actions", "rewards", "terminals")
    np.savez(tmp_path / "log.npz", **dict(zip(names, zip(*rows, strict=True), strict=True)))
    sections = {
        "simulator": {"members": 2, "judges": 2, "steps": 200},
        "pretrain": {"steps": 100},
        "finetune": SMALL["finetune"] | {"steps": 40, "learning_rate": 0.05},
    }
    document = {"name": "pole", "data": {"path": "log.npz"}, "history": "auto"} | sections
    (tmp_path / "pole.yaml").write_text(json.dumps(document))
    result = rlpipe.run(tmp_path / "pole.yaml")
    assert (result.fit.history, result.fit.learned_reward) == (1, True)
    policy, lengths = rlpipe.load_policy(result.finetune.policy), []
    for seed in range(3):
        (seen, _), ended, steps = env.reset(seed=seed), False, 0
        while not ended and steps < 200:
            (seen, _, ended, *_), steps = env.step(policy(seen)), steps + 1
        lengths.append(steps)
    assert np.mean(lengths) > 100, "the log's episodes last about 25 steps"


@pytest.mark.parametrize(
    ("rows", "setting", "message"),
    [
        (100, "seed=0", "needs at least 150"),
        (400, "data.columns.exogenous=[level, level_sp, load]", "no reading for the simulator"),
        (400, "data.columns.exogenous=[lod]", "must name observations"),
        (400, "simulator.lags=200", "simulator.lags"),
    ],
)
def test_a_log_that_cannot_be_fitted_is_refused(tmp_path, table, rows, setting, message):
    with pytest.raises(rlpipe.InputError, match=message):
        rlpipe.run(loop_pipeline(tmp_path, table[:rows]), [setting])


@brief_judge(steps=48)
def test_the_air_handlers_log_supports_no_verdict(tmp_path, public_logs):
    example = Path(__file__).parents[2] / "datasets" / "air_handler.yaml"
    overrides = [
        f"data.path={public_logs / 'hvac' / 'AHU7.csv'}",
        f"store={tmp_path}",
        "history=4",
        "simulator={lags: 8, members: 2, judges: 3, steps: 30}",
        "pretrain={algorithm: clone, steps: 30}",
        "finetune={steps: 2, horizon: 10}",
    ]
    result = rlpipe.run(example, overrides)
    assert list(result.fit.errors) == ["MAT (°F)", "SAT (°F)"]
    assert (result.validate.trusted, result.promote.outcome) == (False, "refused")
    assert "the log says too little about what" in result.promote.reason
