"""Cloning the logging controller: the actor alone, by its absolute error."""

from rlpipe.config.simulator import PretrainClone
from rlpipe.simulator.clone import imitation_loss, is_linear
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms


class CloneLoss(Loss):
    def __init__(self, job: Job[PretrainClone]) -> None:
        super().__init__(job)
        self.learns("actor", self.agent.actor, "cosine")
        assert job.dataset is not None
        self._finished = is_linear(self.agent, job.dataset)

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        if self._finished:  # a network could only add noise to an exact copy
            return {"loss_actor": 0 * self.agent.actor.log_std.sum()}
        return {"loss_actor": imitation_loss(self.agent, batch.observation, batch.action)}


def make_loss(job: Job[PretrainClone]) -> CloneLoss:
    return CloneLoss(job)
