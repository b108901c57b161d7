"""The actor for a plant: a linear clone of the logging controller, and a correction to it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlpipe.config.network import NetworkSettings
from rlpipe.policy.bodies import Factory, make_body
from rlpipe.policy.networks import LOG_STD_RANGE, Actor

_OFFSET = 0.1
"""The constant term learns slowly, since it shifts where the loop settles."""


class FeedbackActor(Actor):
    """A linear controller whose gains a network schedules. The correction starts at zero.

    A few learned filters sum up the errors and recent changes. The network sees them and the
    levels, and gives a gain for each. They are zero at rest, so the clone's integral action stays.
    """

    cloned: Tensor
    cloned_bias: Tensor
    has_clone: Tensor
    unit: Tensor
    """The size of a usual logged move, in which the correction is counted."""
    filtered: Tensor
    """1 for the features that the filters see. With no setpoint, levels stand in for errors."""

    def __init__(
        self,
        inputs: int,
        actions: int,
        network: NetworkSettings,
        factory: Factory | None = None,
        *,
        levels: int,
        errors: int,
    ) -> None:
        nn.Module.__init__(self)
        self.actions, self.levels, self.count = actions, levels, 4 + 4 * actions
        outputs = actions * (self.count + 2)
        self.body = make_body("actor", levels + self.count, outputs, network, factory)
        self.filters = nn.Parameter(torch.randn(inputs, self.count) * inputs**-0.5)
        self.gains = nn.Parameter(torch.zeros(inputs, actions))
        self.log_std = nn.Parameter(torch.zeros(actions))
        self.register_buffer("cloned", torch.zeros(inputs, actions))
        self.register_buffer("cloned_bias", torch.zeros(actions))
        self.register_buffer("has_clone", torch.zeros(()))
        self.register_buffer("unit", torch.full((actions,), 0.1))
        filtered = torch.arange(inputs) >= (levels if errors else 0)
        self.register_buffer("filtered", filtered.float()[:, None], persistent=False)
        with torch.no_grad():
            self.filters[levels : levels + errors] *= inputs**0.5 / 2
            for tensor in self.body.layer(-1):
                tensor.zero_()

    @torch.no_grad()
    def start_as(self, weights: Tensor, bias: Tensor, unit: Tensor) -> None:
        self.cloned.copy_(weights)
        self.cloned_bias.copy_(bias)
        self.unit.copy_(unit)
        self.log_std.copy_(unit.log().clamp_min(LOG_STD_RANGE[0] + 0.5))
        self.has_clone.fill_(1)

    def clone(self, features: Tensor) -> Tensor:
        """The logging controller's move, which no training changes."""
        return torch.addmm(self.cloned_bias, features, self.cloned).clamp(-1, 1)

    def act(self, observation: Tensor) -> Tensor:
        return functional.hardtanh(self._outputs(observation)[0])

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        move, spread = self._outputs(observation)
        mean = torch.atanh(functional.hardtanh(move, -0.999, 0.999))
        return mean, functional.hardtanh(spread + self.log_std, *LOG_STD_RANGE)

    def _outputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        learned = torch.cat([self.filters, self.gains], 1) * self.filtered
        signals, linear = (features @ learned).split([self.count, self.actions], 1)
        outputs = self.body(torch.cat([features[:, : self.levels], signals], 1))
        gains, offset, spread = outputs.view(-1, self.actions, self.count + 2).split(
            [self.count, 1, 1], 2
        )
        scheduled = (gains.tanh() * signals[:, None]).sum(2)
        correction = (linear + scheduled).add(offset.squeeze(2), alpha=_OFFSET)
        cloned = torch.addmm(self.cloned_bias, features, self.cloned)
        return torch.addcmul(cloned, correction, self.unit), spread.squeeze(2)
