"""Each algorithm's own settings, and the sections that they make."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, model_serializer, model_validator

from rlpipe.config.base import (
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    Settings,
)
from rlpipe.config.plugin import DUMPS_PLUGINS, or_a_plugin
from rlpipe.config.simulator import FinetuneBPTT, PretrainClone
from rlpipe.config.stage import (
    GuardedSettings,
    OfflineSettings,
    OffPolicySettings,
    OnlineSettings,
    Rate,
    StageSettings,
    Steps,
)

_WITH_VALUE = ("actor", "critics", "value")
Section = TypeVar("Section", bound=StageSettings)


class IQLSettings(Settings):
    learns: ClassVar[tuple[str, ...]] = _WITH_VALUE

    expectile: Annotated[Number, Field(gt=0, lt=1)] = 0.7
    """How optimistic V is about the logged actions: 0.5 is their mean, 1 their best."""
    beta: NonNegative | None = None
    """How sharply the actor prefers a high advantage. Unless given, 1, or 3 for choices."""


class SoftActorSettings(Settings):
    alpha: Positive = 0.01
    """The entropy bonus's weight at the start. It is then tuned towards `target_entropy`."""
    target_entropy: Number = -1.0
    """For each dimension of a continuous action."""
    choice_entropy: Fraction = 0.3
    """The target for choices, as a share of a uniform choice's entropy."""
    entropy_backup: bool = False
    """Put the bonus into the critics' target too, which moves a pretrained critic's values."""
    target_critics: PositiveCount | None = None
    """The target takes the least of this many critics, drawn at random. All unless given."""
    actor_critics: Literal["min", "mean"] = "min"
    """How the actor combines the critics."""
    actor_interval: PositiveCount = 1
    """Updates of the critics for each one of the actor."""


class CQLSettings(SoftActorSettings, StageSettings):
    alpha: Positive = 0.1
    """The entropy bonus's weight at the start. It is then tuned towards `target_entropy`."""
    penalty: NonNegative | None = None
    """On unlogged actions' values. Unless given, 1, or 3 when pretraining continuous actions."""
    samples: PositiveCount = 10
    """Actions drawn for the penalty from each of its three sources."""
    max_backup: bool = False
    """The target takes the best of `samples` next actions."""
    calibrated: bool = False
    """Cal-QL: never push the policy's actions below the logged return-to-go."""

    @property
    def critic_rows(self) -> int:
        return self.batch_size * (1 + 3 * self.samples)


class PretrainIQL(IQLSettings, OfflineSettings):
    """Implicit Q-learning."""

    algorithm: Literal["iql"] = "iql"
    deviation: NonNegative = 0.0
    """Above 0, the last updates refine a continuous action along the critics' gradient, by up to
    this many standard deviations of the logged actions."""


class PretrainCQL(CQLSettings, OfflineSettings):
    """Conservative Q-learning."""

    algorithm: Literal["cql"] = "cql"
    learning_rate: Positive = 1e-3
    """For every part that has no rate of its own under `optimizers`."""


class PretrainBC(OfflineSettings):
    """Behaviour cloning. Its critics learn the logged policy's values, for the handoff."""

    learns: ClassVar[tuple[str, ...]] = _WITH_VALUE

    algorithm: Literal["bc"] = "bc"
    observation_noise: NonNegative = 0.0
    """On what the actor sees, in standard deviations. Few rows are else learned by heart."""


class FinetuneSAC(GuardedSettings, SoftActorSettings, OffPolicySettings):
    """Soft actor-critic."""

    algorithm: Literal["sac"] = "sac"
    actor_interval: PositiveCount = 2
    """Updates of the critics for each one of the actor."""
    critic_warmup: Count = 1_000
    """Updates in which only the critics learn."""


class FinetuneIQL(IQLSettings, OffPolicySettings):
    """Implicit Q-learning, continued online."""

    algorithm: Literal["iql"] = "iql"


class FinetuneCQL(CQLSettings, OffPolicySettings):
    """Conservative Q-learning, continued online."""

    algorithm: Literal["cql"] = "cql"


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


class AutoSettings(Settings):
    chosen: ClassVar[tuple[str, ...]] = (
        *("learning_rate", "n_step", "smoothing", "updates_per_frame"),
        *("offline_fraction", "final_offline_fraction", "guard", "average_rate", "optimizers"),
    )
    """Unless they are given. The defaults that they inherit then count for nothing."""

    @model_serializer(mode="wrap")
    def _without_what_is_chosen(self, dump: Any) -> Any:
        left_open = set(self.chosen) - self.model_fields_set
        return {key: value for key, value in dump(self).items() if key not in left_open}

    def as_section(self, kind: type[Section], settings: dict[str, Any]) -> Section:
        given = {key: getattr(self, key) for key in self.model_fields_set - {"algorithm"}}
        if "learning_rate" in given:  # It holds for every part, as with any algorithm.
            settings = settings | {"optimizers": {}}
        section = kind.model_validate(settings, context={"folder": self._folder})
        return section.model_copy(update=given)


class PretrainAuto(AutoSettings, OfflineSettings):
    """Chosen from the log, as are its rates and `smoothing` unless they are given."""

    algorithm: Literal["auto"] = "auto"


class FinetuneAuto(AutoSettings, GuardedSettings, OffPolicySettings):
    """Chosen from the log, as are its rates, shares, steps and `guard` unless they are given."""

    algorithm: Literal["auto"] = "auto"
    critic_warmup: Count = 1_000
    """Updates in which only the critics learn."""


_Pretrainers = (
    PretrainAuto
    | PretrainIQL
    | PretrainCQL
    | PretrainBC
    | PretrainTD3BC
    | PretrainReBRAC
    | PretrainClone
)
_Finetuners = (
    FinetuneAuto
    | FinetuneSAC
    | FinetuneIQL
    | FinetuneCQL
    | FinetuneTD3
    | FinetuneReBRAC
    | FinetuneDDPG
    | FinetuneDQN
    | FinetunePPO
    | FinetuneA2C
    | FinetuneReinforce
    | FinetuneBPTT
)
PretrainSettings = Annotated[
    _Pretrainers,
    Field(discriminator="algorithm"),
    or_a_plugin(OfflineSettings, _Pretrainers, default="iql"),
    DUMPS_PLUGINS,
]
FinetuneSettings = Annotated[
    _Finetuners,
    Field(discriminator="algorithm"),
    or_a_plugin(OffPolicySettings, _Finetuners, default="sac"),
    DUMPS_PLUGINS,
]
