"""One update: the loss's terms, one backward pass, each group's optimizer, and the targets."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.optim import Optimizer
from torchrl.trainers.trainers import OptimizationStepper

from rlpipe.config.stage import Section
from rlpipe.errors import DivergenceError, InputError
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.experience.batch import as_tensordict
from rlpipe.training.gradients import Gradients, TapedGradients, Values
from rlpipe.training.loss import Objective, TargetNetwork, Terms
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
        self.optimizers = {
            name: GroupOptimizer(name, group, settings, runtime)
            for name, group in loss.groups.items()
        }
        self._steps_itself = {f"loss_{name}": each for name, each in self.optimizers.items()}
        self._optimizer_ops: list[tuple[Callable[..., Any], list[Tensor]]] = []
        self._targets: list[tuple[TargetNetwork, Any, Any]] = [
            (target, list(target.network.parameters()), loss.groups[target.group].parameters)
            for target in loss.targets
        ]
        self._schedulers = [each.scheduler for each in self.optimizers.values() if each.scheduler]
        self._unread: list[tuple[int, tuple[str, ...], Tensor]] = []
        self._nothing = TensorDict()

    def expect_changes(self) -> None:
        """A user's code may change the loss or freeze a network, which a tape would miss."""
        if isinstance(self.gradients, TapedGradients):
            self.gradients = Gradients(self._loss)

    def share(self, gradients: Callable[[Any, bool], Values], learners: int) -> None:
        if self._loss._forward_hooks:
            raise InputError("A hook that sees the loss's terms needs `runtime.learners: 1`.")
        self.gradients, self.learners = gradients, learners

    def add_terms(self, op: Callable[[TensorDictBase], Terms]) -> None:
        """Each `loss_<group>` that `op` gives joins the algorithm's, whenever that is due."""
        known = [f"loss_{name}" for name in self.optimizers]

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

    def process_terms(self, op: Callable[[TensorDictBase, TensorDictBase], Any]) -> None:
        """As at TorchRL's `process_loss`: `op` is given the batch, and the terms to change."""

        def processed(loss: object, inputs: Any, terms: Terms) -> Any:
            result = op(as_tensordict(inputs[0]), given := TensorDict(terms))
            return dict((result if isinstance(result, TensorDictBase) else given).items())

        self.expect_changes()
        self._loss.register_forward_hook(processed)

    def hand_over(self, op: Callable[..., Any], optimizer: Optimizer) -> None:
        """As at TorchRL's `optimizer`: `op` steps this optimizer's parameters in our place."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self._optimizer_ops.append((op, parameters))
        taken = {each for _, theirs in self._optimizer_ops for each in theirs}
        for name, ours in self.optimizers.items():
            if taken.issuperset(ours.parameters):
                self._steps_itself.pop(f"loss_{name}", None)

    def _call_optimizer_ops(self, trainer: Any, names: tuple[str, ...], values: Tensor) -> None:
        for index, (op, parameters) in enumerate(self._optimizer_ops):
            if any(each.grad is not None for each in parameters):
                # The gradients are there already, so its backward pass ends at these copies.
                terms = dict(zip(names, values.clone().requires_grad_(), strict=True))
                op(TensorDict(terms), trainer.clip_grad_norm, trainer.clip_norm, index)
                for each in parameters:
                    each.grad = None

    def step(self, trainer: Any, sub_batch: Any) -> TensorDictBase:
        with_actor = self._loss.actor_is_due(self.updates)
        if not isinstance(sub_batch, kind := self._loss.batch_type):  # Hooks had it, by its keys.
            sub_batch = kind._make(map(sub_batch.get, kind._fields))
        names, values = self.gradients(sub_batch, with_actor)
        self.updates += 1
        self._unread.append((self.updates, names, values))
        reading = self.updates % _READ_EVERY == 0
        self._call_optimizer_ops(trainer, names, values)
        with torch.no_grad():
            for term, optimizer in self._steps_itself.items():
                if term in names:
                    if reading:
                        name = term.replace("loss_", "gradient_norm_", 1)
                        norm = optimizer.gradient_norm()[None]
                        self._unread.append((self.updates, (name,), norm))
                    optimizer.step()
            for scheduler in self._schedulers:
                scheduler.step()
            for target, weights, sources in self._targets:
                if target.interval:
                    if self.updates % target.interval == 0:
                        torch._foreach_copy_(weights, sources)
                elif f"loss_{target.group}" in names:
                    torch._foreach_lerp_(weights, sources, target.rate)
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
        for name, optimizer in self.optimizers.items():
            if not all(parameter.isfinite().all() for parameter in optimizer.parameters):
                raise DivergenceError(
                    f"The weights of the {name} are not finite after update {self.updates:,}"
                )

    def state_dict(self) -> dict[str, Any]:
        optimizers = {name: o.state_dict() for name, o in self.optimizers.items()}
        return {"updates": self.updates, "optimizers": optimizers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.updates = state_dict["updates"]
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state_dict["optimizers"][name])
