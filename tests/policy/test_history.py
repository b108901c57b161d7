import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from rlpipe import load_controller
from rlpipe.config.control import NetworkSettings
from rlpipe.control import Status
from rlpipe.data.dataset import Layout
from rlpipe.data.windows import windows_of
from rlpipe.errors import InputError
from rlpipe.policy.agent import Agent, save_agent
from rlpipe.policy.controller import LiveController
from rlpipe.policy.export import to_onnx
from rlpipe.policy.exported import ExportedPolicy
from rlpipe.policy.header import Header, Scaling
from rlpipe.policy.history import History, Limits, Pair
from rlpipe.policy.policy import load_policy
from rlpipe.policy.scaler import Scaler
from rlpipe.spaces.action import Action, Part
from rlpipe.spaces.specs import ObservationPart, ObservationSpec, Spaces

TAGS = ObservationSpec.vector(2, ("temp", "temp_sp"))
VALVE = Action.box((0,), (100,), names=("valve",))
GEARS = Action.choice(3, start=1, name="gear")
NESTED = ObservationSpec(
    parts=(ObservationPart(path=("goal",), shape=(1,)), ObservationPart(path=("t",), shape=()))
)


def header_of(steps=3, action=VALVE, observation=TAGS, **more):
    moves, width = action.kind == "continuous", action.size
    history = steps and History(
        steps=steps,
        pairs=(Pair(reading=0, setpoint=1), Pair(reading=0, level=65)),
        mean=(60, 60, *[50 * moves] * width),
        spread=(5, 5, *[20 if moves else 1] * width, 2, 4, 0.5, 0.25, *[2] * width),
        rest=(40 * moves,) * width,
        move_scale=(8,) if moves else None,
        feedback=moves and steps > 1,
        logged_low=(50, 50),
        logged_high=(70, 70),
    )
    return Header(
        algorithm="bc",
        spaces=Spaces(observation=observation, action=action),
        network=NetworkSettings(hidden=(16,)),
        scaling=Scaling(observation_mean=[60, 60], observation_std=[5, 5], reward_scale=1),
        gamma=0.9,
        history=history or None,
        limits=Limits(
            action=Action.of(Part(name=action.parts[0].name, low=10, high=90, max_move=5))
        )
        if moves and steps
        else None,
        **more,
    )


def checkpoint(folder, *arguments, spread=0.3, **more):
    header = header_of(*arguments, **more)
    torch.manual_seed(0)
    agent, file = Agent(header), folder / f"{len(list(folder.iterdir()))}.safetensors"
    with torch.no_grad():
        for parameter in agent.policy.parameters():
            parameter.normal_(0, spread)
    if header.history and header.history.feedback:
        gains = torch.zeros(header.inputs, 1)
        gains[3] = 0.01  # A move of 0.04 for each degree of error.
        agent.actor.start_as(gains, torch.zeros(1), torch.full((1,), 0.1))
    save_agent(file, header, agent.state_dict())
    return file


@pytest.fixture(params=["torch", "onnx"])
def model(request):
    return load_policy if request.param == "torch" else lambda file: ExportedPolicy(to_onnx(file))


def wander(count, seed=0):
    values = 60 + np.random.default_rng(seed).normal(0, 0.5, (count, 2)).cumsum(0).clip(-8, 8)
    return [{"temp": temp, "temp_sp": setpoint} for temp, setpoint in values.tolist()]


def test_features_are_levels_errors_and_changes():
    header = header_of()
    window = np.float32([[[60, 62, 40], [61, 62, 44], [63, 61, 42]]])
    expected = [0.6, 0.2, -0.4, -2 / 2, 2 / 4, 2 / 0.5, -1 / 0.25, -2 / 2, 1 / 0.5, 0, 4 / 2]
    features = Scaler(header).observation(torch.from_numpy(window))
    np.testing.assert_allclose(features[0], expected, rtol=1e-6)


