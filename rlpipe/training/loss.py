"""What an algorithm supplies: named loss terms, and the parameters that each one trains."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.trainers import TrainerHookBase

from rlpipe.config.optimizers import Shape
from rlpipe.policy.agent import Acting, save_agent
from rlpipe.training.experience.batch import Batch
from rlpipe.training.experience.driver import BatchSource
from rlpipe.training.experience.priorities import Priorities, WeightedBatch
from rlpipe.training.experience.sources import replay_source
from rlpipe.training.job import Job
from rlpipe.training.metrics import Metrics

Terms = dict[str, Tensor]
_Q_KEYS: Any = {"in_keys": ["observation", "action"], "out_keys": ["state_action_value"]}


@dataclass
class ParameterGroup:
    """Parameters with an optimizer of their own."""

    parameters: list[nn.Parameter]
    schedule: Shape = "constant"
    learning_rate: float | None = None
    """In place of the stage's."""
    clip_norm: float | None = None
    """Unless the pipeline file gives one."""


@dataclass
class TargetNetwork:
    """A copy of a group's network that moves a little towards it after each of its updates."""

    group: str
    network: nn.Module
    rate: float
    interval: int | None = None
    """In place of that: it becomes a copy once in so many of the stage's updates."""


class Objective(nn.Module):
    """The term `loss_<group>` trains that group, and no gradient of it may reach another.

    Any other term is only logged.
    """

    batch_type: Any = Batch
    traceable = False
    """Whether `forward` may be compiled or taped. Then only tensors' contents may change."""

    def __init__(self, steps_before: int) -> None:
        """`steps_before` lie behind the weights that it starts from."""
        super().__init__()
        self.steps_before = steps_before
        self.groups: dict[str, ParameterGroup] = {}
        self.targets: list[TargetNetwork] = []

    def weights(self) -> dict[str, Tensor]:
        """What `save` needs of the present state."""
        raise NotImplementedError

    def save(self, path: Path, weights: dict[str, Tensor], step: int) -> None:
        """Write a checkpoint of the weights that the stage had at `step`."""
        raise NotImplementedError

    def source(self, metrics: Metrics) -> BatchSource:
        """What drives the stage, and gives each update its batch."""
        raise NotImplementedError

    @property
    def can_be_shared(self) -> bool:
        """Whether several learners may each take some rows of a batch."""
        return self.batch_type is Batch

    def weight_of(self, batch: Any) -> float:
        """How many things the terms are means over."""
        return len(batch[0])

    def hooks(self) -> dict[str, TrainerHookBase]:
        """The algorithm's own, by the names under which their state is saved."""
        return {}

    @property
    def learning(self) -> bool:
        """False once no update can change the result, so that the rest are left out."""
        return True

    def actor_is_due(self, update: int) -> bool:
        return True

    def forward(self, batch: Any, with_actor: bool) -> Terms:
        raise NotImplementedError


class Loss(Objective):
    """For an agent that acts in an environment."""

    needs_returns = False
    """Whether batches of the log must have their `return_to_go`."""

    def __init__(self, job: Job[Any]) -> None:
        super().__init__(job.agent.header.steps)
        self.job, self.agent = job, job.agent
        self.saw_masks: Callable[[], bool] = lambda: False
        self.priorities: Priorities | None = None
        if prioritized := getattr(job.settings, "prioritized", None):
            self.priorities = Priorities(prioritized, job.settings.frames)
            # A tape would keep the TD errors in its own copy of the batch.
            self.batch_type, self.traceable = WeightedBatch, False
            self.register_forward_hook(self.priorities.update)

    def source(self, metrics: Metrics) -> BatchSource:
        return replay_source(self, metrics)

    def learns(self, group: str, network: nn.Module, schedule: Shape = "constant") -> None:
        self.groups[group] = ParameterGroup(list(network.parameters()), schedule)

    def learns_critics(self, target_rate: float) -> None:
        self.learns("critics", self.agent.critics)
        self.has_target("critics", self.agent.target_critics, target_rate)

    def has_target(self, group: str, target: nn.Module, rate: float) -> None:
        interval = getattr(self.job.settings, "target_interval", None)
        self.targets.append(TargetNetwork(group, target, rate, interval))

    # As TorchRL's losses name their networks. These take an update's batch, in its scaled units.

    @property
    def actor_network(self) -> TensorDictModule:
        """The learner's best guess."""
        return TensorDictModule(self.agent.policy, ["observation"], ["action"], method="act")

    @property
    def qvalue_network(self) -> TensorDictModule:
        """With a column for each critic."""
        return TensorDictModule(_Values(self.agent.critics), **_Q_KEYS)

    @property
    def target_qvalue_network(self) -> TensorDictModule:
        return TensorDictModule(_Values(self.agent.target_critics), **_Q_KEYS)

    @property
    def value_network(self) -> TensorDictModule:
        return TensorDictModule(_Values(self.agent.value), ["observation"], ["state_value"])

    critic_network = value_network

    @property
    def policy(self) -> Acting:
        """The network that is evaluated and published."""
        return self.agent.policy

    def weights(self) -> dict[str, Tensor]:
        """The agent's, with `policy` as its actor: what a checkpoint file holds."""
        prefix = "critics." if self.agent.header.greedy else "actor."
        return self.agent.state_dict() | self.policy.state_dict(prefix=prefix)

    def save(self, path: Path, weights: dict[str, Tensor], step: int) -> None:
        header = self.agent.header
        masked = header.masked or (header.spaces.mask_entries is None and self.saw_masks())
        changes = {"steps": self.steps_before + step, "masked": masked}
        save_agent(path, header.model_copy(update=changes), weights)

    def repeated_seed(self, episode: int) -> int | None:
        """An earlier episode's reset seed, if the episode of this number should begin as it did."""
        return None

    def explore(self, state: Tensor, random: np.random.Generator, frames: int) -> Tensor:
        """The actions to collect with, after so many frames."""
        return self.with_noise(self.agent.actor, state, random)

    def with_noise(self, actor: Any, state: Tensor, random: np.random.Generator) -> Tensor:
        actions: Tensor = actor.explore(state, random)
        return actions


class _Values(nn.Module):
    """A critic or value function that gives `(rows, members)`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> Tensor:
        values: Tensor = torch.atleast_2d(self.network(*inputs))  # type: ignore[no-untyped-call]
        return values.mT


def bellman_error(q: Tensor, batch: Any, next_value: Tensor) -> Tensor:
    """Σ_i E[(Q_i(s,a) − r − discount · V(s′))²]"""
    target = (batch.reward + batch.discount * next_value).expand_as(q)
    if hasattr(batch, "td_error"):  # a `WeightedBatch`
        errors = q - target
        batch.td_error.copy_(errors.detach().abs().mean(0))
        return torch.sum(batch.weight * errors.square()) / q.shape[1]
    return nn.functional.mse_loss(q, target, reduction="sum") / q.shape[1]
