"""The stretches of a log on which policies are compared."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlpipe.control import Controller
from rlpipe.plant.log import thinned
from rlpipe.plant.simulator import Simulator, Trajectories

_MOST_ROLLOUTS, _CASES, _SHORTEST_CASE = 32, 16, 40


@dataclass(frozen=True)
class Stretches:
    starts: Tensor
    steps: int
    pieces: int
    """Each rollout is cut into so many cases, where a short log has room for few."""

    @classmethod
    def of(cls, simulator: Simulator, longest: int, other: bool = False) -> "Stretches":
        """Rollouts that do not overlap. The `other` ones start elsewhere, where there is room."""
        log, usable = simulator.log, simulator.starting_rows()
        first = int(log.age[usable].min())
        steps = min(longest, int(log.left[usable].max()))
        age = log.age[usable] - first
        late = other & (age + log.left[usable] >= 2 * steps)
        starts = usable[age % steps == late * (steps // 2)]
        left = simulator.steps_left(starts).clamp_max(steps)
        starts = starts[left >= min(steps // 2, int(left.median()))]
        # A probe's steps are no part of what runs today.
        plain = starts[~log.probed[log.following(starts, steps)].any(1)]
        starts = plain if len(plain) > 1 else starts
        if len(starts) >= 2 * _MOST_ROLLOUTS:
            starts = starts[int(other) :: 2]
        starts = thinned(starts, _MOST_ROLLOUTS)
        wanted = min(-(-_CASES // len(starts)), steps // _SHORTEST_CASE)
        pieces = max(1 if simulator.reward.ends else wanted, 1 + (len(starts) == 1))
        return cls(starts, steps - steps % pieces, pieces)

    def cases(self, values: Tensor) -> Tensor:
        """From `(..., rollouts, steps)` to the sum over each case."""
        return torch.unflatten(values, -1, (self.pieces, -1)).sum(-1).flatten(-2)

    @torch.no_grad()
    def run(self, controller: Controller, simulator: Simulator) -> Trajectories:
        frames = simulator.run(controller, self.starts, self.steps)
        return simulator.scored(frames, simulator.steps_left(self.starts))

    @torch.no_grad()
    def logged(self, simulator: Simulator) -> Trajectories:
        frames = simulator.logged(self.starts, self.steps)
        return simulator.scored(frames, simulator.steps_left(self.starts))
