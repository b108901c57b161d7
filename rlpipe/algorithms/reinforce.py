"""REINFORCE with a baseline (Williams, 1992). The return G is bootstrapped at a rollout's end."""

from rlpipe.algorithms.on_policy import OnPolicyLoss
from rlpipe.training.experience.batch import Experience
from rlpipe.training.loss import Terms


class ReinforceLoss(OnPolicyLoss):
    def actor_terms(self, batch: Experience) -> Terms:
        """L_π = −E[(G − V(s)) log π(a|s)]"""
        log_prob = self.agent.actor.distribution(batch.observation).log_prob(batch.action)
        return {"loss_actor": -(batch.advantage[:, 0] * log_prob).mean()}


make_loss = ReinforceLoss
