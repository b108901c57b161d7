"""ReBRAC (Tarasov and others, 2023), with a cloning weight that sets itself.

The critics learn as in TD3. The paper's penalty in their target is left out, as it gains 1% there.
"""

import math

import torch
from torch import Tensor, nn

from rlpipe.algorithms.guard.anchor import DeterministicAnchor
from rlpipe.algorithms.guard.guarded import GuardedLoss
from rlpipe.algorithms.td3 import TD3Loss
from rlpipe.algorithms.td3_bc import fit_spread
from rlpipe.config.algorithms import FinetuneReBRAC, PretrainReBRAC
from rlpipe.policy.agent import frozen_copy
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job
from rlpipe.training.loss import ParameterGroup, Terms

_FIRST_LOG_WEIGHT = math.log(30)
_LOG_WEIGHT_RANGE = (math.log(0.01), math.log(10_000))


class ReBRACLoss(GuardedLoss, TD3Loss):
    def __init__(self, job: Job[PretrainReBRAC | FinetuneReBRAC]) -> None:
        super().__init__(job)
        actor = self.agent.actor
        self.learns("actor", actor, job.actor_schedule)
        self.average, self.anchor = actor, None
        if job.online:
            self.guard_with(DeterministicAnchor)
        self._allowed = 1 + job.settings.deviation**2
        self.clone = frozen_copy(actor).requires_grad_(True)
        self.log_weight = nn.Parameter(torch.tensor(_FIRST_LOG_WEIGHT))
        self.learns("clone", self.clone, job.actor_schedule)
        self.groups["cloning_weight"] = ParameterGroup([self.log_weight], learning_rate=0.01)

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        return super().forward(self.looking_ahead(batch), with_actor)

    def actor_terms(self, batch: Batch) -> Terms:
        """L_π = −E[min_i Q_i(s, π(s))] + λ E[(π(s) − a)²]"""
        agent, state = self.agent, batch.observation
        action = agent.actor.act(state)
        value = agent.critics(state, action, frozen=True).amin(0).mean()
        proven = self.anchor.actor.act(state) if self.anchor else None
        penalty, terms = self._cloning(action, proven, batch)
        if self.anchor:
            held, more = self.anchor(agent.actor, action, proven)
            penalty, terms = penalty + held, terms | more
        return terms | {"loss_actor": penalty - value}

    def _cloning(self, action: Tensor, proven: Tensor | None, batch: Batch) -> tuple[Tensor, Terms]:
        """λ holds the actor's error at (1 + deviation²) times that of a plain clone.

        The clone's error is the variance of the logged actions in a state, which is all that tells
        the critics what other actions do. The excess is the actor's squared distance from their
        mean. So the bound is in the log's own standard deviations, whatever the task's units.
        """
        errors = (action - batch.action).square().mean(0)
        error = errors.mean()
        variance = nn.functional.mse_loss(self.clone.act(batch.observation), batch.action)
        allowed = self._allowed * variance.detach()
        if proven is not None:  # A proven policy is not pulled back to the log.
            allowed = allowed.maximum(nn.functional.mse_loss(proven, batch.action))
        excess = (error.detach() / (allowed + 1e-8) - 1).clamp(-1, 1)
        bounded = self.log_weight.detach().clamp(*_LOG_WEIGHT_RANGE)
        weight = bounded.exp()
        return weight * error + fit_spread(self.agent.actor, errors), {
            "loss_clone": variance,
            # The square brings log λ back whenever it leaves its range.
            "loss_cloning_weight": (self.log_weight - bounded).square() - self.log_weight * excess,
            "cloning_weight": weight,
            "cloning_error": error.detach(),
        }


make_loss = ReBRACLoss
