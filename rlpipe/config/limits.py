"""The entries of the `limits` section."""

from rlpipe.config.base import Number, Positive, Settings


class LimitSettings(Settings):
    """An action's limits always hold. A reading's are penalised in training, and checked."""

    min: Number | None = None
    """The lowest value."""
    max: Number | None = None
    """The highest value."""
    max_move: Positive | None = None
    """The most by which an action may change in one step."""
