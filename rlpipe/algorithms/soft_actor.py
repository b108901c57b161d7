"""The pieces that SAC and CQL have in common: a soft target, actor and temperature."""

import math

import torch
from torch import Tensor, nn

from rlpipe.config.algorithms import FinetuneCQL, FinetuneSAC, PretrainCQL
from rlpipe.policy.discrete import Outputs
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, ParameterGroup, Terms

_MOST_PASSES = 32
"""With more values than this in all, only a share of a batch's rows trains the choices."""


class SoftActorLoss(Loss):
    traceable = True

    def __init__(self, job: Job[PretrainCQL | FinetuneCQL | FinetuneSAC]) -> None:
        super().__init__(job)
        agent = job.agent
        self._soft = settings = job.settings
        self._target_entropy = settings.target_entropy * len(agent.header.spaces.action.amounts)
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

    def soft_value(self, state: Tensor, outputs: Outputs) -> Tensor:
        """V(s) = E[min_i Q̄_i(s,a) − α log π(a|s)], with a ~ π(·|s). The second term is optional."""
        agent, backup = self.agent, self._soft.entropy_backup
        if agent.discrete:  # Its expectation is exact (Christodoulou, 2019).
            values: Tensor = agent.target_critics.every(state, self.drawn_critics()).amin(0)
            values = values - self.log_alpha.exp() * outputs[0] if backup else values
            return torch.sum(outputs[0].exp() * values, -1)
        if not backup:
            return self.target_values(state, agent.actor.sample(outputs)).amin(0)
        action, log_prob = agent.actor.draw(outputs)
        return self.target_values(state, action).amin(0).sub(self.log_alpha.exp() * log_prob)

    def actor_terms(self, state: Tensor, outputs: Outputs, every: Tensor | None = None) -> Terms:
        """For one choice alone, `every` is Q(s,·)."""
        actor, critics, alpha = self.agent.actor, self.agent.critics, self.log_alpha.detach().exp()
        target: Tensor | float = self._target_entropy
        if every is not None:
            loss = self._choice_loss(outputs[0], every.detach(), alpha)
            entropy = -(outputs[0].exp() * outputs[0]).detach().sum(-1).mean()
        else:
            # L_π = E[α log π(a|s) − min_i Q_i(s,a)], with a ~ π(·|s)
            action, log_prob = actor.draw(outputs)
            loss = (alpha * log_prob - self._joined(critics(state, action, frozen=True))).mean()
            entropy = -log_prob.detach().mean()
        if choices := self.agent.scaler.choices:
            target = target + self._soft.choice_entropy * actor.most_entropy(state)
        if choices and every is None:
            # No gradient passes through a drawn choice. So each is summed over its values, with the
            # other parts as they were drawn, and adds that gradient alone.
            rows = slice(None, None, -(-choices // _MOST_PASSES))
            with torch.no_grad():
                each = critics.of_each(state[rows], action[rows])
            exact = self._choice_loss(outputs[-1][rows], each, alpha)
            loss = loss + (exact - exact.detach())
        return {
            "loss_actor": loss,
            # L_α = log α (H(π) − target entropy)
            "loss_temperature": self.log_alpha * (entropy - target),
            "alpha": alpha,
            "entropy": entropy,
        }

    def _choice_loss(self, log_probs: Tensor, q: Tensor, alpha: Tensor) -> Tensor:
        """E[Σ_a π(a|s) (α log π(a|s) − min_i Q_i(s,a))]"""
        return (log_probs.exp() * (alpha * log_probs - self._joined(q))).sum(-1).mean()

    def _joined(self, q: Tensor) -> Tensor:
        return q.amin(0) if self._soft.actor_critics == "min" else q.mean(0)
