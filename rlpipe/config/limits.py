"""The entries of the `limits` section."""

from typing import Self

from pydantic import model_validator

from rlpipe.config.base import Number, Positive, Settings


class LimitSettings(Settings):
    """An action's limits always hold. A reading's are penalised in training, and checked."""

    min: Number | None = None
    """The lowest value."""
    max: Number | None = None
    """The highest value."""
    max_move: Positive | None = None
    """The most by which an action may change in one step."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min is None and self.max is None and self.max_move is None:
            raise ValueError("give `min`, `max` or `max_move`")
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError("`min` should be below `max`")
        return self
