"""The entries of the `limits` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rlpipe.config.base import Count, Number, Positive, Settings
from rlpipe.config.data import DurationText, steps_of
from rlpipe.errors import InputError


class LimitSettings(Settings):
    """An action's limits always hold. A reading's are penalised in training, and checked."""

    min: Number | None = None
    """The lowest value."""
    max: Number | None = None
    """The highest value."""
    max_move: Positive | None = None
    """The most by which an action may change in one step."""

    values: Annotated[list[Number], Field(min_length=1)] | None = None
    """The only values that an action may take. Found from the log unless given."""
    step: Positive | None = None
    """An action is a multiple of this."""
    min_hold: Count | DurationText | None = None
    """How long an action stays after a change: steps, or a duration such as `30min`."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if all(value is None for value in dict(self).values()):
            raise ValueError("give `min`, `max`, `max_move`, `values`, `step` or `min_hold`")
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError("`min` should be below `max`")
        if self.values and self.step:
            raise ValueError("give `values` or `step`, not both")
        return self

    def hold_in_steps(self, period: float | None) -> int | None:
        """A duration is rounded up to whole periods."""
        if not isinstance(self.min_hold, str):
            return self.min_hold
        if period is None:
            raise InputError(
                f"`min_hold: {self.min_hold}` needs the time between steps, which no log gives. "
                "Give a number of steps"
            )
        return steps_of(self.min_hold, period)
