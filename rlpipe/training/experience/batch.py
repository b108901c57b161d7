"""A batch of transitions, and how one is gathered from a packed table."""

from typing import Any, NamedTuple, Protocol, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlpipe.data.dataset import Layout
from rlpipe.policy.scaler import Scaler


class Sampled(Protocol):
    def as_tensordict(self) -> TensorDictBase: ...


class Batch(NamedTuple):
    """In scaled units. `reward + discount * V(next_observation)` is a target for Q."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    """Discounted and summed over up to n steps."""
    next_observation: Tensor
    discount: Tensor
    """γ to the power of those steps, or 0 after a true end."""
    return_to_go: Tensor
    """The discounted rewards that the log shows from here on. -inf where that is not known."""

    def as_tensordict(self) -> TensorDictBase:
        """As the trainer's hooks see it: the same tensors under the same names."""
        return TensorDict._new_unsafe(cast(Any, self._asdict()), self.reward.shape)

    @classmethod
    def of(cls, tensordict: TensorDictBase) -> "Batch":
        return cls._make(map(tensordict.get, cls._fields))


class Experience(NamedTuple):
    """A batch for the on-policy learners, under TorchRL's names."""

    observation: Tensor
    action: Tensor
    """As the actor's `distribution` draws it."""
    action_log_prob: Tensor
    advantage: Tensor
    value_target: Tensor

    def as_tensordict(self) -> TensorDictBase:
        return TensorDict._new_unsafe(cast(Any, self._asdict()), self.action_log_prob.shape)

    @classmethod
    def of(cls, tensordict: TensorDictBase) -> "Experience":
        return cls._make(map(tensordict.get, cls._fields))


class BatchBuilder:
    """Turns row numbers into n-step transitions that never cross an episode's end."""

    def __init__(self, layout: Layout, scaler: Scaler, gamma: float, n_step: int) -> None:
        self._layout = layout
        self._scaler = scaler
        self._gamma = gamma
        self._ahead = torch.arange(n_step, device=scaler.mean.device)
        self._weights = gamma ** self._ahead.float() * scaler.reward_scale

    def __call__(
        self, table: Tensor, rows: Tensor, stride: int = 1, returns: Tensor | None = None
    ) -> Batch:
        """An episode goes on `stride` rows further down, unless the table ends before that."""
        layout, scaler = self._layout, self._scaler
        first = final = table.index_select(0, rows)
        power: Tensor | float
        if len(self._ahead) == 1:
            reward, power = first[:, layout.reward] * scaler.reward_scale, self._gamma
        else:
            wanted = rows[:, None] + self._ahead * stride
            cells = wanted.clamp_max(len(table) - 1) * layout.width
            ends = table.take(cells + layout.last) + (wanted >= len(table) - stride)
            counted = ends.cumsum(1) == ends  # up to and with the first end
            reward = (table.take(cells + layout.reward) * counted) @ self._weights
            steps = counted.sum(1)
            final = table.index_select(0, rows + (steps - 1) * stride)
            power = self._gamma**steps
        return Batch(
            scaler.observation(first[:, layout.observation], layout.mask and first[:, layout.mask]),
            scaler.action(first[:, layout.action]),
            reward,
            scaler.observation(
                final[:, layout.next_observation], layout.next_mask and final[:, layout.next_mask]
            ),
            (1 - final[:, layout.terminated]) * power,
            torch.full_like(reward, -torch.inf) if returns is None else returns[rows],
        )
