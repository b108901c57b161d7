"""Cloning the logging controller: the actor alone, by its absolute error."""

from rlpipe.config.simulator import PretrainClone
from rlpipe.plant.controllers.clone import imitation_loss, is_linear
from rlpipe.training.experience.batch import Batch
from rlpipe.training.hooks.base import Hook
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms
from rlpipe.training.trainer import Trainer


class _NothingToLearn(Hook):
    """Ends the stage before it begins. A network could only add noise to an exact copy."""

    def register(self, trainer: Trainer, name: str) -> None:
        trainer.stopped_early = True


class CloneLoss(Loss):
    def __init__(self, job: Job[PretrainClone]) -> None:
        super().__init__(job)
        self.learns("actor", self.agent.actor, "cosine")

    def hooks(self) -> dict[str, Hook]:
        log, holdout = self.job.dataset, self.job.pipeline.holdout
        exact = not self.job.pretrained and log and is_linear(self.agent, log, holdout)
        return {"exact": _NothingToLearn()} if exact else {}

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        return {"loss_actor": imitation_loss(self.agent, batch.observation, batch.action)}


def make_loss(job: Job[PretrainClone]) -> CloneLoss:
    return CloneLoss(job)
