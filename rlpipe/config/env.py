"""The `env` section."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from rlpipe.config.base import CodeName, Count, Number, Positive, PositiveCount, Settings


class WorldSettings(Settings):
    """Whatever a policy is tried in."""

    named_by: ClassVar[str] = "id"
    """The key that a plain name stands for."""

    version: str | int | float | None = None
    """Change it when the environment changed in a way that rlpipe cannot see."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {cls.named_by: value} if isinstance(value, str) else value


class EnvSettings(WorldSettings):
    """The simulator or real system. A plain name stands for `{id: name}`."""

    adapter: ClassVar[str | None] = None
    """The `module:function` that makes a Gymnasium environment of what the factory returns."""

    id: str | None = None
    """A Gymnasium id, such as `Pendulum-v1` or `my_module:MyEnv-v0`."""
    factory: CodeName | None = None
    """`module:function`, which returns a new Gymnasium or TorchRL environment on each call."""
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for `gymnasium.make` or the factory."""
    max_episode_steps: PositiveCount | None = None
    """End each episode after this many of the environment's steps, in place of its own limit."""
    frame_skip: PositiveCount = 1
    """Repeat each action this many times and add up the rewards."""
    reward_weights: tuple[Number, ...] | dict[str, Number] | None = None
    """A list weighs the entries of a vector reward. A section weighs numbers in `info` by their
    keys, and the environment's own as `reward`. The log must have the same weighted sum."""
    real: bool = False
    """A real system: episodes are played one at a time, and never replayed on resume."""
    eval_copies: PositiveCount = 10
    """How many copies play side by side in evaluation and validation."""
    subprocesses: Literal["auto"] | bool = "auto"
    """A process for each copy. `auto`: when `finetune.envs` > 1 or `step_timeout` is set."""
    step_timeout: Positive | None = None
    """Seconds after which a step or a reset counts as hung."""
    restarts: Count = 0
    """How often a stage may restart an environment that raised, hung or died."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.id is None) == (self.factory is None):
            raise ValueError("give either `id` or `factory`")
        if self.step_timeout and not self.subprocesses:
            raise ValueError("`step_timeout` needs subprocesses, since only those can be ended")
        return self

    @property
    def label(self) -> str:
        return str(self.id or self.factory)
