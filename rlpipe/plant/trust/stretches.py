"""The stretches of a log on which policies are compared, and what one policy did there."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlpipe.plant.log import thinned
from rlpipe.plant.model.reward import PAST
from rlpipe.plant.simulator import Player, Simulator

LONGEST = 500
_MOST_PLAYS, _CASES, _SHORTEST_CASE = 32, 16, 40


@dataclass(frozen=True)
class Stretches:
    starts: Tensor
    steps: int
    pieces: int
    """Each play is cut into so many cases, where a short log has room for few plays."""

    @classmethod
    def of(cls, simulator: Simulator, longest: int = LONGEST, other: bool = False) -> "Stretches":
        """Plays that do not overlap. The `other` ones start elsewhere, where there is room."""
        log, usable = simulator.log, simulator.starting_rows()
        first = int(log.age[usable].min())
        steps = min(longest, int(log.left[usable].max()))
        age = log.age[usable] - first
        late = other & (age + log.left[usable] >= 2 * steps)
        starts = usable[age % steps == late * (steps // 2)]
        left = simulator.steps_left(starts).clamp_max(steps)
        starts = starts[left >= min(steps // 2, int(left.median()))]
        if len(starts) >= 2 * _MOST_PLAYS:
            starts = starts[int(other) :: 2]
        starts = thinned(starts, _MOST_PLAYS)
        wanted = min(-(-_CASES // len(starts)), steps // _SHORTEST_CASE)
        pieces = max(1 if simulator.reward.ends else wanted, 1 + (len(starts) == 1))
        return cls(starts, steps - steps % pieces, pieces)

    def cases(self, values: Tensor) -> Tensor:
        """From `(..., plays, steps)` to the sum over each case."""
        return torch.unflatten(values, -1, (self.pieces, -1)).sum(-1).flatten(-2)


@dataclass(frozen=True)
class Played:
    """Each tensor starts `(members, plays, steps)`."""

    frames: Tensor
    weights: Tensor
    """The probability that each step is reached."""
    parts: dict[str, Tensor]
    """The reward's terms."""

    @property
    def rewards(self) -> Tensor:
        return torch.stack(list(self.parts.values())).sum(0) * self.weights

    def of(self, members: int) -> "Played":
        """In the first so many members."""
        parts = {text: values[:members] for text, values in self.parts.items()}
        return Played(self.frames[:members], self.weights[:members], parts)

    @classmethod
    @torch.no_grad()
    def by(cls, player: Player, simulator: Simulator, stretches: Stretches) -> "Played":
        starts = stretches.starts.expand(simulator.ensemble.members, -1)
        frames = simulator.play(player, starts, stretches.steps)
        # Where the formula has no value, a play is as bad as the log ever was.
        worst = float(simulator.log.rewards.min())
        parts = {
            text: values.nan_to_num(worst, worst, worst)
            for text, values in simulator.reward.parts(frames).items()
        }
        return cls(frames[:, :, PAST:], simulator.weights(frames, starts), parts)
