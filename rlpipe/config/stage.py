"""What the `pretrain` and `finetune` sections hold, whatever their algorithm."""

from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from rlpipe.config.base import (
    Count,
    Fraction,
    Number,
    Positive,
    PositiveCount,
    Settings,
    defaults,
)
from rlpipe.config.hooks import HookSettings
from rlpipe.config.optimizers import Optimizers, Shape

Rate = Annotated[Number, Field(gt=0, le=1)]
Steps = Annotated[PositiveCount, Field(le=100)]


class Plugin(NamedTuple):
    """An algorithm from outside the package."""

    target: str
    """As `module:attribute`."""
    loss: Any


class StageSettings(Settings):
    actions: ClassVar[tuple[str, ...]] = ("continuous", "discrete", "mixed")
    """The kinds of action that the algorithm trains."""
    learns: ClassVar[tuple[str, ...]] = ("actor", "critics")
    """The agent's networks that it trains."""
    greedy: ClassVar[bool] = False
    """Whether its policy takes the critics' best choice, and not the actor's."""

    module: ClassVar[str] = "rlpipe.algorithms.{algorithm}"
    """Its `make_loss` takes the stage's job."""
    plugin: ClassVar[Plugin | None] = None
    needs_simulator: ClassVar[bool] = False
    """Whether it learns from what `fit` made."""

    algorithm: str
    batch_size: PositiveCount = 256
    """Transitions in one update."""
    learning_rate: Positive = 3e-4
    """For every part that has no rate of its own under `optimizers`."""
    optimizers: Optimizers = defaults()
    """An optimizer, schedule and clipping for each part."""
    eval_interval: Count = 2_000
    """Updates (pretrain) or frames (finetune) between the curve's points. 0 turns it off,
    as on a real system unless this, `eval_episodes` or `patience` is given."""
    eval_episodes: PositiveCount = 10
    """Episodes for each point."""
    patience: PositiveCount | None = None
    """Stop early after this many points in a row without a new best."""
    hooks: tuple[HookSettings, ...] = ()
    """What else runs beside the updates, in this order."""

    @property
    def critic_rows(self) -> int:
        """Rows that each critic is trained on in one update."""
        return self.batch_size

    @property
    def ticks(self) -> int:
        """The budget, in what the stage's trainer counts."""
        raise NotImplementedError

    def updates_due(self, frames: int) -> int:
        """After so many ticks."""
        return frames


class ReplaySettings(StageSettings):
    """For learners that fit critics to replayed transitions."""

    n_step: Steps = 3
    """Rewards that a target adds up before it bootstraps."""
    target_rate: Rate = 0.005
    """How far the target critics move towards the critics in each update."""
    target_interval: PositiveCount | None = None
    """Hard updates, in place of `target_rate`: copy the networks once in so many updates."""
    smoothing: Steps = 1
    """A logged amount is learned as the mean of this many, from its step on."""
    hindsight: Fraction = 0.5
    """Where the task has goals, the share of a batch that gets one which its episode reached."""


class PretrainStage(StageSettings):
    stage: ClassVar[str] = "pretrain"

    steps: PositiveCount = 20_000
    """Updates."""

    @property
    def ticks(self) -> int:
        return self.steps


class OfflineSettings(ReplaySettings, PretrainStage):
    """For learners that replay a log of transitions."""


class FloorSettings(Settings):
    """Stop collecting when returns stay low, and keep the starting policy."""

    min_return: Number
    """The level that a collected episode should reach."""
    episodes: PositiveCount = 3
    """How many in a row must fall below it."""


class FinetuneStage(StageSettings):
    stage: ClassVar[str] = "finetune"

    start: str | None = Field(default=None, alias="from")
    """In place of pretraining: a checkpoint, `champion`, `module:function` or an ONNX file."""
    frames: PositiveCount = 20_000
    """Environment steps to collect."""

    @property
    def ticks(self) -> int:
        return self.frames


Section = PretrainStage | FinetuneStage


class OnlineSettings(FinetuneStage):
    """For learners that step an environment."""

    envs: Annotated[PositiveCount, Field(le=1024)] = 1
    """Copies of the environment that collect side by side."""
    floor: FloorSettings | None = None
    """For systems that a bad policy can harm."""


class PrioritySettings(Settings):
    """Prioritised replay (Schaul and others, 2016) of the collected frames."""

    alpha: Fraction = 0.6
    """A frame is drawn in proportion to its last TD error to this power."""
    beta: Fraction = 0.4
    """How far the critics' loss makes up for that: 1 is in full."""


class OffPolicySettings(ReplaySettings, OnlineSettings):
    updates_per_frame: Positive = 1.0
    """Updates for each collected frame."""
    learning_starts: Count = 0
    """Frames to collect before the first update."""
    random_frames: Count = 0
    """Frames to collect with uniformly random actions, before the policy takes over."""
    offline_fraction: Fraction = 0.5
    """The log's share of each batch at frame 0."""
    final_offline_fraction: Fraction = 0.0
    """Its share from `anneal_frames` on."""
    anneal_frames: PositiveCount | None = None
    """Frames over which the share moves. All of `frames` unless given."""
    anneal: Shape = "linear"
    """How it moves. `constant` holds `offline_fraction` throughout."""
    offline_floor: Fraction | None = None
    """Its least share while returns are below the log's. Unless given, half of `offline_fraction`,
    or 0 where `anneal_frames` is set."""
    replay_capacity: PositiveCount | None = None
    """Replay only this many of the latest frames. All are still kept, for the stage's log."""
    prioritized: PrioritySettings | None = None
    """`{}` replays frames by their TD error. The log's part of a batch stays uniform."""
    background: bool = False
    """Step the environment in subprocesses while the learner updates. Resume is then not exact."""

    def updates_due(self, frames: int) -> int:
        return int(max(frames - self.learning_starts, 0) * self.updates_per_frame)


LARGEST_RADIUS = 2
"""The whole range of a scaled action."""


class GuardSettings(Settings):
    """Keeps the actor within a radius of an anchor. Collected returns steer the radius."""

    radius: Annotated[Number, Field(gt=0, le=LARGEST_RADIUS)] = 0.05
    """The first and least: a root mean square distance, with actions scaled to [-1, 1]."""
    loosen: Annotated[Number, Field(ge=1)] = 1.2
    """The radius's factor after a candidate that did at least as well as the recent ones."""
    tighten: Rate = 0.5
    """Its factor after one that is shown to be worse."""
    can_fail: bool | None = None
    """Take more care, since episodes can fail. It needs little noise. `auto` goes by the log."""


class GuardedSettings(Settings):
    average_rate: Rate | None = 0.005
    """Policies come from a running average of the actor, at this rate. `null`: the actor itself."""
    guard: GuardSettings | None = GuardSettings()
    """`null` lets the actor go where it will."""
