"""The `env` section."""

from typing import Any, Self

from pydantic import Field, JsonValue, model_validator

from rlpipe.config.base import Count, Positive, PositiveCount, Settings


class EnvSettings(Settings):
    """The simulator or real system. A plain name stands for `{id: name}`."""

    id: str | None = None
    """A Gymnasium id, such as `Pendulum-v1` or `my_module:MyEnv-v0`."""
    factory: str | None = Field(default=None, pattern=r"^[\w.]+:[\w.]+$")
    """`module:function`, which returns the environment. It may lie beside the pipeline file."""
    kwargs: dict[str, JsonValue] = {}
    """Arguments for `gymnasium.make` or the factory."""
    version: str | int | float | None = None
    """Change it when the environment changed in a way that rlpipe cannot see."""
    max_episode_steps: PositiveCount | None = None
    """End each episode after this many steps, in place of the environment's own limit."""
    frame_skip: PositiveCount = 1
    """Repeat each action this many times and add up the rewards."""
    real: bool = False
    """It is a real system, so a resumed run never replays actions to restore an episode."""
    step_timeout: Positive | None = None
    """Seconds after which a step or reset counts as hung. Setting it uses subprocesses."""
    restarts: Count = 0
    """How often a stage may restart an environment that raised, hung or died."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.id is None) == (self.factory is None):
            raise ValueError("give either `id` or `factory`")
        return self

    @property
    def label(self) -> str:
        return str(self.id or self.factory)
