"""Double DQN (van Hasselt, Guez and Silver, 2016), on TorchRL's `DQNLoss`.

L_Q = mean_i E[(Q_i(s,a) − r − γ Q̄_i(s′, argmax_b Q_i(s′,b)))²], over the allowed b
"""

import numpy as np
import torch
from torch import Tensor
from torchrl import objectives

from rlpipe.config.deterministic import FinetuneDQN
from rlpipe.policy.discrete import allowed_only, best_of
from rlpipe.training.borrowed import BorrowedLoss, Role, StandIn
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job, assemble
from rlpipe.training.loss import Terms, imitate_best
from rlpipe.training.schedules import epsilon
from rlpipe.training.trainer import Trainer


class DQNLoss(BorrowedLoss):
    def __init__(self, job: Job[FinetuneDQN]) -> None:
        super().__init__(job.agent)
        self.settings = settings = job.settings
        self._pretrained = job.pretrained
        self.learns("actor", self.agent.actor)
        self.learns_critics(settings.target_rate)
        outputs = ["action_value", "action", "chosen_action_value"]
        critics = StandIn(["observation"], outputs, self._values)
        self.borrow(objectives.DQNLoss(critics, double_dqn=settings.double, action_space="one-hot"))

    def _values(self, role: Role, state: Tensor) -> list[Tensor]:
        critics = self.agent.target_critics if role == "target" else self.agent.critics
        with torch.set_grad_enabled(role == "live"):
            values = critics.every(state)
        best = best_of(allowed_only(values.detach(), state))
        return [values, best, (values * best).sum(-1, keepdim=True)]

    def epsilon(self, frames: int) -> float:
        return epsilon(self.settings, self._pretrained, frames)

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor:
        wander = torch.from_numpy(random.random((len(state), 1)) < self.epsilon(frames))
        anything, best = self.agent.actor.at_random(state, random), self.agent.critics.act(state)
        return torch.where(wander.to(state.device), anything, best)

    def actor_is_due(self, update: int) -> bool:
        """The actor only serves a later fine-tuner, so it gets a small share of the work."""
        return update % 4 == 0

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        terms = {"loss_critics": self.theirs(self.transitions(batch, for_each_critic=True))["loss"]}
        if with_actor:
            with torch.no_grad():
                q = self.agent.critics.every(batch.observation)
            terms["loss_actor"] = imitate_best(self.agent, batch.observation, q)
            terms["q"] = (q * batch.action).sum(-1).mean()
        return terms


def make_trainer(job: Job[FinetuneDQN]) -> Trainer:
    return assemble(job, DQNLoss(job))
