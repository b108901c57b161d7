"""Deep deterministic policy gradient (Lillicrap and others, 2016).

Each critic has its own target, with no minimum. `network.critics: 1` is the paper's form.
"""

import torch

from rlpipe.algorithms.deterministic import DeterministicLoss
from rlpipe.training.experience.batch import Batch
from rlpipe.training.loss import Terms, bellman_error


class DDPGLoss(DeterministicLoss):
    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        agent, state, following = self.agent, batch.observation, batch.next_observation

        # L_Q = mean_i E[(Q_i(s,a) − r − γ Q̄_i(s′, π̄(s′)))²]
        with torch.no_grad():
            next_value = agent.target_critics(following, self.target_actor.act(following))
        q = agent.critics(state, batch.action)
        loss_critics = bellman_error(q, batch, next_value) / len(q)
        terms = {"loss_critics": loss_critics, "q": q.detach().mean()}
        if with_actor:
            # L_π = −mean_i E[Q_i(s, π(s))]
            terms["loss_actor"] = -agent.critics(state, agent.actor.act(state), frozen=True).mean()
        return terms


make_loss = DDPGLoss
