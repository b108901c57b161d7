"""Advantage actor-critic (Mnih and others, 2016)."""

from rlpipe.algorithms.on_policy import OnPolicyLoss
from rlpipe.config.algorithms import FinetuneA2C
from rlpipe.training.experience.batch import Experience
from rlpipe.training.job import Job
from rlpipe.training.loss import Terms


class A2CLoss(OnPolicyLoss):
    job: Job[FinetuneA2C]

    def actor_terms(self, batch: Experience) -> Terms:
        """L_π = −E[A log π(a|s)] − w H(π)"""
        policy = self.agent.actor.distribution(batch.observation)
        gain, entropy = batch.advantage[:, 0] * policy.log_prob(batch.action), policy.entropy()
        loss = -gain.mean() - self.job.settings.entropy_weight * entropy.mean()
        return {"loss_actor": loss, "entropy": entropy.mean()}


make_loss = A2CLoss
