"""Running TorchRL's own losses on our networks.

Those losses copy a network's weights, for its target and for each member of an ensemble, and draw
the members' anew. Our agent already holds all of these, pretrained. So TorchRL is given stand-ins
with a single weight, whose value tells which of our networks it means.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from rlpipe.policy.agent import Agent
from rlpipe.training.experience.batch import Batch
from rlpipe.training.loss import Loss

Role = Literal["live", "frozen", "target"]


class StandIn(TensorDictModuleBase):
    """`compute` takes the role and the inputs. It gives a tensor for each of `out_keys`."""

    def __init__(
        self, in_keys: list[str], out_keys: list[str], compute: Callable[..., list[Tensor]]
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = list(in_keys), list(out_keys)
        self.marker = nn.Parameter(torch.ones(()))
        self._compute = compute

    @property
    def role(self) -> Role:
        if not self.marker.any():
            return "target"
        return "live" if self.marker.requires_grad else "frozen"

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # Where the batch is repeated for each critic, one copy of it is enough.
        repeated = tensordict.ndim == 2
        inputs = [tensordict[key][0] if repeated else tensordict[key] for key in self.in_keys]
        for key, value in zip(self.out_keys, self._compute(self.role, *inputs), strict=True):
            tensordict.set(key, value.expand(*tensordict.shape, -1))
        return tensordict


class BorrowedLoss(Loss):
    """A loss whose terms come from one of TorchRL's, `theirs`."""

    traceable = False
    theirs: Any

    def borrow(self, theirs: LossModule) -> None:
        # Our stepper moves the real targets.
        theirs._has_update_associated = dict.fromkeys(theirs._has_update_associated, True)
        for name, weights in theirs.named_children():
            if name.startswith("target_"):
                weights.data.zero_()
        # The stand-ins' weights stay on the CPU, where reading them makes no GPU wait.
        for name, buffer in theirs.named_buffers(recurse=False):
            theirs.register_buffer(name, buffer.to(self.agent.scaler.mean.device))
        self.__dict__["theirs"] = theirs  # not as a submodule: it holds nothing to save

    def transitions(self, batch: Batch, for_each_critic: bool = False) -> TensorDictBase:
        """The batch under TorchRL's keys. Its estimator gets each row's own n-step discount."""
        discount = batch.discount[:, None]
        after = {
            "observation": batch.next_observation,
            "reward": batch.reward[:, None],
            "terminated": discount == 0,
            "done": discount == 0,
        }
        self.theirs.value_estimator.gamma = discount
        rows = TensorDict(
            {"observation": batch.observation, "action": batch.action, "next": after},
            batch.reward.shape,
        )
        return rows.expand(self.agent.header.network.critics, -1) if for_each_critic else rows


def actor_stand_in(actor: Any, target_actor: Any) -> StandIn:
    def act(role: Role, state: Tensor) -> list[Tensor]:
        return [(target_actor if role == "target" else actor).act(state)]

    return StandIn(["observation"], ["action"], act)


def critics_stand_in(agent: Agent) -> StandIn:
    def value(role: Role, state: Tensor, action: Tensor) -> list[Tensor]:
        critics = agent.target_critics if role == "target" else agent.critics
        return [critics(state, action, frozen=role == "frozen")[..., None]]

    return StandIn(["observation", "action"], ["state_action_value"], value)
