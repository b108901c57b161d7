import typing

import pytest
import torch
from torch import nn

from rlpipe.config.optimizers import OptimizerSettings
from rlpipe.config.stage import OfflineSettings
from rlpipe.errors import InputError
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.loss import ParameterGroup
from rlpipe.training.optimizers import GroupOptimizer
from rlpipe.training.state import pack, unpack

NAMES = typing.get_args(OptimizerSettings.model_fields["name"].annotation)


def section(**actor):
    return OfflineSettings(algorithm="", steps=3, learning_rate=0.1, optimizers={"actor": actor})


def optimizer_for(weights, **settings):
    return GroupOptimizer("actor", ParameterGroup([weights]), section(**settings))


@pytest.mark.parametrize("name", NAMES)
def test_each_optimizer_is_torchs_also_across_a_checkpoint(name):
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(2, 3, 4))
    theirs = nn.Parameter(ours.detach().clone())
    optimizer, oracle = optimizer_for(ours, name=name), getattr(torch.optim, name)([theirs], lr=0.1)
    for _ in range(5):
        ours.grad = torch.randn(2, 3, 4)
        theirs.grad = ours.grad.clone()
        with torch.no_grad():
            optimizer.step()
        oracle.step()
        state, optimizer = pack(optimizer.state_dict()), optimizer_for(ours, name=name)
        optimizer.load_state_dict(unpack(state))
    torch.testing.assert_close(ours, theirs)


def kernels_adam(parameters, threads=1):
    runtime = ResolvedRuntime(
        device="cpu", threads=threads, precision="float32", kernel="sparse", compile=False
    )
    return GroupOptimizer("actor", ParameterGroup(parameters), section(), runtime)


def test_the_kernels_adam_is_torchs_on_any_threads_and_takes_over_its_state(kernel_or_skip):
    kernel_or_skip("sparse")
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(), (3, 37), (5,)]]
    theirs, *ours = ([nn.Parameter(each.clone()) for each in start] for _ in range(3))
    oracle = torch.optim.Adam(theirs, lr=0.1)
    optimizers = [GroupOptimizer("actor", ParameterGroup(each), section()) for each in ours]
    kept = [torch.empty(()), torch.empty(37, 3).t(), torch.empty(5)]
    for step in range(9):
        if step == 2:
            states = [pack(optimizer.state_dict()) for optimizer in optimizers]
            optimizers = [kernels_adam(ours[0]), kernels_adam(ours[1], threads=3)]
            for optimizer, state in zip(optimizers, states, strict=True):
                optimizer.load_state_dict(unpack(state))
        if step == 5:  # from a transposed gradient to one that needs no copy
            kept[1] = torch.empty(3, 37)
        for gradient, *parameters in zip(kept, theirs, *ours, strict=True):
            gradient.normal_()
            for parameter in parameters:
                parameter.grad = gradient if step >= 2 else gradient.contiguous()
        oracle.step()
        with torch.no_grad():
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(ours[0], theirs)
    assert all(map(torch.equal, *ours))


@pytest.mark.parametrize(
    ("settings", "moved"),
    [
        ({}, [0.3, 0.4]),
        ({"learning_rate": 1}, [3, 4]),
        ({"clip_norm": 1}, [0.06, 0.08]),
        ({"clip_value": 3.5}, [0.3, 0.35]),
        ({"schedule": "linear"}, [0.2, 0.8 / 3]),
        ({"schedule": "cosine"}, [0.225, 0.3]),
    ],
)
def test_rates_schedules_and_clipping(settings, moved):
    weights = nn.Parameter(torch.zeros(2))
    weights.grad = -torch.tensor([3.0, 4.0])
    optimizer = optimizer_for(weights, name="SGD", **settings)
    assert optimizer.gradient_norm() == 5
    if optimizer.scheduler:
        optimizer.scheduler.step()  # a third of the way
    optimizer.step()
    assert weights.tolist() == pytest.approx(moved, rel=1e-5)


def test_an_unknown_option_is_named():
    with pytest.raises(InputError, match=r"pretrain.optimizers.actor.options.*weight_decy"):
        optimizer_for(nn.Parameter(torch.zeros(1)), options={"weight_decy": 1})
