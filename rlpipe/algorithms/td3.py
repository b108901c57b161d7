"""Twin delayed DDPG (Fujimoto, van Hoof and Meger, 2018), on TorchRL's `TD3Loss`.

y = r + γ min_i Q̄_i(s′, π̄(s′) + clipped noise),  L_Q = Σ_i E[(Q_i(s,a) − y)²]
L_π = −E[Q_1(s, π(s))], in every `actor_interval`-th update
"""

from torchrl import objectives

from rlpipe.algorithms.deterministic import TwinDelayedLoss
from rlpipe.config.deterministic import FinetuneTD3
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job, assemble
from rlpipe.training.loss import Terms
from rlpipe.training.trainer import Trainer


class TD3Loss(TwinDelayedLoss):
    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        return self.terms(batch, with_actor, self.theirs.value_loss)


def make_trainer(job: Job[FinetuneTD3]) -> Trainer:
    return assemble(job, TD3Loss(job, job.settings, objectives.TD3Loss))
