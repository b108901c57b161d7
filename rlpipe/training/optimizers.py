"""One group's optimizer, with its schedule and clipping."""

from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.config.optimizers import OptimizerSettings
from rlpipe.errors import InputError
from rlpipe.training.loss import ParameterGroup
from rlpipe.training.schedules import remaining


class GroupOptimizer:
    def __init__(
        self, name: str, group: ParameterGroup, settings: OptimizerSettings, rate: float
    ) -> None:
        self.parameters = group.parameters
        self._settings = settings
        self._rate = settings.learning_rate or group.learning_rate or rate
        self._schedule = settings.schedule or group.schedule
        self._clip_norm = settings.clip_norm or group.clip_norm
        plain_adam = settings.name == "Adam" and not settings.options
        try:
            self._optimizer: Any = (
                _FusedAdam(self.parameters)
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
