"""One group's optimizer, with its schedule and clipping."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.config.optimizers import OptimizerSettings
from rlpipe.errors import InputError
from rlpipe.training.compute.native import words
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.compute.sparse_mlp import library
from rlpipe.training.loss import ParameterGroup
from rlpipe.training.schedules import remaining


class GroupOptimizer:
    def __init__(
        self,
        name: str,
        group: ParameterGroup,
        settings: OptimizerSettings,
        rate: float,
        runtime: ResolvedRuntime | None = None,
    ) -> None:
        self.parameters = group.parameters
        self._settings = settings
        self._rate = settings.learning_rate or group.learning_rate or rate
        self._schedule = settings.schedule or group.schedule
        self._clip_norm = settings.clip_norm or group.clip_norm
        plain_adam = settings.name == "Adam" and not settings.options
        try:
            self._optimizer: Any = (
                _adam(self.parameters, runtime)
                if plain_adam
                else getattr(torch.optim, settings.name)(
                    self.parameters, lr=self._rate, **settings.options
                )
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"optimizers.{name}.options: {error}") from None

    def gradient_norm(self) -> Tensor:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        return nn.utils.get_total_norm(gradients)

    def step(self, progress: float) -> None:
        if self._settings.clip_value:
            nn.utils.clip_grad_value_(self.parameters, self._settings.clip_value)
        if self._clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
        self._optimizer.param_groups[0]["lr"] = self._rate * remaining(self._schedule, progress)
        self._optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return dict(self._optimizer.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)


class _FusedAdam:
    """`torch.optim.Adam(fused=True)` without its bookkeeping, which outweighs small networks."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.param_groups = [{"lr": 0.0}]
        self._parameters: list[Tensor] = list(parameters)
        self._means = [torch.zeros_like(p) for p in parameters]
        self._squares = [torch.zeros_like(p) for p in parameters]
        self._count = torch.zeros((), device=parameters[0].device)

    def step(self) -> None:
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

    def __init__(self, parameters: list[nn.Parameter], threads: int) -> None:
        super().__init__(parameters)
        self._threads, self._counter = threads, self._count.numpy()
        self._gradients: list[Tensor] = []
        self._tensors = b""

    def step(self) -> None:
        self._counter += 1
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        if not self._gradients or any(map(operator.is_not, found, self._gradients)):
            # A tape gives the same tensors each time, and is spared this.
            self._gradients = [gradient.contiguous() for gradient in found]
            rows = zip(self._parameters, self._gradients, self._means, self._squares, strict=True)
            self._tensors = b"".join(words(r[0].numel(), *map(Tensor.data_ptr, r)) for r in rows)
        group = words(self._threads, int(self._counter), len(found)) + self._tensors
        library().adam(group, self.param_groups[0]["lr"])


def _adam(parameters: list[nn.Parameter], runtime: ResolvedRuntime | None) -> _FusedAdam:
    plain = all(p.dtype == torch.float32 and p.is_contiguous() and p.is_cpu for p in parameters)
    if runtime and runtime.kernel == "sparse" and plain:
        return _KernelAdam(parameters, runtime.threads)
    return _FusedAdam(parameters)
