"""A loss whose actor the guard holds near a proven policy."""

import numpy as np
from torch import Tensor

from rlpipe.algorithms.guard.anchor import Anchor, AnyActor, early_states
from rlpipe.algorithms.guard.hook import GuardHook
from rlpipe.policy.agent import Acting, frozen_copy
from rlpipe.training.experience.batch import Batch
from rlpipe.training.loss import Loss, TargetNetwork
from rlpipe.training.trainer import Hook

_EARLY_TIGHTER = 3
"""Where episodes can fail: how many times closer than the radius their first states are held."""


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
        if (guard := job.settings.guard) and job.pretrained:
            tighter = _EARLY_TIGHTER if guard.can_fail else 1
            self.anchor = kind(actor, guard.radius, early_states(job), tighter)
            self.groups["anchor"] = self.anchor.group

    def hooks(self) -> dict[str, Hook]:
        self._guard = GuardHook(self, self.anchor, self.average) if self.anchor else None
        return {"guard": self._guard} if self._guard else {}

    def repeated_seed(self, episode: int) -> int | None:
        return self._guard.repeated_seed(episode) if self._guard else None

    @property
    def learning(self) -> bool:
        return not (self._guard and self._guard.phase == "test")

    def looking_ahead(self, batch: Batch) -> Batch:
        """With the discount of the horizon that the guard asks for."""
        if not (self.anchor and self.job.settings.guard.can_fail):
            return batch
        return batch._replace(discount=batch.discount ** (1 / self.anchor.horizon))

    @property
    def policy(self) -> Acting:
        return self.anchor.actor if self.anchor else self.average

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor:
        if not self.anchor:
            return super().explore(state, random, frames)
        if self.anchor.noiseless:
            return self.anchor.candidate.act(state)
        return self.with_noise(self.anchor.candidate, state, random)
