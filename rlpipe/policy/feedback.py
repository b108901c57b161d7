"""The actor for a plant: a linear clone of the logging controller, and a correction to it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlpipe.config.control import NetworkSettings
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
        # With no setpoint, the levels must stand in for errors.
        self.skipped = levels if errors else 0
        filters = torch.randn(inputs - self.skipped, self.count + actions) * inputs**-0.5
        filters[:errors] *= inputs**0.5 / 2
        filters[:, self.count :] = 0
        self.filters = nn.Parameter(filters)
        """The last give a move directly."""
        self.log_std = nn.Parameter(torch.zeros(actions))
        self.register_buffer("cloned", torch.zeros(inputs, actions))
        self.register_buffer("cloned_bias", torch.zeros(actions))
        self.register_buffer("has_clone", torch.zeros(()))
        self.register_buffer("unit", torch.full((actions,), 0.1))
        with torch.no_grad():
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
        """The move, and the body's share of the log standard deviation."""
        levels, changes = torch.split(features, [self.levels, features.shape[1] - self.levels], 1)
        filtered = (changes if self.skipped else features) @ self.filters
        signals, linear = torch.split(filtered, [self.count, self.actions], 1)
        outputs = self.body(torch.cat([levels, signals], 1)).view(-1, self.count + 2, self.actions)
        gains, offset, spread = outputs.split([self.count, 1, 1], 1)
        scheduled = (gains.tanh() * signals[..., None]).sum(1)
        correction = (linear + scheduled).add(offset.squeeze(1), alpha=_OFFSET)
        cloned = torch.addmm(self.cloned_bias, features, self.cloned)
        return torch.addcmul(cloned, correction, self.unit), spread.squeeze(1)
