"""The `validation` and `gate` sections."""

from rlpipe.config.base import Fraction, Number, PositiveCount, Settings


class ValidationSettings(Settings):
    """How candidates are scored."""

    episodes: PositiveCount = 100
    """Episodes that each policy plays."""
    holdout: Fraction = 0.1
    """Without `env`: the share of the log's episodes that is kept out of training."""


class GateSettings(Settings):
    """When a candidate becomes the champion."""

    min_return: Number | None = None
    """The mean return that a candidate must reach."""
