"""The settings of the learners whose policy has no randomness of its own."""

from typing import ClassVar, Literal

from rlpipe.config.base import Count, Fraction, NonNegative, Positive, PositiveCount, Settings
from rlpipe.config.stage import GuardedSettings, OfflineSettings, OffPolicySettings, Steps


class TD3Settings(Settings):
    actions: ClassVar[tuple[str, ...]] = ("continuous",)

    actor_interval: PositiveCount = 2
    """Updates of the critics for each one of the actor."""
    target_noise: NonNegative = 0.2
    """The standard deviation of the noise on the target's action, which lies in [-1, 1]."""
    target_noise_clip: NonNegative = 0.5
    """The largest size of that noise."""


class NoisySettings(OffPolicySettings):
    actions: ClassVar[tuple[str, ...]] = ("continuous",)

    exploration_noise: NonNegative = 0.1
    """The standard deviation of the noise on collected actions, scaled to [-1, 1]."""
    critic_warmup: Count = 1_000
    """Updates in which only the critics learn."""


class PretrainTD3BC(TD3Settings, OfflineSettings):
    """TD3 with a behaviour cloning term."""

    algorithm: Literal["td3_bc"] = "td3_bc"
    value_weight: Positive = 2.5
    """The paper's α: the weight of the normalised value, against 1 for cloning."""


class FinetuneTD3(TD3Settings, NoisySettings):
    """Twin delayed DDPG."""

    algorithm: Literal["td3"] = "td3"


class ReBRACSettings(TD3Settings):
    deviation: Positive = 0.55
    """How far the actor may lie from the logged actions' mean, in their standard deviations."""


class PretrainReBRAC(ReBRACSettings, OfflineSettings):
    """TD3 with a cloning term whose weight sets itself."""

    algorithm: Literal["rebrac"] = "rebrac"
    n_step: Steps = 6
    """Rewards that a target adds up before it bootstraps."""
    learning_rate: Positive = 1e-3
    """For every part that has no rate of its own under `optimizers`."""


class FinetuneReBRAC(ReBRACSettings, GuardedSettings, NoisySettings):
    """ReBRAC, continued online. It clones the collected actions as well as the logged ones."""

    algorithm: Literal["rebrac"] = "rebrac"
    deviation: Positive = 0.8
    """How far the actor may lie from the replayed actions' mean, in their standard deviations."""


class FinetuneDDPG(NoisySettings):
    """Deep deterministic policy gradient."""

    algorithm: Literal["ddpg"] = "ddpg"


class FinetuneDQN(OffPolicySettings):
    """Deep Q-learning. Its policy is the critics' best choice."""

    actions: ClassVar[tuple[str, ...]] = ("discrete",)
    greedy: ClassVar[bool] = True

    algorithm: Literal["dqn"] = "dqn"
    double: bool = True
    """The critic chooses the next action and its target values it."""
    epsilon: Fraction | None = None
    """The chance of a random choice at frame 0. Unless given, 1 from nothing and else 0.1."""
    final_epsilon: Fraction = 0.02
    """The chance from `epsilon_frames` on."""
    epsilon_frames: PositiveCount | None = None
    """Frames over which the chance moves linearly. A fifth of `frames` unless given."""
