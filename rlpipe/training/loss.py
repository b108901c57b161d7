"""What an algorithm supplies: named loss terms, and the parameters that each one trains."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlpipe.config.optimizers import Shape
from rlpipe.policy.agent import Agent
from rlpipe.policy.networks import Actor
from rlpipe.training.batch import Batch

Terms = dict[str, Tensor]


@dataclass
class Part:
    """Parameters with an optimizer of their own."""

    parameters: list[nn.Parameter]
    schedule: Shape = "constant"
    learning_rate: float | None = None
    """In place of the stage's."""


@dataclass
class Follower:
    """A copy of a part's network that moves a little towards it after each of its updates."""

    part: str
    network: nn.Module
    rate: float


class Loss(nn.Module):
    """The term `loss_<part>` trains that part, and no gradient of it may reach another.

    Any other term is only logged.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent
        self.parts: dict[str, Part] = {}
        self.followers: list[Follower] = []

    def learns(self, part: str, network: nn.Module, schedule: Shape = "constant") -> None:
        self.parts[part] = Part(list(network.parameters()), schedule)

    def learns_critics(self, target_rate: float) -> None:
        self.learns("critics", self.agent.critics)
        self.followers.append(Follower("critics", self.agent.target_critics, target_rate))

    @property
    def policy(self) -> Actor:
        """The actor that is evaluated and published."""
        return self.agent.actor

    def weights(self) -> dict[str, Tensor]:
        """The agent's, with `policy` as its actor: what a checkpoint file holds."""
        return self.agent.state_dict() | self.policy.state_dict(prefix="actor.")

    def actor_is_due(self, update: int) -> bool:
        return True

    def forward(self, batch: Batch, with_actor: bool) -> Terms:
        raise NotImplementedError


def bellman_error(q: Tensor, batch: Batch, next_value: Tensor) -> Tensor:
    """Σ_i E[(Q_i(s,a) − r − discount · V(s′))²]"""
    target = torch.addcmul(batch.reward, batch.discount, next_value).expand_as(q)
    return nn.functional.mse_loss(q, target, reduction="sum") / q.shape[1]
