"""What a loss needs in order to fine-tune under the guard."""

import numpy as np
from torch import Tensor

from rlpipe.algorithms.guard.anchor import Anchor, AnyActor, early_states
from rlpipe.algorithms.guard.guard import Guard
from rlpipe.policy.agent import Acting, frozen_copy
from rlpipe.training.hooks.base import Hook
from rlpipe.training.loss import Loss, TargetNetwork


class GuardedLoss(Loss):
    """For settings with `average_rate` and `guard`. The actor's loss adds the anchor's penalty."""

    average: AnyActor
    anchor: Anchor | None

    def guard_with(self, kind: type[Anchor]) -> None:
        job, actor = self.job, self.agent.actor
        self.average, self.anchor = actor, None
        if rate := job.settings.average_rate:
            self.average = frozen_copy(actor)
            self.targets.append(TargetNetwork("actor", self.average, rate))
        if job.settings.guard and job.pretrained:
            self.anchor = kind(actor, job.settings.guard.radius, early_states(job))
            self.groups["anchor"] = self.anchor.group

    def hooks(self) -> dict[str, Hook]:
        self._guard = Guard(self, self.anchor, self.average) if self.anchor else None
        return {"guard": self._guard} if self._guard else {}

    def repeated_seed(self, episode: int) -> int | None:
        return self._guard.repeated_seed(episode) if self._guard else None

    @property
    def policy(self) -> Acting:
        return self.anchor.actor if self.anchor else self.average

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor:
        if not self.anchor:
            return super().explore(state, random, frames)
        trial = self.anchor.trial
        return trial.act(state) if self.anchor.noiseless else self.with_noise(trial, state, random)
