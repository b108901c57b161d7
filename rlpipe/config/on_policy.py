"""The settings of the learners that use each frame only under the policy that collected it."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rlpipe.config.base import Fraction, NonNegative, Number, PositiveCount
from rlpipe.config.stage import OnlineSettings, Rate


class OnPolicySettings(OnlineSettings):
    learns: ClassVar[tuple[str, ...]] = ("actor", "value")

    rollout: PositiveCount = 256
    """Frames, of all copies together, that are collected between two rounds of updates."""
    epochs: PositiveCount = 1
    """Passes over each rollout, in shuffled batches of at most `batch_size`."""
    gae_lambda: Fraction = 0.95
    """λ of the generalised advantage estimate: 0 trusts the value function, 1 the rewards."""
    normalize_advantage: bool = True
    """Standardise each rollout's advantages."""

    @model_validator(mode="after")
    def _rollouts_fit(self) -> Self:
        if self.rollout % self.envs:
            raise ValueError(f"`rollout` ({self.rollout}) must be a multiple of `envs`")
        if self.rollout > self.frames:
            raise ValueError(f"`frames` must be at least one `rollout` ({self.rollout})")
        return self

    @property
    def batches(self) -> int:
        """In one epoch."""
        return -(-self.rollout // self.batch_size)

    def updates_due(self, frames: int) -> int:
        return frames // self.rollout * self.epochs * self.batches


class FinetunePPO(OnPolicySettings):
    """Proximal policy optimization, with the clipped objective."""

    algorithm: Literal["ppo"] = "ppo"
    rollout: PositiveCount = 1024
    """Frames, of all copies together, that are collected between two rounds of updates."""
    epochs: PositiveCount = 10
    """Passes over each rollout, in shuffled batches of at most `batch_size`."""
    clip: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    """How far an action's probability may move from the proximal policy's and still gain."""
    entropy_weight: NonNegative = 0.0
    """The weight of the entropy bonus."""
    proximal_rate: Rate | None = None
    """PPO-EWMA: the proximal policy is a moving average of the actor, at this rate an update."""


class FinetuneA2C(OnPolicySettings):
    """Advantage actor-critic."""

    algorithm: Literal["a2c"] = "a2c"
    entropy_weight: NonNegative = 0.0
    """The weight of the entropy bonus."""


class FinetuneReinforce(OnPolicySettings):
    """REINFORCE, with the value function as its baseline."""

    algorithm: Literal["reinforce"] = "reinforce"
    gae_lambda: Fraction = 1.0
    """λ of the generalised advantage estimate: 0 trusts the value function, 1 the rewards."""
