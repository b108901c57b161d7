"""Keeping the steps of rollouts: a few for any task, and all of them for a plant."""

import random
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from rlpipe.data.dataset import Layout
from rlpipe.spaces.specs import Floats, Spaces
from rlpipe.validation.limits import share_at_bounds
from rlpipe.validation.traces import Traces

if TYPE_CHECKING:
    from rlpipe.envs.worker import Step

_KEPT = 200


class StepRecorder:
    """A hook for `run_episodes`. Each step is kept as a dataset's row up to its reward."""

    def __init__(self, spaces: Spaces, whole: bool) -> None:
        self._spaces, self._layout, self._whole = spaces, Layout.of(spaces), whole
        self._episodes: defaultdict[int, list[Floats]] = defaultdict(list)
        self._rewards: defaultdict[int, list[float]] = defaultdict(list)
        self._some: list[Floats] = []
        self._seen, self._random = 0, random.Random(0)

    def __call__(
        self, episode: int, at: int, observation: Floats, action: Floats, step: "Step"
    ) -> None:
        self._rewards[episode][at:] = [step.reward]  # An episode that crashed begins again.
        # Reservoir sampling: each step is as likely as any other to be among those kept.
        self._seen += 1
        place = len(self._some) if self._seen <= _KEPT else self._random.randrange(self._seen)
        if place >= _KEPT and not self._whole:
            return
        stored = self._spaces.observation.columns  # Pixels stand where a key would, and are unused.
        row = np.concatenate(
            [observation[:stored], step.observation[:stored], action, [step.reward]], dtype="f4"
        )
        if place < _KEPT:
            self._some[place : place + 1] = [row]
        if self._whole:
            self._episodes[episode][at:] = [row]

    def rewards(self) -> list[list[float]]:
        return [self._rewards[episode] for episode in sorted(self._rewards)]

    def some(self) -> Floats:
        return np.stack(self._some)

    def at_bounds(self) -> float | None:
        return share_at_bounds(self._spaces, self.some()[:, self._layout.action])

    def traces(self) -> Traces:
        layout, longest = self._layout, max(map(len, self._episodes.values()))
        rows = np.full((len(self._episodes), longest, layout.reward + 1), np.nan, np.float32)
        for episode, steps in self._episodes.items():
            rows[episode, : len(steps)] = steps
        readings, actions = rows[..., layout.next_observation], rows[..., layout.action]
        return Traces(readings, actions, rows[..., layout.reward])
