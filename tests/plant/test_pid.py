"""The retuned PID, and the margins of every candidate."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cli import rlpipe as command
from support.judge import brief_judge
from support.loop import DELAY, GAIN, RATE, loop_pipeline, operate, pi_controller, true_cost

import rlpipe
from rlpipe.config.validation import Margins
from rlpipe.policy.agent import load_agent, save_agent
from rlpipe.policy.header import acting_digest
from rlpipe.validation import margins
from rlpipe.validation.evidence import ChangedPlant, Sample

SIMULATOR = {"lags": 8, "members": 2, "judges": 3, "steps": 290}


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    table = operate(pi_controller(), 4500, manual=0.01)
    return loop_pipeline(tmp_path_factory.mktemp("loop"), table, simulator=SIMULATOR, gate={})


@pytest.fixture(scope="module")
def result(pipeline):
    return rlpipe.run(pipeline)


def served(policy):
    controller = rlpipe.load_controller(policy)
    return lambda tags: controller.step(tags).action["valve"]


def textbook(kp, ki, kd, feed_forward, period=60):
    """In position form, as a control system computes it."""
    first, total, before = None, 0.0, None

    def act(tags):
        nonlocal first, total, before
        error = tags["level_sp"] - tags["level"]
        total, slope = total + error * period, (tags["level"] - (before or tags["level"])) / period
        free = kp * error + sum(gain * tags[load] for load, gain in feed_forward.items())
        first, before = first or (tags["valve"] - free), tags["level"]
        return first + free + ki * total - kd * slope

    return act


def settled(controller, gain=1, load=0, setpoint=42, steps=400):
    """The errors of the true plant with no noise."""
    level, pipe, errors = 40.0, [50.0] * (DELAY + 1), []
    for _ in range(steps):
        valve = controller({"level": level, "level_sp": setpoint, "load": 0, "valve": pipe[-1]})
        pipe = [*pipe[1:], min(max(valve, 0), 100)]
        level += RATE * (GAIN * (50 + gain * (pipe[0] - 50)) + load - level)
        errors.append(level - setpoint)
    return np.array(errors)


@pytest.mark.parametrize("derivative", [0, 0.7])
@brief_judge(steps=40)
def test_the_reported_gains_are_the_ones_that_act(pipeline, result, tmp_path, derivative):
    agent = load_agent(result.validate.pid.policy)
    (loop,) = (history := agent.header.history).loops
    changed = loop.model_copy(update={"kd": derivative, "feed_forward": {2: -0.5}})
    history = history.model_copy(update={"loops": (changed,)})
    header = agent.header.model_copy(update={"history": history})
    save_agent(file := tmp_path / "pid.safetensors", header, agent.state_dict())
    (shown,) = command("validate", pipeline, "--from", file, "--json").json["pid"]["loops"]
    assert (shown["action"], shown["reading"], shown["setpoint"]) == ("valve", "level", "level_sp")
    gain, integral, derivative = shown["ideal"].values()
    acted = operate(served(file), 100).valve
    for gains in (shown["parallel"].values(), (gain, gain / integral, gain * derivative)):
        typed = operate(textbook(*gains, shown["feed_forward"]), 100).valve
        assert list(typed) == pytest.approx(list(acted), abs=0.01)


def test_it_gains_what_is_said_of_it(result):
    pid = result.validate.pid
    gain = 1 - true_cost(served(pid.policy)) / true_cost(pi_controller())
    assert 0.2 < pid.improvement.low < gain < pid.improvement.high
    page = Path(result.report).read_text()
    assert all(f'id="{section}"' in page for section in ("pid", "margins"))
    stepped, loaded = (each.trends[0] for each in result.validate.evidence().plant.closed_loop)
    assert stepped.setpoint[-1] > stepped.setpoint[0]
    assert np.ptp(loaded.lines["pid"]) > 0.5
    for level in (stepped, loaded):
        assert level.lines["pid"][-1] == pytest.approx(level.setpoint[-1], abs=0.05)


@pytest.mark.parametrize("name", ["pid", "finetuned"])
def test_each_is_calm_at_twice_the_gain_and_leaves_no_offset(result, name):
    policy = result.validate.candidates[name].path
    assert abs(settled(served(policy), gain=2)[-50:]).max() < 0.05
    assert abs(settled(served(policy), load=6)[-50:]).max() < 0.01


def test_leaving_the_logged_range_is_no_cliff(result):
    controller = rlpipe.load_controller(result.finetune.policy)
    far = {"level": 68, "level_sp": 70, "load": 0, "valve": 85}
    assert controller.step(far).status == "ok"
    sizes = np.arange(5, 35, 5)
    runs = [settled(served(result.finetune.policy), setpoint=40 + size, steps=60) for size in sizes]
    shares = [abs(errors).sum() / size for errors, size in zip(runs, sizes, strict=True)]
    assert max(shares) < 1.5 * min(shares)


@brief_judge(steps=40, margins=True)
def test_the_gain_margin_is_the_true_plants(pipeline, result, tmp_path):
    (pipeline.parent / "bold.py").write_text(
        "class PI:\n    before = None\n\n    def __call__(self, tags):\n"
        "        error = tags['level_sp'] - tags['level']\n"
        "        change, self.before = error - (self.before or error), error\n"
        "        return tags['valve'] + 2.2 * change + 0.1 * error\n"
    )
    found = command("validate", pipeline, "--from", "bold:PI", "--json").json["margins"]["gain"]
    swings = [
        np.ptp(settled(pi_controller(2.2, 0.1), factor)[-50:]) for factor in (found, found + 0.5)
    ]
    assert swings[0] < 0.1 < 1 < swings[1]


@brief_judge(margins=True)
def test_a_candidate_without_the_margins_is_refused(pipeline, result):
    strict = ["--set=gate.margins.gain=4", "--set=name=strict", "--json"]
    verdict = command("promote", pipeline, "--from", result.validate.pid.policy, *strict).json
    assert verdict["outcome"] == "refused"
    assert "times the gain, where gate.margins asks for 4" in verdict["reason"]


@brief_judge()
def test_training_keeps_its_start_and_then_the_pid_wins_and_serves(pipeline, result):
    wild = ["finetune.learning_rate=10", "finetune.steps=3", "name=wild"]
    run = rlpipe.run(pipeline, wild)
    assert "did not improve on its start" in run.finetune.warnings[0]
    assert acting_digest(Path(run.finetune.policy)) != acting_digest(Path(run.pretrain.policy))
    assert true_cost(served(run.finetune.policy)) == true_cost(served(run.validate.pid.policy))
    assert (run.validate.candidate, run.validate.policy) == ("pid", run.validate.pid.policy)
    approved = command("promote", pipeline, "--approve", *(f"--set={x}" for x in wild), "--json")
    assert true_cost(served(approved.json["policy"])) < 0.8 * true_cost(pi_controller())


def sample(oscillates_from, cost=1.0):
    factors = [(each, 1) for each in (1, 1.5, 2, 3)] + [(1, each) for each in (1.5, 2, 3)]
    plants = [
        ChangedPlant(gain=gain, delay=delay, oscillates=gain >= oscillates_from, cost=cost * gain)
        for gain, delay in factors
    ]
    return Sample(values=[0], changed=plants)


@given(*[st.sampled_from([1.5, 2, 3, 9])] * 2, st.sampled_from([1, 1.5, 2, 3]))
def test_no_more_is_asked_than_the_baseline_bears(own, theirs, wanted):
    gain, delay = margins.checks(sample(own), sample(theirs), Margins(gain=wanted))
    assert gain.passed == (own > wanted or own >= theirs)
    assert delay.passed


def test_falling_behind_ends_a_margin_too():
    baseline = sample(9)
    for plant in baseline.changed:
        plant.cost = 1.6
    assert margins.measured(sample(9), baseline).model_dump() == {"gain": 1.5, "delay": 3}
    assert (
        "falls behind the baseline at 2 times"
        in next(margins.checks(sample(9), baseline, Margins())).finding
    )
