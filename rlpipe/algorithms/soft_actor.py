"""The pieces that SAC and CQL have in common: a soft target, actor and temperature."""

import math

import torch
from torch import Tensor, nn

from rlpipe.config.algorithms import FinetuneCQL, FinetuneSAC, PretrainCQL
from rlpipe.policy.networks import draw, noise_for, squash
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, ParameterGroup, Terms


class SoftActorLoss(Loss):
    traceable = True

    def __init__(self, job: Job[PretrainCQL | FinetuneCQL | FinetuneSAC]) -> None:
        super().__init__(job)
        agent = job.agent
        self._soft = settings = job.settings
        self._target_entropy = settings.target_entropy * agent.header.spaces.action.size
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.alpha)))
        self.learns("actor", agent.actor, job.actor_schedule)
        self.learns_critics(settings.target_rate)
        self.groups["temperature"] = ParameterGroup([self.log_alpha])

    def actor_is_due(self, update: int) -> bool:
        return (update + 1) % self._soft.actor_interval == 0

    def drawn_critics(self) -> Tensor | None:
        """The random few that make a target, or None for all."""
        if not (few := self._soft.target_critics):
            return None
        return torch.randperm(self.agent.header.network.critics, device=self.log_alpha.device)[:few]

    def target_values(self, state: Tensor, action: Tensor) -> Tensor:
        """Q̄_i(s,a), of all the critics or a random few."""
        values: Tensor = self.agent.target_critics(state, action, only=self.drawn_critics())
        return values

    def soft_value(self, state: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
        """V(s) = min_i Q̄_i(s,a) − α log π(a|s), with a ~ π(·|s). The second term is optional."""
        if not self._soft.entropy_backup:
            return self.target_values(state, squash(mean, log_std, noise_for(mean))).amin(0)
        action, log_prob = draw(mean, log_std)
        return self.target_values(state, action).amin(0) - self.log_alpha.exp() * log_prob

    def actor_terms(self, state: Tensor, mean: Tensor, log_std: Tensor) -> Terms:
        action, log_prob = draw(mean, log_std)
        q = self.agent.critics(state, action, frozen=True)
        q = q.amin(0) if self._soft.actor_critics == "min" else q.mean(0)
        alpha, entropy = self.log_alpha.detach().exp(), -log_prob.detach().mean()
        return {
            # L_π = E[α log π(a|s) − min_i Q_i(s,a)], with a ~ π(·|s)
            "loss_actor": (alpha * log_prob - q).mean(),
            # L_α = log α (H(π) − target entropy)
            "loss_temperature": self.log_alpha * (entropy - self._target_entropy),
            "alpha": alpha,
            "entropy": entropy,
        }
