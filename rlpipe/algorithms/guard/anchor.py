"""The penalty that holds an actor near a proven one, and the frozen policies of the guard."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rlpipe.policy.agent import frozen_copy
from rlpipe.policy.discrete import ChoiceActor
from rlpipe.policy.networks import Actor
from rlpipe.training.experience.batch import logged_states
from rlpipe.training.experience.sources import learned_until
from rlpipe.training.job import AnyJob
from rlpipe.training.loss import ParameterGroup, Terms

_FIRST_LOG_WEIGHT = math.log(100)
_LOG_WEIGHT_RANGE = (math.log(0.01), math.log(1000))
_EARLY_STATES, _EARLY_STATES_AN_UPDATE = 8192, 128
_MOST_EARLY_PIXELS = 2**23

AnyActor = Actor | ChoiceActor


def early_states(job: AnyJob) -> Tensor | None:
    """States from step t of the log's episodes, with a chance that falls as γ^2t.

    Every episode must pass through its first states, yet in long ones they are few. Unwatched,
    they take the largest changes, and a walker then falls before it has found its gait.
    """
    dataset, scaler, gamma = job.dataset, job.agent.scaler, job.agent.header.gamma
    if dataset is None:
        return None
    random, episodes = np.random.default_rng(job.seed_for("openings")), dataset.episodes
    end = learned_until(job) or len(dataset.table)
    pixels = scaler.spec.pixels * (scaler.history.steps if scaler.history else 1)
    count = min(_EARLY_STATES, _MOST_EARLY_PIXELS // (pixels + 1) + 1)
    episodes = random.choice(episodes[episodes["start"] < end], count)
    lengths = np.minimum(episodes["length"], end - episodes["start"])
    steps = (random.geometric(1 - gamma**2, count) - 1) % lengths
    return logged_states(dataset, scaler, episodes["start"] + steps)


class Anchor(nn.Module):
    """Holds an actor within a radius of a proven one, with a weight λ that finds its own size."""

    early_states: Tensor | None
    radius: Tensor
    distance: Tensor
    """In the latest update."""
    horizon: Tensor
    """How many times as far as γ says the critics should look."""
    candidate: AnyActor
    """What collects. It does not change during an episode."""
    actor: AnyActor
    """The anchor itself, which is also what is scored and published."""

    def __init__(
        self, actor: AnyActor, radius: float, early_states: Tensor | None, tighter: float = 1
    ) -> None:
        """`early_states` are held besides each batch's, and so many times `tighter`."""
        super().__init__()
        self._tighter = tighter
        self.register_buffer("horizon", torch.ones(()))
        self.register_buffer("early_states", early_states, persistent=False)
        self.actor, self.candidate = frozen_copy(actor), frozen_copy(actor)
        self.log_weight = nn.Parameter(torch.tensor(_FIRST_LOG_WEIGHT))
        self.register_buffer("radius", torch.tensor(radius))
        self.register_buffer("distance", torch.tensor(radius))
        self.noiseless = True
        """Whether the candidate acts without noise, as it would if it were published."""
        self.group = ParameterGroup([self.log_weight], learning_rate=0.02)

    def get_extra_state(self) -> bool:
        return self.noiseless

    def set_extra_state(self, state: bool) -> None:
        self.noiseless = state

    def outputs(self, actor: AnyActor, state: Tensor) -> Any:
        return actor(state)

    def squared_distance(self, one: Any, other: Any) -> Tensor:
        return self.actor.squared_distance(one, other)

    def bound_weight(self) -> None:
        self.log_weight.clamp_(*_LOG_WEIGHT_RANGE)

    def reset_weight(self) -> None:
        self.log_weight.fill_(_FIRST_LOG_WEIGHT)

    def forward(self, actor: AnyActor, outputs: Any, own: Any) -> tuple[Tensor, Terms]:
        """The actor's penalty, λ E[(a − a_anchor)²], and the term that tunes λ.

        `outputs` are the actor's on a batch, and `own` the anchor's.
        """
        squared = held = self.squared_distance(outputs, own)
        if self.early_states is not None:
            count = min(_EARLY_STATES_AN_UPDATE, (len(tree_leaves(own)[0]) + 1) // 2)
            rows = torch.randint(len(self.early_states), (count,), device=self.radius.device)
            early = self.early_states[rows]
            both = (self.outputs(each, early) for each in (actor, self.actor))
            at_first = self._tighter**2 * self.squared_distance(*both)
            held, squared = held + at_first, squared.maximum(at_first)
        distance = squared.detach().sqrt()
        self.distance.copy_(distance)
        excess = (distance / self.radius - 1).clamp(-1, 1)
        weight = self.log_weight.detach().exp()
        terms = {
            "loss_anchor": -self.log_weight * excess,
            "anchor_distance": distance,
            "anchor_radius": self.radius,
            "anchor_weight": weight,
        }
        return weight * held, terms


class DeterministicAnchor(Anchor):
    """For a learner that trains the best guess alone."""

    def outputs(self, actor: AnyActor, state: Tensor) -> Any:
        return actor.act(state)

    def squared_distance(self, one: Any, other: Any) -> Tensor:
        return nn.functional.mse_loss(one, other)
