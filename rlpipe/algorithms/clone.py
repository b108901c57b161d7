"""Cloning the logging controller: the actor alone, by its absolute error."""

from rlpipe.config.simulator import PretrainClone
from rlpipe.plant.controllers.clone import imitation_loss, is_linear
from rlpipe.training.experience.batch import Batch
from rlpipe.training.hooks.usual import NothingToLearn
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms
from rlpipe.training.trainer import Hook


class CloneLoss(Loss):
    def __init__(self, job: Job[PretrainClone]) -> None:
        super().__init__(job)
        self.learns("actor", self.agent.actor, "cosine")
        log, holdout = job.dataset, job.pipeline.holdout
        self._exact = bool(not job.pretrained and log and is_linear(self.agent, log, holdout))

    def hooks(self) -> dict[str, Hook]:
        return {"exact": NothingToLearn()} if self._exact and not self.agent.scaler.choices else {}

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        loss = imitation_loss(self.agent, batch.observation, batch.action, self._exact)
        return {"loss_actor": loss}


def make_loss(job: Job[PretrainClone]) -> CloneLoss:
    return CloneLoss(job)
