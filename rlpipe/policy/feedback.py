"""The actor for a plant: a linear clone of the logging controller, and a correction to it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlpipe.config.control import NetworkSettings
from rlpipe.policy.bodies import Factory, make_body
from rlpipe.policy.history import FAR, History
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
        factory: Factory | None,
        history: History,
    ) -> None:
        nn.Module.__init__(self)
        levels, errors = history.levels, len(history.pairs)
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
        scheduled, offset, spread = self._correction(features)
        cloned = torch.addmm(self.cloned_bias, features, self.cloned)
        return torch.addcmul(cloned, scheduled + offset, self.unit), spread

    def _correction(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its part that is zero at rest, its constant term, and the spread."""
        levels, changes = torch.split(features, [self.levels, features.shape[1] - self.levels], 1)
        filtered = (changes if self.skipped else features) @ self.filters
        signals, linear = torch.split(filtered, [self.count, self.actions], 1)
        outputs = self.body(torch.cat([levels, signals], 1)).view(-1, self.count + 2, self.actions)
        gains, offset, spread = outputs.split([self.count, 1, 1], 1)
        scheduled = (gains.tanh() * signals[..., None]).sum(1)
        return linear + scheduled, _OFFSET * offset.squeeze(1), spread.squeeze(1)


class TunedActor(FeedbackActor):
    """The same on top of tuned PID loops. An action with no loop keeps its clone.

    A loop's correction has no constant term, so it settles at its setpoint under any steady load.
    It fades as the readings leave the logged range, and leaves the PID to act alone there.
    """

    tuned: Tensor
    has_loop: Tensor
    middle: Tensor
    reach: Tensor
    """Each reading's feature in the middle of its logged range, and one over that range."""

    def __init__(
        self,
        inputs: int,
        actions: int,
        network: NetworkSettings,
        factory: Factory | None,
        history: History,
    ) -> None:
        super().__init__(inputs, actions, network, factory, history)
        tuned, has_loop = torch.zeros(inputs, actions), torch.zeros(actions)
        for loop in history.loops:
            tuned[:, loop.action] = torch.tensor(history.weights_of(loop))
            has_loop[loop.action] = 1
        ranges = torch.tensor([history.logged_low, history.logged_high])
        mean, spread = (torch.tensor(x[: history.readings]) for x in (history.mean, history.spread))
        low, high = (ranges - mean) / spread
        derived = {"tuned": tuned, "has_loop": has_loop, "middle": (low + high) / 2}
        for name, values in (derived | {"reach": 1 / (high - low).clamp_min(1)}).items():
            self.register_buffer(name, values, persistent=False)  # The header has them.

    def linear(self, features: Tensor, tuned: Tensor) -> Tensor:
        cloned = torch.addmm(self.cloned_bias, features, self.cloned)
        return torch.addmm(cloned * (1 - self.has_loop), features, tuned)

    def _outputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        scheduled, offset, spread = self._correction(features)
        away = (features[:, : len(self.middle)].detach() - self.middle).abs() * self.reach
        fade = (1 - (away.amax(1, keepdim=True) - 0.5) / FAR).clamp(0, 1)
        correction = fade * torch.addcmul(scheduled, offset, 1 - self.has_loop)
        return torch.addcmul(self.linear(features, self.tuned), correction, self.unit), spread
