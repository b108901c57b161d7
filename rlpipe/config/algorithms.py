"""Each algorithm's own settings, and the sections that they make."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rlpipe.config.base import (
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    Settings,
)
from rlpipe.config.deterministic import (
    FinetuneDDPG,
    FinetuneDQN,
    FinetuneReBRAC,
    FinetuneTD3,
    PretrainReBRAC,
    PretrainTD3BC,
)
from rlpipe.config.on_policy import FinetuneA2C, FinetunePPO, FinetuneReinforce
from rlpipe.config.plugin import DUMPS_PLUGINS, or_a_plugin
from rlpipe.config.simulator import FinetuneBPTT, PretrainClone
from rlpipe.config.stage import GuardedSettings, OfflineSettings, OffPolicySettings, StageSettings

_WITH_VALUE = ("actor", "critics", "value")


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


class PretrainCQL(CQLSettings, OfflineSettings):
    """Conservative Q-learning."""

    algorithm: Literal["cql"] = "cql"
    learning_rate: Positive = 1e-3
    """For every part that has no rate of its own under `optimizers`."""


class PretrainBC(OfflineSettings):
    """Behaviour cloning. Its critics learn the logged policy's values, for the handoff."""

    learns: ClassVar[tuple[str, ...]] = _WITH_VALUE

    algorithm: Literal["bc"] = "bc"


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


_Pretrainers = (
    PretrainIQL | PretrainCQL | PretrainBC | PretrainTD3BC | PretrainReBRAC | PretrainClone
)
_Finetuners = (
    FinetuneSAC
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
