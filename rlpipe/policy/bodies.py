"""What computes a network: our stacked MLP, or modules from the user's `network.factory`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from rlpipe.config.network import NetworkSettings
from rlpipe.errors import InputError
from rlpipe.policy.layers import StackedMLP

Factory = Callable[[str, int, int], nn.Module]
"""Given a role (`actor`, `critic` or `value`) and two sizes, a module from rows to rows."""


class UsersBody(nn.Module):
    """The user's modules, behind `StackedMLP`'s interface."""

    def __init__(
        self, factory: Factory, role: str, members: int, inputs: int, outputs: int
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.members = nn.ModuleList(_made(factory, role, inputs, outputs) for _ in range(members))
        self.gain = nn.Parameter(torch.ones(members, 1, outputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        """Only the last layer is ours. It lets learners set where the outputs start."""
        assert index == -1
        return self.gain, self.bias

    def forward(self, inputs: Tensor, frozen: bool = False, only: Tensor | None = None) -> Tensor:
        if frozen:
            detached = {name: weight.detach() for name, weight in self.named_parameters()}
            values: Tensor = torch.func.functional_call(self, detached, (inputs, False, only))
            return values
        values = torch.stack([member(inputs) for member in self.members]) * self.gain + self.bias
        return values if only is None else values[only]


def _made(factory: Factory, role: str, inputs: int, outputs: int) -> nn.Module:
    call = f"network.factory({role!r}, {inputs}, {outputs})"
    try:
        module: object = factory(role, inputs, outputs)
        if not isinstance(module, nn.Module):
            raise TypeError(f"it returned a {type(module).__name__} and not a torch.nn.Module")
        # For good: an actor must be the same function when it collects, learns and serves.
        module.eval()
        with torch.no_grad():
            shape = tuple(module(torch.zeros(2, inputs)).shape)  # also sizes lazy layers
            remembers = shape == (2, outputs) and _mixes_rows(module, inputs)
    except Exception as error:
        raise InputError(f"{call} failed: {type(error).__name__}: {error}") from error
    if shape != (2, outputs):
        raise InputError(f"{call} must map (rows, {inputs}) to (rows, {outputs}): got {shape}.")
    if remembers:
        raise InputError(
            f"The output of {call} for a row depends on more than that row, as a recurrent "
            "layer's does. The rows of a batch are unrelated steps. To let the policy see earlier "
            "steps, set `history`."
        )
    return module


def _mixes_rows(module: nn.Module, inputs: int) -> bool:
    """Whether a row's output changes with its neighbours, or from one call to the next."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    # A layer that starts at zero would hide what comes before it.
    awake = {name: draw(p.shape).to(p) for name, p in module.named_parameters() if not p.any()}
    rows, others = draw(3, inputs), draw(3, inputs)
    others[1] = rows[1]
    first, second = (torch.func.functional_call(module, awake, x)[1] for x in (rows, others))
    return not torch.allclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True)


def make_body(
    role: str, inputs: int, outputs: int, network: NetworkSettings, factory: Factory | None
) -> StackedMLP | UsersBody:
    members = network.critics if role == "critic" else 1
    if factory:
        return UsersBody(factory, role, members, inputs, outputs)
    layer_norm = network.layer_norm and role != "actor"
    return StackedMLP(members, inputs, network.hidden, outputs, layer_norm)
