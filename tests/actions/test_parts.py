"""An action's parts, and the function that applies their limits."""

import numpy as np
import pytest
import torch

from rlpipe.spaces.action import Action, Part

NAN = float("nan")
PLANT = Action.of(
    Part.choice([0, 1, 2, 3], name="stages", max_move=1, min_hold=3),
    Part(name="valve", low=0, high=100, max_move=5),
    Part(name="setpoint", low=0, high=1, step=0.1, max_move=0.25),
    Part.choice([0, 30, 45.5], name="fan"),
)


@pytest.mark.parametrize(
    ("wanted", "position", "held", "applied"),
    [
        ([2.6, 120, 0.26, 40], [NAN] * 4, 0, [3, 100, 0.3, 45.5]),
        ([3, 90, 0.9, 14], [1, 50, 0.2, 30], 3, [2, 55, 0.4, 0]),
        ([3, 0, 0, 16], [1, 50, 0.7, 0], 2, [1, 45, 0.5, 30]),
        ([0, 200, 1, -9], [7, 130, 0.33, 0], 0, [3, 100, 0.5, 0]),
    ],
)
def test_whatever_is_wanted_the_limits_hold(wanted, position, held, applied):
    arrays = [np.array([each], float) for each in (wanted, position, [held] * 4)]
    assert PLANT.apply(*arrays).tolist() == [applied]
    tensors = [torch.tensor(each, dtype=torch.float32) for each in arrays]
    assert PLANT.apply(*tensors, xp=torch).tolist() == np.float32([applied]).tolist()


def test_a_run_of_random_wishes_keeps_every_limit():
    random, steps = np.random.default_rng(0), [np.full((50, 4), NAN)]
    for _ in range(60):
        wanted = random.uniform(-1, 2, (50, 4)) * PLANT.high
        steps.append(PLANT.apply(wanted, steps[-1], PLANT.stood(np.stack(steps, 1))))
    run = np.stack(steps[1:], 1)
    assert set(run[..., 0].flat) == {0, 1, 2, 3}
    assert set(run[..., 2].flat) == {n / 10 for n in range(11)}
    assert abs(np.diff(run, axis=1)).max((0, 1)) == pytest.approx([1, 5, 0.2, 45.5])
    assert min(np.diff(np.flatnonzero(np.diff(one, prepend=-1))).min() for one in run[..., 0]) == 3


def test_encoding_puts_amounts_first_and_can_be_undone():
    values = np.array([[2, 40, 0.3, 45.5], [NAN, 7, 0, 0]])
    encoded = PLANT.encode(values)
    assert encoded.tolist() == [[40, 0.3, 0, 0, 1, 0, 0, 0, 1], [7, 0, 0, 0, 0, 0, 1, 0, 0]]
    np.testing.assert_array_equal(PLANT.decode(encoded), values)


def test_gradients_pass_through_rounding_but_not_through_a_limit():
    wanted = torch.tensor([[1.2, 120, 0.26, 40]], requires_grad=True)
    PLANT.apply(wanted, xp=torch).sum().backward()
    assert wanted.grad.tolist() == [[1, 0, 1, 1]]


def test_actions_that_had_one_kind_still_open():
    gears = Action.model_validate({"kind": "discrete", "size": 3, "start": -1, "names": ["gear"]})
    assert gears == Action.choice(3, -1, "gear")
    stored = {"kind": "continuous", "size": 2, "low": [0, 0], "high": [1, 2], "shape": [2, 1]}
    assert Action.model_validate(stored).for_env(np.array([5, 5])).tolist() == [[1], [2]]
