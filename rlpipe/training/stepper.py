"""One update: the loss's terms, one backward pass, each group's optimizer, and the targets."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.trainers.trainers import OptimizationStepper

from rlpipe.config.stage import Section
from rlpipe.errors import DivergenceError, InputError
from rlpipe.training.compute.gradients import Gradients, TapedGradients, Values
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.experience.batch import as_tensordict
from rlpipe.training.loss import Objective, Terms
from rlpipe.training.metrics import Metrics
from rlpipe.training.optimizers import GroupOptimizer

_READ_EVERY = 100
"""Updates between looks at the logged values, each of which makes a GPU wait."""


class Stepper(OptimizationStepper):  # type: ignore[misc]
    def __init__(
        self,
        loss: Objective,
        gradients: Callable[[Any, bool], Values],
        settings: Section,
        runtime: ResolvedRuntime,
        metrics: Metrics,
    ) -> None:
        self.updates = 0
        self.learners = 1
        self.runtime = runtime
        self._loss = loss
        self.gradients = gradients
        self._metrics = metrics
        self._optimizers = {
            name: GroupOptimizer(name, group, settings, runtime)
            for name, group in loss.groups.items()
        }
        self._targets: list[tuple[str, Any, Any, float]] = [
            (t.group, list(t.network.parameters()), loss.groups[t.group].parameters, t.rate)
            for t in loss.targets
        ]
        self._unread: list[tuple[int, tuple[str, ...], Tensor]] = []
        self._nothing = TensorDict()

    def expect_changes(self) -> None:
        """A user's code may change the loss or freeze a network, which a tape would miss."""
        if isinstance(self.gradients, TapedGradients):
            self.gradients = Gradients(self._loss)

    def share(self, gradients: Callable[[Any, bool], Values], learners: int) -> None:
        if self._loss._forward_hooks:
            raise InputError("A hook at `loss_terms` needs `runtime.learners: 1`.")
        self.gradients, self.learners = gradients, learners

    def add_terms(self, op: Callable[[TensorDictBase], Terms]) -> None:
        """Each `loss_<group>` that `op` gives joins the algorithm's, whenever that is due."""
        known = [f"loss_{name}" for name in self._optimizers]

        def with_more(loss: object, inputs: Any, terms: Terms) -> Terms:
            for name, term in op(as_tensordict(inputs[0])).items():
                if not name.startswith("loss_"):
                    terms[name] = term
                elif name not in known:
                    raise InputError(f"A hook gave `{name}`. The losses are {', '.join(known)}.")
                elif name in terms:
                    terms[name] = terms[name] + term
            return terms

        self.expect_changes()
        self._loss.register_forward_hook(with_more)

    def step(self, trainer: Any, sub_batch: TensorDictBase) -> TensorDictBase:
        with_actor = self._loss.actor_is_due(self.updates)
        kind = self._loss.batch_type
        names, values = self.gradients(kind._make(map(sub_batch.get, kind._fields)), with_actor)
        self.updates += 1
        self._unread.append((self.updates, names, values))
        reading = self.updates % _READ_EVERY == 0
        with torch.no_grad():
            for name, optimizer in self._optimizers.items():
                if f"loss_{name}" in names:
                    if reading:
                        norm = optimizer.gradient_norm()[None]
                        self._unread.append((self.updates, (f"gradient_norm_{name}",), norm))
                    optimizer.step()
                if optimizer.scheduler:
                    optimizer.scheduler.step()
            for group, targets, sources, rate in self._targets:
                if f"loss_{group}" in names:
                    torch._foreach_lerp_(targets, sources, rate)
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
        """Raise unless all is finite, so that no broken state is saved, evaluated or published."""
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
