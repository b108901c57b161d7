"""The entries of a stage's `hooks` list."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from rlpipe.config.base import CodeName, NonNegative, PositiveCount, Settings
from rlpipe.config.env import EnvSettings


class ValidationRewardSettings(Settings):
    """Runs episodes of its own, and logs `<label>_return` and `<label>_length`."""

    hook: Literal["validation_reward"]
    interval: PositiveCount = 2_000
    """Updates (pretrain) or frames (finetune) between two rounds."""
    episodes: PositiveCount = 10
    """Episodes in a round."""
    env: EnvSettings | None = None
    """An environment of its own, with the same spaces. Unless given, the pipeline's."""
    at_start: bool = True
    """Run a round before training too."""
    exploration: Literal["deterministic", "random"] = "deterministic"
    """The policy's best guess, or actions drawn as the learner would collect them."""
    info: tuple[str, ...] = ()
    """Scalars in the environment's `info`, whose last values are logged as `<label>_<key>`."""
    label: str = Field(default="validation", pattern=r"^\w{1,50}$")
    """What its metrics' names start with."""


class LogSettings(Settings):
    """Logs more than the losses and the collected episodes, which are always logged."""

    hook: Literal["log"]
    rewards: bool = True
    """`reward_mean`, in raw units: of the collected steps, or in pretraining of the batches."""
    actions: bool = True
    """`action_<i>`: each dimension's mean in raw units, or each choice's share."""
    counters: bool = True
    """`updates`, and in fine-tuning `frames` and `episodes`."""
    timings: bool = True
    """`seconds_updating` and `seconds_elsewhere`, for each step of the stage."""


class SnapshotSettings(Settings):
    """Keeps checkpoints from along the way, as `snapshots/<step>.safetensors` in the artifact."""

    hook: Literal["snapshots"]
    interval: PositiveCount = 2_000
    """Updates (pretrain) or frames (finetune) between two snapshots."""
    keep: PositiveCount = 10
    """How many of the latest are kept."""


class EarlyStoppingSettings(Settings):
    """Ends the stage when a logged metric no longer improves."""

    hook: Literal["early_stopping"]
    metric: str = "validation_return"
    """A name in `metrics.csv`."""
    mode: Literal["max", "min"] = "max"
    """Which way is better."""
    patience: PositiveCount = 5
    """Points of that metric in a row without an improvement."""
    min_delta: NonNegative = 0.0
    """An improvement beats the best so far by more than this."""


class CustomHookSettings(Settings):
    """A subclass of TorchRL's `TrainerHookBase`."""

    hook: Literal["custom"]
    name: CodeName = Field(alias="class")
    """`module:Class`. It may lie beside the pipeline file."""
    kwargs: dict[str, JsonValue] = {}
    """Arguments for the class."""


HookSettings = Annotated[
    ValidationRewardSettings
    | LogSettings
    | SnapshotSettings
    | EarlyStoppingSettings
    | CustomHookSettings,
    Field(discriminator="hook"),
]
