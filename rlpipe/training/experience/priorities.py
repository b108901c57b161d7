"""Prioritised replay (Schaul and others, 2016), with weights that average 1 in each batch."""

from collections import namedtuple
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.config.stage import PrioritySettings
from rlpipe.errors import InputError
from rlpipe.training.experience.batch import Batch

_LEAST_ERROR = 1e-6

WeightedBatch: Any = namedtuple("WeightedBatch", [*Batch._fields, "weight", "frame", "td_error"])  # type: ignore[misc]
"""`frame` is -1 for a logged transition. `bellman_error` uses `weight` and fills `td_error`."""


class Priorities(nn.Module):
    values: Tensor
    """0 for a frame that has not been replayed, which counts as the largest."""
    largest: Tensor

    def __init__(self, settings: PrioritySettings, frames: int) -> None:
        super().__init__()
        self._settings = settings
        self._drawn: tuple[Tensor, Tensor] | None = None
        self.register_buffer("values", torch.zeros(frames))
        self.register_buffer("largest", torch.ones(()))

    def draw(self, uniform: Tensor, first: int, end: int) -> Tensor:
        """A frame from `first` up to `end` for each number in [0, 1)."""
        known = self.values[first:end]
        priorities = known.where(known > 0, self.largest)
        sums = priorities.cumsum(0, dtype=torch.float64)
        places = torch.searchsorted(sums[:-1], uniform * sums[-1], right=True)
        weights = priorities[places] ** -self._settings.beta
        self._drawn = weights / weights.mean(), first + places
        return first + places

    def weighted(self, batch: Batch) -> Any:
        """The batch whose last rows are those just drawn."""
        weight = torch.ones_like(batch.reward)
        frame, td_error = -weight.long(), weight * torch.nan
        if self._drawn:
            count = len(self._drawn[0])
            (weight[-count:], frame[-count:]), self._drawn = self._drawn, None
        return WeightedBatch._make([*batch, weight, frame, td_error])

    def update(self, loss: nn.Module, inputs: Any, terms: dict[str, Tensor]) -> None:
        """A forward hook of the loss."""
        batch = inputs[0]
        if batch.td_error.isnan().all() and all(term.isfinite() for term in terms.values()):
            raise InputError("`prioritized` needs a loss whose critics use `bellman_error`.")
        collected = batch.frame >= 0
        priorities = (batch.td_error[collected] + _LEAST_ERROR) ** self._settings.alpha
        self.values.scatter_reduce_(
            0, batch.frame[collected], priorities, "amax", include_self=False
        )
        self.largest.copy_(torch.cat([self.largest[None], priorities]).amax())
