"""Models of the plant, evaluated together: each a linear model with a small network beside it."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn import functional

from rlpipe.plant.log import Log

_BLOCK = 4096


def network(inputs: Tensor, weights: list[Tensor]) -> Tensor:
    """Its last units saturate, so far from the log a member's slopes are its linear model's."""
    hidden = functional.silu(torch.baddbmm(weights[1], inputs, weights[0]))
    return torch.baddbmm(weights[3], hidden, weights[2]).sigmoid().bmm(weights[4])


def inputs_of(window: Tensor, action: Tensor) -> Tensor:
    return torch.cat([window.flatten(-2), action], -1)


@dataclass(frozen=True)
class Ensemble:
    """From a window of frames and an action to the next readings. A replayed reading gets 0.

    Every tensor has the members as its first dimension.
    """

    centre: Tensor
    linear: Tensor
    bias: Tensor
    weights: list[Tensor]
    lags: int

    @property
    def members(self) -> int:
        return len(self.linear)

    def __call__(self, inputs: Tensor) -> Tensor:
        centred = inputs - self.centre
        linear = torch.baddbmm(self.bias, centred, self.linear)
        return linear + network(centred, self.weights)

    def residuals(self, log: Log) -> Tensor:
        """What each member failed to foresee in each row: noise, upsets and its own error."""
        parts = []
        for rows in torch.split(log.rows, _BLOCK):
            inputs = inputs_of(log.windows(rows, self.lags), log.actions[rows])
            parts.append(log.next_frames[rows, : log.readings] - self(inputs))
        residuals = torch.cat(parts, 1)
        residuals[:, log.terminated.nonzero(), log.predicted] = 0  # the log may have a filler there
        return residuals

    def completed(self, log: Log, rows: Tensor) -> Tensor:
        """The next frames, with the members' mean in place of what follows a true end."""
        frames, ends = log.next_frames[rows], log.terminated[rows].nonzero()[:, 0]
        inputs = inputs_of(log.windows(rows[ends], self.lags), log.actions[rows[ends]])
        frames[ends[:, None], log.predicted] = self(inputs).mean(0)[:, log.predicted]
        return frames

    def varied(self, gains: Tensor, delays: Tensor) -> "Ensemble":
        """Members whose actions are stronger by a factor, and later by a part of a step."""
        width = self.bias.shape[-1] + (actions := gains.shape[-1])
        slots = torch.arange(self.lags * width).view(self.lags, width)[:, -actions:]
        slots = torch.cat([slots, self.lags * width + torch.arange(actions)[None]])
        gain, delay = gains[:, None, :, None], delays[:, None, None, None]

        def changed(weights: Tensor) -> Tensor:
            own = weights[:, slots]
            later = functional.pad(own[:, 1:], (0, 0, 0, 0, 0, 1))
            later[:, 0] += own[:, 0]
            return weights.index_copy(
                1, slots.flatten(), (gain * own.lerp(later, delay)).flatten(1, 2)
            )

        weights = [changed(self.weights[0]), *self.weights[1:]]
        return replace(self, linear=changed(self.linear), weights=weights)

    def repeated(self, times: int) -> "Ensemble":
        tensors = {name: each.repeat(times, 1, 1) for name, each in self.tensors().items()}
        return self.of(tensors, self.lags)

    def only(self, member: int) -> "Ensemble":
        return self.of({name: each[[member]] for name, each in self.tensors().items()}, self.lags)

    def joined(self, other: "Ensemble") -> "Ensemble":
        theirs = other.tensors()
        tensors = {name: torch.cat([own, theirs[name]]) for name, own in self.tensors().items()}
        return self.of(tensors, self.lags)

    def tensors(self) -> dict[str, Tensor]:
        named = {field.name: getattr(self, field.name) for field in fields(self)[:3]}
        return named | {f"weights.{n}": each for n, each in enumerate(self.weights)}

    @classmethod
    def of(cls, tensors: dict[str, Tensor], lags: int) -> "Ensemble":
        named = {field.name: tensors[field.name] for field in fields(cls)[:3]}
        return cls(**named, weights=[tensors[f"weights.{n}"] for n in range(5)], lags=lags)