@pytest.mark.parametrize("rest", [None, (7.0,)])
def test_a_window_never_reaches_into_another_episode(rest):
    layout, random = Layout.of(Spaces(observation=TAGS, action=VALVE)), np.random.default_rng(0)
    table = random.random((200, layout.width), np.float32)
    table[:, layout.last] = table[:, layout.last] < 0.25
    expected, steps = [], []
    for row in table:
        before = steps[-1][1] if steps else rest or row[layout.action]
        steps.append((np.append(row[layout.observation], before), row[layout.action]))
        expected.append(([steps[0][0]] * 4 + [step for step, _ in steps])[-4:])
        steps = [] if row[layout.last] else steps
    np.testing.assert_array_equal(windows_of(table, layout, np.arange(200), 4, rest), expected)


@pytest.mark.parametrize("steps", [1, 4])
def test_a_controller_acts_as_the_policy_does_on_the_log_s_windows(tmp_path, model, steps):
    file, readings = checkpoint(tmp_path, steps), wander(60)
    controller, layout = LiveController(model(file)), Layout.of(header_of().spaces)
    answers = [controller.step(readings[0] | {"valve": 71.3})]
    answers += [controller.step(each) for each in readings[1:]]
    actions = [answer.action["valve"] for answer in answers]
    table = np.zeros((60, layout.width), np.float32)
    table[:, layout.observation] = [list(each.values()) for each in readings]
    table[:, layout.action] = np.array(actions)[:, None]
    expected = load_policy(file).on_windows(
        windows_of(table, layout, np.arange(60), steps, (71.3,))
    )
    np.testing.assert_allclose(actions, expected[:, 0], atol=1e-3)
    assert {answer.status for answer in answers} == {"ok"}
    assert np.std(actions) > 1


def test_limits_hold_and_actions_are_finite_whatever_is_read(tmp_path, model):
    controller, random = (
        LiveController(model(checkpoint(tmp_path, spread=3))),
        np.random.default_rng(0),
    )
    odd = [math.nan, math.inf, -3e38, 3e38, 1e300, 10**400, None, 0]
    actions = [controller.step({"temp": 60, "temp_sp": 60, "valve": 51.3}).action["valve"]]
    for each in wander(300):
        damaged = {
            k: odd[random.integers(8)] if random.random() < 0.1 else v for k, v in each.items()
        }
        actions.append(controller.step(damaged).action["valve"])
    assert 10 <= min(actions) < max(actions) <= 90
    assert np.abs(np.diff([51.3, *actions])).max() == pytest.approx(5, abs=1e-12)


@pytest.mark.parametrize("lost", [{"temp": math.nan}, {"temp": None}, {"valve": math.inf}])
def test_a_lost_reading_holds_the_action_and_cuts_the_history(tmp_path, model, lost):
    policy, readings = model(checkpoint(tmp_path)), wander(9)
    controller, fresh = LiveController(policy), LiveController(policy)
    readings[0] |= {"valve": 50}
    before = [controller.step(each) for each in readings[:5]][-1]
    held = controller.step(readings[5] | lost)
    assert (held.action, held.status) == (before.action, "fallback")
    assert next(iter(lost)) in held.reason
    assert controller.step(readings[6]) == fresh.step(readings[6] | held.action)
    assert controller.step(readings[7]) == fresh.step(readings[7])


def test_far_outside_the_log_the_clone_acts(tmp_path, model):
    controller = LiveController(model(checkpoint(tmp_path)))
    answer = controller.step({"temp": 80, "temp_sp": 60, "valve": 50})
    assert (answer.action["valve"], answer.status) == (pytest.approx(50 - 0.8), "fallback")
    assert "temp = 80" in answer.reason
    assert controller.step({"temp": 72, "temp_sp": 60}).status == "ok"


def test_on_demand_the_clone_acts_or_else_the_action_is_held(tmp_path, model):
    readings = {"temp": 64, "temp_sp": 60, "valve": 50}
    for steps, expected in [(3, 50 - 0.16), (0, 50)]:
        answer = LiveController(model(checkpoint(tmp_path, steps))).step(
            readings, demand=Status.CLONE
        )
        assert answer[:2] == ({"valve": pytest.approx(expected)}, "fallback")


