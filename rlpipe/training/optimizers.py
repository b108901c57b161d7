"""Each group's optimizer, with its schedule and clipping."""

import operator
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, LRScheduler

from rlpipe.config.optimizers import OptimizerSettings, SchedulerSettings
from rlpipe.config.stage import Section
from rlpipe.errors import InputError
from rlpipe.plugins import import_named
from rlpipe.training.compute.native import words
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.compute.sparse_mlp import library
from rlpipe.training.loss import ParameterGroup
from rlpipe.training.state import pack

_SCHEDULERS: dict[str, Any] = {
    "linear": lambda optimizer, updates: LinearLR(optimizer, 1.0, 0.0, updates),
    "cosine": CosineAnnealingLR,
}


class GroupOptimizer:
    def __init__(
        self,
        name: str,
        group: ParameterGroup,
        section: Section,
        runtime: ResolvedRuntime | None = None,
    ) -> None:
        self.parameters = group.parameters
        self._settings = settings = getattr(section.optimizers, name, OptimizerSettings())
        self._clip_norm = settings.clip_norm or group.clip_norm
        rate = settings.learning_rate or group.learning_rate or section.learning_rate
        place = f"{section.stage}.optimizers.{name}"
        if settings.name != "Adam" or settings.named or settings.options or settings.scheduler:
            self.optimizer = _made(settings, place, Optimizer, self.parameters, lr=rate)
        else:
            self.optimizer = fast_adam(self.parameters, rate, runtime)
        # A scheduler counts the stage's updates, also those before this group's first.
        self.optimizer._opt_called = True
        if own := settings.scheduler:
            self.scheduler = _made(own, f"{place}.scheduler", LRScheduler, self.optimizer)
        else:
            schedule = _SCHEDULERS.get(settings.schedule or group.schedule)
            self.scheduler = schedule and schedule(
                self.optimizer, section.updates_due(section.ticks)
            )

    def gradient_norm(self) -> Tensor:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        return nn.utils.get_total_norm(gradients)

    def step(self) -> None:
        if self._settings.clip_value:
            nn.utils.clip_grad_value_(self.parameters, self._settings.clip_value)
        if self._clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
        self.optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "rates": [group["lr"] for group in self.optimizer.param_groups],
            "scheduler": self.scheduler and self.scheduler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        for group, rate in zip(self.optimizer.param_groups, state["rates"], strict=True):
            group["lr"] = rate
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])


def _made(
    settings: OptimizerSettings | SchedulerSettings,
    place: str,
    base: type,
    *first: Any,
    **more: Any,
) -> Any:
    """Nothing is called until it is known to be a subclass of `base`."""
    name = settings.named or getattr(settings, "name", "")
    home = "torch.optim" if base is Optimizer else "torch.optim.lr_scheduler"
    kind = import_named(name if ":" in name else f"{home}:{name}", f"{place}.class", settings)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{place}.class: {name} is not a subclass of {home}.{base.__name__}.")
    try:
        return kind(*first, **more | settings.options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{place}.options: {error}") from None


def check_optimizers(section: Section) -> None:
    """Take a step with each, so that one which cannot work is named before any training."""
    for name, _ in section.optimizers:
        weight = nn.Parameter(torch.zeros(1, 1, 1))
        group = GroupOptimizer(name, ParameterGroup([weight]), section)
        weight.grad = torch.ones_like(weight)
        try:
            group.step()
            if group.scheduler:
                group.scheduler.step()
            pack(group.state_dict())
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{section.stage}.optimizers.{name}: {error}. An optimizer and a scheduler must "
                "step with no arguments, and keep only tensors, numbers, text, lists and dicts."
            ) from None


class JointOptimizer(Optimizer):
    """All groups' optimizers as one, for TorchRL's hooks. Their state is saved by the stepper."""

    def __init__(self, groups: Iterable[GroupOptimizer]) -> None:
        self._groups, self._opt_called = list(groups), True
        self.defaults = {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [each for group in self._groups for each in group.optimizer.param_groups]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self._groups:
            if any(parameter.grad is not None for parameter in group.parameters):
                group.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self._groups:
            group.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {}


class _FusedAdam(Optimizer):
    """`torch.optim.Adam(fused=True)` without its bookkeeping, which outweighs small networks."""

    def __init__(self, parameters: list[nn.Parameter], rate: float) -> None:
        super().__init__(parameters, {"lr": rate})
        self._parameters: list[Tensor] = list(parameters)
        self._means = [torch.zeros_like(p) for p in parameters]
        self._squares = [torch.zeros_like(p) for p in parameters]
        self._count = torch.zeros((), device=parameters[0].device)

    def _patch_step_function(self) -> None:
        """torch's would put a profiler round `step`."""
        self._zero_grad_profile_name = "Optimizer.zero_grad"

    def step(self, closure: Any = None) -> Any:
        self._count += 1
        torch._fused_adam_(
            self._parameters,
            [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters],
            self._means,
            self._squares,
            [],
            [self._count] * len(self._parameters),
            lr=self.param_groups[0]["lr"],
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    def state_dict(self) -> dict[str, list[Tensor]]:
        return {"means": self._means, "squares": self._squares, "count": [self._count]}

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for name, tensors in self.state_dict().items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(saved)


class _KernelAdam(_FusedAdam):
    """The same in one call into the sparse kernel's library, and on its threads."""

    def __init__(self, parameters: list[nn.Parameter], rate: float, threads: int) -> None:
        super().__init__(parameters, rate)
        self._threads, self._counter = threads, self._count.numpy()
        self._known: deque[tuple[list[Tensor], bytes]] = deque(maxlen=2)
        """Gradients, with the addresses for C. Each of the two tapes gives the same every time."""

    def step(self, closure: Any = None) -> Any:
        self._counter += 1
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        group = words(self._threads, int(self._counter), len(found)) + self._addresses(found)
        library().adam(group, self.param_groups[0]["lr"])

    def _addresses(self, found: list[Tensor]) -> bytes:
        for gradients, addresses in self._known:
            if all(map(operator.is_, found, gradients)):
                return addresses
        gradients = [gradient.contiguous() for gradient in found]
        rows = zip(self._parameters, gradients, self._means, self._squares, strict=True)
        addresses = b"".join(words(row[0].numel(), *map(Tensor.data_ptr, row)) for row in rows)
        self._known.append((gradients, addresses))
        return addresses


def fast_adam(parameters: list[nn.Parameter], rate: float, runtime: ResolvedRuntime | None) -> Any:
    plain = all(p.dtype == torch.float32 and p.is_contiguous() and p.is_cpu for p in parameters)
    if runtime and runtime.kernel == "sparse" and plain:
        return _KernelAdam(parameters, rate, runtime.threads)
    return _FusedAdam(parameters, rate)
