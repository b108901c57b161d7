"""A batch of transitions, and how one is gathered from a packed table."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlpipe.data.dataset import Dataset, Layout
from rlpipe.data.image_store import ImageStore
from rlpipe.data.windows import logged_rest, windows, windows_of
from rlpipe.policy.scaler import Scaler
from rlpipe.spaces.images import ImagePart, Pixels

Relabel = Callable[[Tensor, Tensor, int, Sequence[int]], tuple[Tensor, Tensor]]
"""From a table, its drawn rows, its stride and a seed, to another table and rows."""


def as_tensordict(batch: Any) -> TensorDictBase:
    """Any named tuple of tensors, as the trainer's hooks see it."""
    return TensorDict._new_unsafe(batch._asdict(), batch[0].shape[:1])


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


class Experience(NamedTuple):
    """A batch for the on-policy learners, under TorchRL's names."""

    observation: Tensor
    action: Tensor
    """As the actor's `distribution` draws it."""
    action_log_prob: Tensor
    advantage: Tensor
    value_target: Tensor


class Notes(NamedTuple):
    """The columns that a collected frame has after a log's, where the policy needs them."""

    stood: slice | None
    """On an episode's first row, where the actuator stood before it."""
    asked: slice | None
    """The network's own action. A limit may have changed it, which is the environment's doing."""
    width: int

    @classmethod
    def of(cls, layout: Layout, scaler: Scaler, on_policy: bool) -> "Notes":
        stood = layout.width + (len(scaler.rest) if scaler.history else 0)
        asked = stood + (scaler.space.size if scaler.alters or on_policy else 0)
        return cls(
            slice(layout.width, stood) if stood > layout.width else None,
            slice(stood, asked) if asked > stood else None,
            asked,
        )


class BatchBuilder:
    """Turns row numbers into n-step transitions that never cross an episode's end."""

    def __init__(
        self,
        layout: Layout,
        scaler: Scaler,
        gamma: float,
        n_step: int,
        images: ImageStore | None = None,
        shift: float = 0.0,
        on_policy: bool = False,
        relabel: Relabel | None = None,
    ) -> None:
        self.images, self._shift, self._relabel = images, shift, relabel
        self._layout = layout
        self._scaler = scaler
        self._gamma = gamma
        self.notes = Notes.of(layout, scaler, on_policy)
        self._ahead = torch.arange(n_step, device=scaler.mean.device)
        self._discounts = gamma ** self._ahead.float()
        self._weights = self._discounts * scaler.reward_scale

    def __call__(
        self,
        table: Tensor,
        rows: Tensor,
        stride: int = 1,
        returns: Tensor | None = None,
        seed: Sequence[int] = (),
    ) -> Batch:
        """An episode goes on `stride` rows further down, unless the table ends before that.

        With a `seed`, images are shifted and goals relabelled.
        """
        if self._relabel and seed:  # The logged returns were earned for other goals.
            (table, rows), stride, returns = self._relabel(table, rows, stride, seed), 1, None
        layout, scaler, width = self._layout, self._scaler, table.shape[1]
        first = final = table.index_select(0, rows)
        seen = seen_last = self.seen(table, rows, stride, first)
        power: Tensor | float
        if len(self._ahead) == 1:
            reward, power = first[:, layout.reward] * scaler.reward_scale, self._gamma
            if scaler.penalises:
                reward -= scaler.penalty(first[:, layout.next_observation])
        else:
            wanted = rows[:, None] + self._ahead * stride
            cells = wanted.clamp_max(len(table) - 1) * width
            ends = table.take(cells + layout.last) + (wanted >= len(table) - stride)
            counted = ends.cumsum(1) == ends  # up to and with the first end
            reward = (table.take(cells + layout.reward) * counted) @ self._weights
            if scaler.penalises:
                limited = table.take(
                    cells[..., None] + layout.next_observation.start + scaler.limited
                )
                reward -= (scaler.penalty_of(limited) * counted) @ self._discounts
            steps = counted.sum(1)
            final_rows = rows + (steps - 1) * stride
            final = table.index_select(0, final_rows)
            seen_last = self.seen(table, final_rows, stride, final)
            power = self._gamma**steps
        after = scaler.advance(seen_last, final[:, layout.action], final[:, layout.next_stored])
        asked = self.notes.asked if width > layout.width else None
        return Batch(
            self._state(seen, layout.mask and first[:, layout.mask], seed and (*seed, 0)),
            first[:, asked] if asked else scaler.action(first[:, layout.action], seen),
            reward,
            self._state(
                after, layout.next_mask and final[:, layout.next_mask], seed and (*seed, 1)
            ),
            (1 - final[:, layout.terminated]) * power,
            torch.full_like(reward, -torch.inf) if returns is None else returns[rows],
        )

    def _state(self, seen: Tensor, mask: Tensor | None, seed: Sequence[int]) -> Tensor:
        scaler, spec = self._scaler, self._scaler.spec
        if self.images is None:
            return scaler.features(seen, mask)
        readings, keys, rest = seen.tensor_split([spec.size, spec.columns], -1)
        pixels = self.images[keys.cpu().numpy()]
        pixels = shifted(
            pixels, spec.images, self._shift * bool(seed), np.random.default_rng([*seed, 1])
        )
        features = scaler.features(torch.cat([readings, rest], -1), mask)
        return scaler.with_pixels(torch.from_numpy(pixels).to(seen.device), features)

    def seen(self, table: Tensor, rows: Tensor, stride: int, values: Tensor) -> Tensor:
        """The windows at `rows`, or with no history the observations in those rows' `values`."""
        layout, scaler, history = self._layout, self._scaler, self._scaler.history
        if history is None:
            return values[:, layout.stored]
        rest = self.notes.stood if table.shape[1] > layout.width else logged_rest(history)
        found: Tensor = windows_of(
            table, layout, rows, history.steps, rest, action=scaler.space, stride=stride, xp=torch
        )
        return found


def logged_states(dataset: Dataset, scaler: Scaler, rows: NDArray[np.int64]) -> Tensor:
    """What the networks see at these rows of a log."""
    layout, device = dataset.layout, scaler.mean.device
    values = torch.tensor(dataset.table[rows], device=device)
    history = scaler.history
    seen = (
        windows(dataset, rows, history)
        if history
        else dataset.filled(dataset.table[rows, layout.stored])
    )
    return scaler.observation(
        torch.tensor(seen, device=device), layout.mask and values[:, layout.mask]
    )


def shifted(
    pixels: Pixels, images: Sequence[ImagePart], share: float, random: np.random.Generator
) -> Pixels:
    """Random shifts (Kostrikov, Yarats and Fergus, 2021).

    Each row of `(rows, ..., pixels)` moves by up to `share` of a side. Edges repeat.
    """
    rows, edges = len(pixels), np.cumsum([image.size for image in images])
    moved = []
    for image, part in zip(images, np.split(pixels, edges[:-1], axis=-1), strict=True):
        height, width, channels = image.small
        if most := int(share * min(height, width)):
            steps = part.reshape(rows, -1, height, width, channels)
            padded = np.pad(steps, [(0, 0), (0, 0), (most, most), (most, most), (0, 0)], "edge")
            views = sliding_window_view(padded, image.small, axis=(2, 3, 4))
            down, across = random.integers(2 * most + 1, size=(2, rows))
            moved.append(views[np.arange(rows), :, down, across, 0].reshape(part.shape))
        else:
            moved.append(part)
    return np.concatenate(moved, axis=-1)
