"""One update: the loss's terms, one backward pass, each part's optimizer, and the followers."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.trainers.trainers import OptimizationStepper

from rlpipe.config.optimizers import OptimizerSettings
from rlpipe.config.stage import Section
from rlpipe.errors import DivergenceError
from rlpipe.training.compute.gradients import Gradients, TapedGradients
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.loss import Objective
from rlpipe.training.metrics import Metrics
from rlpipe.training.optimizers import GroupOptimizer

_READ_EVERY = 100
"""Updates between looks at the logged values, each of which makes a GPU wait."""


class Stepper(OptimizationStepper):  # type: ignore[misc]
    def __init__(
        self,
        loss: Objective,
        gradients: Gradients,
        settings: Section,
        plan: ResolvedRuntime,
        metrics: Metrics,
    ) -> None:
        self.updates = 0
        self.plan = plan
        self._loss = loss
        self._gradients = gradients
        self._total = settings.updates
        self._metrics = metrics
        self._optimizers = {
            name: GroupOptimizer(
                name,
                part,
                getattr(settings.optimizers, name, OptimizerSettings()),
                settings.learning_rate,
            )
            for name, part in loss.parts.items()
        }
        self._followers: list[tuple[str, Any, Any, float]] = [
            (f.part, list(f.network.parameters()), loss.parts[f.part].parameters, f.rate)
            for f in loss.followers
        ]
        self._unread: list[tuple[int, tuple[str, ...], Tensor]] = []
        self._nothing = TensorDict()

    def expect_changes(self) -> None:
        """A user's code may change the loss or freeze a network, which a tape would miss."""
        if isinstance(self._gradients, TapedGradients):
            self._gradients = Gradients(self._loss)

    def step(self, trainer: Any, sub_batch: TensorDictBase) -> TensorDictBase:
        with_actor = self._loss.actor_is_due(self.updates)
        names, values = self._gradients(self._loss.batch_type.of(sub_batch), with_actor)
        progress = self.updates / self._total
        self.updates += 1
        self._unread.append((self.updates, names, values))
        reading = self.updates % _READ_EVERY == 0
        with torch.no_grad():
            for name, optimizer in self._optimizers.items():
                if f"loss_{name}" in names:
                    if reading:
                        norm = optimizer.gradient_norm()[None]
                        self._unread.append((self.updates, (f"gradient_norm_{name}",), norm))
                    optimizer.step(progress)
            for part, followers, leaders, rate in self._followers:
                if f"loss_{part}" in names:
                    torch._foreach_lerp_(followers, leaders, rate)
        if reading:
            self.read()
        return self._nothing  # the trainer's own averaging costs more than a small update

    def read(self) -> None:
        """Pass the latest updates' values to the metrics, or raise if one is not finite."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        numbers = iter(torch.cat([values for _, _, values in unread]).tolist())
        for update, names, _ in unread:
            for name, number in zip(names, numbers, strict=False):
                if number - number:
                    raise DivergenceError(
                        f"{name} became {number} in update {update:,}. Lower `learning_rate`, or "
                        "look for extreme values in the log"
                    )
                self._metrics.add(name, number)

    def check(self) -> None:
        """Raise unless all is finite, so that only good states are saved, played or published."""
        self.read()
        for name, optimizer in self._optimizers.items():
            if not all(parameter.isfinite().all() for parameter in optimizer.parameters):
                raise DivergenceError(
                    f"The weights of the {name} are not finite after update {self.updates:,}"
                )

    def state_dict(self) -> dict[str, Any]:
        optimizers = {name: o.state_dict() for name, o in self._optimizers.items()}
        return {"updates": self.updates, "optimizers": optimizers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.updates = state_dict["updates"]
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(state_dict["optimizers"][name])
