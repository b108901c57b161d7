"""The pipeline file for a team of cooperating agents."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from rlpipe.config.algorithms import FinetuneDQN
from rlpipe.config.base import NonNegative, PositiveCount, defaults
from rlpipe.config.control import EpisodicPipeline, NetworkSettings
from rlpipe.config.data import ColumnSettings, DataSettings, Names
from rlpipe.config.env import EnvSettings
from rlpipe.config.hooks import ValidationRewardSettings
from rlpipe.config.stage import OfflineSettings

_NOT_FOR_TEAMS = {"action_kind", "action_bounds", "normalized_actions", "grid", "hold"}
_NOT_FOR_TEAMS |= {"known_ahead", "clock"}


class TeamEnv(EnvSettings):
    """A PettingZoo parallel environment, by its `factory`. A plain name stands for that."""

    named_by: ClassVar[str] = "factory"
    adapter: ClassVar[str | None] = "rlpipe.team.env:as_one_env"

    @model_validator(mode="after")
    def _has_a_factory(self) -> Self:
        if self.factory is None:
            raise ValueError("a team needs `factory`, such as mpe2.simple_spread_v4:parallel_env")
        return self


class TeamColumns(ColumnSettings):
    """Which columns play which role. A table has a row for each agent at each step."""

    agent: Names | None = None
    """The agent's name, as the environment spells it."""


class TeamData(DataSettings):
    """The tables to learn from. `grid`, `hold` and the keys about amounts are refused."""

    columns: TeamColumns = TeamColumns()

    @model_validator(mode="after")
    def _applies(self) -> Self:
        if given := sorted(_NOT_FOR_TEAMS & self.for_identity().keys()):
            raise ValueError(f"`{given[0]}` does not apply to a team")
        return self


class TeamNetwork(NetworkSettings):
    """The Q network that all agents share, and how their values become the team's."""

    critics: PositiveCount = 1
    """How many Q networks are trained side by side."""
    mixer: Literal["independent", "vdn", "qmix"] = "qmix"
    """Each agent learns the team's return alone, or their values are added, or mixed by state."""
    mixer_width: PositiveCount = 32
    """The hidden width of QMIX's mixing network."""


class PretrainTeam(OfflineSettings):
    """Conservative Q-learning, with a penalty for each agent."""

    actions: ClassVar[tuple[str, ...]] = ("joint",)
    learns: ClassVar[tuple[str, ...]] = ("critics",)
    module: ClassVar[str] = "rlpipe.team.loss"
    greedy: ClassVar[bool] = True

    algorithm: Literal["cql"] = "cql"
    penalty: NonNegative = 1.0
    """The weight of the term that pushes down the values of choices outside the log."""

    @model_validator(mode="after")
    def _does_not_explore(self) -> Self:
        for hook in self.hooks:
            if isinstance(hook, ValidationRewardSettings) and hook.exploration == "random":
                raise ValueError(
                    "a team explores only in fine-tuning, so `exploration: random` belongs there"
                )
        return self


class FinetuneTeam(FinetuneDQN):
    """Deep Q-learning, in which each agent explores by itself."""

    actions: ClassVar[tuple[str, ...]] = ("joint",)
    learns: ClassVar[tuple[str, ...]] = ("critics",)
    module: ClassVar[str] = "rlpipe.team.loss"

    penalty: NonNegative = 1.0
    """Pretraining's penalty, kept on the batch in proportion to the log's share of it."""

    @model_validator(mode="after")
    def _replays_uniformly(self) -> Self:
        if self.prioritized:
            raise ValueError("`prioritized` does not apply to a team")
        return self


class TeamPipeline(EpisodicPipeline):
    """Agents with discrete actions, who share one return."""

    env: TeamEnv = Field()
    data: TeamData | None = None
    """Required, unless `pretrain` is null."""
    network: TeamNetwork = defaults()
    pretrain: PretrainTeam | None = defaults()
    """`null` trains online from nothing."""
    finetune: FinetuneTeam | None = defaults()
    """`null` skips the stage."""