def test_a_reading_that_is_no_number_is_refused_and_harms_nothing(tmp_path):
    file, readings = checkpoint(tmp_path), wander(2)
    readings[0] |= {"valve": 50}
    controller, twin = load_controller(file), load_controller(file)
    assert controller.step(readings[0]) == twin.step(readings[0] | {"note": "unknown names pass"})
    with pytest.raises(InputError, match="'temp' should be a number"):
        controller.step(readings[1] | {"temp": "hot"})
    assert controller.step(readings[1]) == twin.step(readings[1])
    with pytest.raises(InputError, match="load_controller"):
        load_policy(file)([60, 60])


@pytest.mark.parametrize(("old", "new"), [(6, 3), (3, 6), (1, 3), (0, 3)])
def test_a_swap_keeps_the_position_and_the_history_that_fits(tmp_path, old, new):
    controller, policy = (
        load_controller(checkpoint(tmp_path, old)),
        load_policy(checkpoint(tmp_path, new)),
    )
    readings = [each | {"valve": 40 + n} for n, each in enumerate(wander(10))]
    last = [controller.step(each) for each in readings[:-1]][-1]
    controller.swap(policy)
    witness = LiveController(policy)
    for each in readings[9 - max(old - 1, 0) : -1]:
        witness.step(each)
    del readings[-1]["valve"]
    assert controller.step(readings[-1]) == witness.step(readings[-1] | last.action)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("greedy", [False, True])
def test_discrete_actions_keep_their_mask_and_are_held(tmp_path, steps, greedy):
    file = checkpoint(tmp_path, steps, GEARS, masked=True, greedy=greedy, spread=1)
    ours, theirs = load_controller(file), LiveController(ExportedPolicy(to_onnx(file)))
    gears = []
    for number, each in enumerate(wander(40)):
        mask = np.arange(3) != number % 3
        answer = ours.step(each, mask)
        assert answer == theirs.step(each | {"action_mask": mask.tolist()})
        assert mask[answer.action["gear"] - 1]
        gears.append(answer.action["gear"])
    assert len(set(gears)) > 1
    for controller in (ours, theirs):
        assert controller.step({"gear": 2})[:2] == ({"gear": 2}, "fallback")
        assert controller.step({}, [1, 0, 0]).action == {"gear": 1}


def test_nested_and_unnamed_observations_are_taken_whole_or_by_name(tmp_path):
    file = checkpoint(tmp_path, 3, VALVE.named([None]), NESTED)
    forms = [{"goal": [61], "t": 58, "action": [40]}, {"goal[0]": 61, "t": 58}, np.array([61, 58])]
    answers = [load_controller(file).step(form) for form in forms]
    assert answers[0] == answers[1] == answers[2]
    assert (list(answers[0].action), answers[0].status) == (["action[0]"], "ok")


def test_a_network_that_gives_nan_is_held(tmp_path):
    file = checkpoint(tmp_path)
    policy = load_policy(file)
    for parameter in policy.module.actor.parameters():
        parameter.fill_(math.nan)
    answer = LiveController(policy).step({"temp": 60, "temp_sp": 61, "valve": 33.3})
    assert answer[:2] == ({"valve": 33.3}, "fallback")


def test_an_export_is_served_without_torch(tmp_path):
    file = checkpoint(tmp_path)
    (tmp_path / "policy.onnx").write_bytes(to_onnx(file))
    program = """import sys
from rlpipe.policy.controller import LiveController
from rlpipe.policy.exported import ExportedPolicy
model = ExportedPolicy(open(sys.argv[1], "rb").read())
answer = LiveController(model).step([58, 61])
print(answer.action["valve"], *{"torch", "onnx", "pandas", "gymnasium"} & set(sys.modules))"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "policy.onnx"])
    expected = load_controller(file).step([58, 61]).action["valve"]
    assert float(printed) == pytest.approx(expected, abs=1e-4)
