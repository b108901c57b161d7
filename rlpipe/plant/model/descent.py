"""Gradient descent for the simulator's small networks, which take seconds to fit."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor


def descend(
    parameters: Iterable[Tensor],
    loss: Callable[[int], Tensor],
    steps: int,
    rate: float,
    decay: float = 0.0,
) -> Iterator[int]:
    """AdamW on a cosine schedule. It yields each step's number once that step is taken."""
    trained = [tensor.requires_grad_() for tensor in parameters]
    optimizer = torch.optim.AdamW(trained, rate, (0.9, 0.99), weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        optimizer.zero_grad()
        torch.autograd.backward(loss(step))
        optimizer.step()
        schedule.step()
        yield step
