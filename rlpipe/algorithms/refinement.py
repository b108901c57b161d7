"""The end of IQL's pretraining, in which the actor climbs the critics' gradient.

Weighted cloning can only prefer logged actions, and moves little where few are logged in a state.
The gradient goes further, but in time leads to actions that the critics overrate. So the actor
stays within a radius of the clone, which grows in steps, and the curve shows which step was best.
"""

import math

import torch
from torch import Tensor

from rlpipe.algorithms.guard.anchor import DeterministicAnchor
from rlpipe.training.loss import Loss, Terms
from rlpipe.training.trainer import Hook

SHARE, STEPS = 0.3, 3
"""Of the updates, and the radii that they are shared among."""


class Refinement(Hook):
    def __init__(self, loss: Loss, anchor: DeterministicAnchor, deviation: float) -> None:
        self._agent, self._anchor, self._deviation = loss.agent, anchor, deviation
        self._updates: int = loss.job.settings.steps
        self.begin: int = round((1 - SHARE) * self._updates)

    def terms(self, state: Tensor) -> Terms:
        """L_π = −E[min_i Q_i(s, π(s))] + λ E[(π(s) − clone(s))²]"""
        agent = self._agent
        action = agent.actor.act(state)
        penalty, terms = self._anchor(agent.actor, action, self._anchor.actor.act(state))
        value = agent.critics(state, action, frozen=True).amin(0).mean()
        return {**terms, "loss_actor": penalty - value}

    @torch.no_grad()
    def post_updates(self) -> None:
        done, anchor, actor = self.trainer.collected_frames, self._anchor, self._agent.actor
        if done <= self.begin:
            anchor.actor.load_state_dict(actor.state_dict())
        step = max(done - self.begin, 0) * STEPS // max(self._updates - self.begin, 1) + 1
        spread = math.sqrt(torch.exp(2 * self._agent.actor.log_std).mean())
        anchor.radius.fill_(self._deviation * spread * min(step, STEPS) / STEPS)
        anchor.bound_weight()
