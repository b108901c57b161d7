"""Deep deterministic policy gradient (Lillicrap and others, 2016), on TorchRL's `DDPGLoss`.

L_Q = mean_i E[(Q_i(s,a) − r − γ Q̄_i(s′, π̄(s′)))²],  L_π = −mean_i E[Q_i(s, π(s))]

Each critic has its own target, with no minimum. `network.critics: 1` is the paper's form.
"""

from torchrl import objectives

from rlpipe.algorithms.deterministic import DeterministicLoss
from rlpipe.config.deterministic import FinetuneDDPG
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job, assemble
from rlpipe.training.loss import Terms
from rlpipe.training.trainer import Trainer


class DDPGLoss(DeterministicLoss):
    def __init__(self, job: Job[FinetuneDDPG]) -> None:
        super().__init__(job)
        self.borrow(objectives.DDPGLoss(*self.stand_ins, delay_actor=True))

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        rows = self.transitions(batch, for_each_critic=True)
        loss_critics, seen = self.theirs.loss_value(rows)
        terms = {"loss_critics": loss_critics, "q": seen["pred_value"].detach().mean()}
        return terms | {"loss_actor": self.theirs.loss_actor(rows)[0]} if with_actor else terms


def make_trainer(job: Job[FinetuneDDPG]) -> Trainer:
    return assemble(job, DDPGLoss(job))
