"""The parts of the simulator, against a plant whose equations are known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.loop import DELAY, GAIN, RATE, REWARD, costs, loop_dataset, operate, pi_controller

from rlpipe.config.control import ControlPipeline
from rlpipe.control import Readings
from rlpipe.plant.controllers.clone import fit_linear, latest_tuning
from rlpipe.plant.controllers.simple import AgentController, Schedule
from rlpipe.plant.description import MOST_CONFOUNDING
from rlpipe.plant.diagnostics import step_responses
from rlpipe.plant.dynamics import Actuator
from rlpipe.plant.log import PlantLog
from rlpipe.plant.model.actuator import fit_actuator
from rlpipe.plant.model.lags import lags_needed
from rlpipe.plant.model.regression import Regression
from rlpipe.plant.model.reward import LEARNED, PAST, fit_reward
from rlpipe.plant.roles import Roles
from rlpipe.plant.simulator import fit_simulator
from rlpipe.plant.trust.operators import confounding
from rlpipe.plant.trust.stretches import Stretches
from rlpipe.policy.agent import Agent
from rlpipe.policy.header import Header
from rlpipe.training.handoff import fresh_header

ROLES = Roles(loads=[2], setpoints=[1])


def whole(dataset):
    return PlantLog(dataset, np.arange(len(dataset.table)), ROLES)


def log_of(folder, table, cuts=()):
    return whole(loop_dataset(folder, table, cuts))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return loop_dataset(
        tmp_path_factory.mktemp("loop"), operate(pi_controller(), 3000, manual=0.02)
    )


@pytest.fixture(scope="module")
def simulator(dataset):
    torch.manual_seed(0)
    return fit_simulator(whole(dataset), REWARD, lags=12, members=2, hidden=[8, 8], steps=20)


def replayed(simulator, starts, steps):
    rows = simulator.log.following(starts, steps)
    return simulator.run(Schedule(simulator.log.actions[rows].flatten(0, 1)), starts, steps), rows


def true_response(steps):
    return GAIN * (1 - (1 - RATE) ** (np.arange(1, steps + 1) - DELAY).clip(0))


def test_the_model_finds_the_dead_time_and_the_gain_under_feedback(simulator):
    (response,) = step_responses(simulator, 40)
    found = response.changes[..., 0].mean(0) / response.size
    np.testing.assert_allclose(found, true_response(40), atol=0.02)


def test_varied_members_are_stronger_and_later(simulator):
    varied = simulator.varied([0, 1], torch.tensor([[1.5], [1.0]]), torch.tensor([0.0, 1.0]))
    plain, changed = (step_responses(each, 30)[0].changes[..., 0] for each in (simulator, varied))
    np.testing.assert_allclose(changed[0], 1.5 * plain[0], atol=0.1)
    np.testing.assert_allclose(changed[1, 1:], plain[1, :-1], atol=0.1)


@pytest.mark.parametrize(("slew", "fault"), [(None, 0), (torch.ones(1), 0), (torch.ones(1), 0.4)])
def test_the_logged_actions_give_back_the_log_and_its_rewards(simulator, slew, fault):
    simulator = replace(simulator, actuator=Actuator(slew))
    simulator = simulator.varied(
        [0, 1], torch.full((2, 1), 1.0 + fault), torch.full((2,), 1.0 * fault)
    )
    frames, rows = replayed(simulator, torch.tensor([[50, 700], [1500, 2000]]), 100)
    np.testing.assert_allclose(frames[:, :, PAST:], simulator.log.next_frames[rows], atol=2e-3)
    np.testing.assert_allclose(simulator.reward(frames), simulator.log.rewards[rows], atol=2e-3)
    assert list(simulator.reward.parts(frames)) == [term.text for term in simulator.reward.terms]


@pytest.mark.parametrize("term", ["unlogged", "(abs(next(level) - level_sp) > 1)", "next(valve)"])
def test_a_term_that_cannot_be_computed_or_followed_is_learned(simulator, term):
    log, formula = simulator.log, f"-abs(next(level) - level_sp) - {term}"
    reward = fit_reward(log, simulator.dynamics, formula, 150)
    frames, rows = replayed(simulator, torch.tensor([[50], [1500]]), 500)
    parts = reward.parts(frames)
    assert list(parts) == ["-abs(next(level) - level_sp)", LEARNED]
    left = log.rewards[rows] - parts["-abs(next(level) - level_sp)"]
    assert (parts[LEARNED] - left).std() < 0.2 * left.std()


def test_a_slow_actuator_is_found_and_a_quick_one_is_not(tmp_path, simulator):
    slow = log_of(tmp_path, operate(pi_controller(), 2000, slew=0.7))
    assert float(fit_actuator(slow, 12).slew) == pytest.approx(0.7, rel=0.1)
    assert fit_actuator(simulator.log, 12).slew is None


def test_a_valve_that_sticks_is_found_and_a_free_one_is_not(tmp_path, simulator):
    sticky = log_of(tmp_path, operate(pi_controller(1), 2000, band=2))
    band, short = fit_actuator(sticky, 8).stiction[:, 0].tolist()
    assert (band, short) == (pytest.approx(2, rel=0.03), pytest.approx(0.5, abs=0.1))
    assert simulator.actuator.stiction is None


@settings(max_examples=10)
@given(st.floats(0, 3), st.floats(0, 1), st.floats(0.1, 5), st.integers(0, 99))
def test_a_valve_never_passes_its_command_and_gradients_pass_it(band, short, slew, seed):
    actuator = Actuator(torch.tensor([slew]), torch.tensor([[band], [band * short]]))
    command = 3 * torch.randn(50, 1, generator=torch.Generator().manual_seed(seed))
    moved = actuator.move(torch.zeros(50, 1), command.requires_grad_())
    assert ((moved * command >= 0) & (moved.abs() <= command.abs().clamp_max(slew) + 1e-6)).all()
    assert (moved[command.abs() <= band] == 0).all()
    assert (torch.autograd.grad(moved.sum(), command)[0][moved.abs() < slew] == 1).all()


def test_moves_that_only_feedback_made_are_told_from_others(tmp_path, simulator):
    quiet = log_of(tmp_path, operate(pi_controller(), 1000, quiet=True))
    shares = [
        float(Regression(log, 8, log.transitions(8)).independent_shares())
        for log in (quiet, simulator.log)
    ]
    assert shares[0] < 0.01 < 0.5 < shares[1]


def test_auto_history_reaches_beyond_the_dead_time(dataset):
    assert DELAY < lags_needed(dataset, ROLES) <= 16


def cloned(dataset):
    pipeline = ControlPipeline(name="loop", data={"path": "log", "reward": REWARD}, history=8)
    agent = Agent(fresh_header(pipeline, "clone", dataset, Header))
    log = whole(dataset)
    fit_linear(agent, log, latest_tuning(agent, log))
    return agent


def gains_of(agent):
    """The move at a step of 1 in the setpoint is both gains, and the next is the integral one."""
    window = torch.tensor([40.0, 41, 0, 50]).repeat(2, 8, 1)
    window[0, :-1, 1] = 40
    with torch.no_grad():
        clone = AgentController(agent, agent.policy.act)
        action = clone.step(clone.start(window), Readings(window[:, -1, :3])).action
    both, integral = (action[:, 0] - 50).tolist()
    return both - integral, integral


def test_the_clone_has_the_controllers_gains_despite_manual_moves(dataset):
    assert gains_of(cloned(dataset)) == pytest.approx((0.3, 0.03), rel=0.01)


@pytest.mark.parametrize("hidden", [0, 0.8])
def test_operators_who_meet_an_unlogged_upset_are_told_from_a_step_test(tmp_path, hidden):
    dataset = loop_dataset(tmp_path, operate(pi_controller(), 3000, 0, True, 100, 0.01, hidden))
    found = confounding(cloned(dataset), whole(dataset), 8)
    assert (found > MOST_CONFOUNDING) == bool(hidden), found


def test_the_clone_follows_a_retuning(tmp_path):
    table = pd.concat([operate(pi_controller(), 2400), operate(pi_controller(0.8, 0.1), 600)])
    agent = cloned(loop_dataset(tmp_path, table.reset_index(drop=True)))
    assert gains_of(agent) == pytest.approx((0.8, 0.1), rel=0.01)


def test_the_clone_of_a_compressed_log_has_the_controllers_gains(tmp_path):
    """Between the stored points a move repeats the last, which explains nothing."""
    table = operate(pi_controller(), 4000)
    jumps = table.level_sp.diff().ne(0)
    stored = jumps | jumps.shift(-1, fill_value=True) | (table.index % 7 == 0)
    lines = table[["level", "valve"]].where(stored).interpolate()
    agent = cloned(loop_dataset(tmp_path, table.assign(**lines)))
    assert gains_of(agent) == pytest.approx((0.3, 0.03), rel=0.1)


def test_the_clone_of_a_rounded_command_still_moves(tmp_path):
    table = operate(pi_controller(), 3000)
    agent = cloned(loop_dataset(tmp_path, table.assign(valve=table.valve.round())))
    assert gains_of(agent) == pytest.approx((0.3, 0.03), rel=0.2)


@settings(max_examples=10)
@given(st.sets(st.integers(5, 590), max_size=12))
def test_no_window_and_no_case_reaches_across_a_gap(tmp_path_factory, simulator, cuts):
    table = operate(pi_controller(), 600).assign(load=np.arange(600.0))
    dataset = loop_dataset(tmp_path_factory.mktemp("gaps"), table, list(cuts))
    rows = np.array(dataset.table)
    rows[:, 2] += 1000 * (np.cumsum(rows[:, -1]) - rows[:, -1])  # the load now tells the stretch
    rows[:, 5] = rows[:, 2] + 1
    dataset.table = rows
    log = whole(dataset)
    stretch = log.windows(log.rows, 12)[..., 2] // 1000
    assert (stretch == stretch[:, -1:]).all()
    on_gaps = simulator.on(log)
    for other in (False, True):
        stretches = Stretches.of(on_gaps, longest=100, other=other)
        frames, rows = replayed(on_gaps, stretches.starts.expand(2, -1), stretches.steps)
        counted = on_gaps.scored(frames, on_gaps.steps_left(stretches.starts)).weights[0] > 0
        stretch = log.frames[rows[0], 2] // 1000
        assert (stretch == stretch[:, :1])[counted].all()
        assert len(rows[0][counted].unique()) == counted.sum(), "cases overlap"


def test_episodes_that_were_only_cut_into_pieces_are_joined(tmp_path):
    table = operate(pi_controller(), 300)
    assert int(log_of(tmp_path, table, cuts=[100, 200]).left[0]) == costs(table).count()
