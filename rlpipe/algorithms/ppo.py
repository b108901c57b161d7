"""Proximal policy optimization (Schulman and others, 2017).

The proximal policy is the one that collected or, as in PPO-EWMA (Hilton, Cobbe and Schulman,
2022), a moving average of the actor.
"""

import math

import torch

from rlpipe.algorithms.on_policy import OnPolicyLoss
from rlpipe.config.algorithms import FinetunePPO
from rlpipe.policy.agent import frozen_copy
from rlpipe.training.experience.batch import Experience
from rlpipe.training.job import Job
from rlpipe.training.loss import TargetNetwork, Terms

LARGEST_RATIO = 100.0


class PPOLoss(OnPolicyLoss):
    job: Job[FinetunePPO]

    def __init__(self, job: Job[FinetunePPO]) -> None:
        super().__init__(job)
        self.proximal = None
        if rate := job.settings.proximal_rate:
            self.proximal = frozen_copy(job.agent.actor)
            self.targets.append(TargetNetwork("actor", self.proximal, rate))

    def actor_terms(self, batch: Experience) -> Terms:
        settings, state, action = self.job.settings, batch.observation, batch.action
        policy, advantage = self.agent.actor.distribution(state), batch.advantage[:, 0]
        proximal = batch.action_log_prob
        if self.proximal is not None:
            proximal = self.proximal.distribution(state).log_prob(action)

        # ρ = π(a|s) / π_proximal(a|s)
        log_ratio = policy.log_prob(action) - proximal
        clipped = log_ratio.clamp(math.log1p(-settings.clip), math.log1p(settings.clip))
        # u = π_proximal(a|s) / π_collecting(a|s), held so that u ρ ≤ 100
        log_weight = proximal - batch.action_log_prob
        if self.proximal is not None:
            log_weight = log_weight.minimum(math.log(LARGEST_RATIO) - log_ratio.detach())

        # L_π = −E[u min(ρ A, clip(ρ, 1 ± ε) A)] − w H(π)
        gains = torch.stack([log_ratio + log_weight, clipped + log_weight]).exp() * advantage
        entropy = policy.entropy().mean()
        return {
            "loss_actor": -gains.amin(0).mean() - settings.entropy_weight * entropy,
            "clip_fraction": (clipped != log_ratio).float().mean(),
            "kl_approx": -log_ratio.mean(),
            "entropy": entropy,
        }


make_loss = PPOLoss
