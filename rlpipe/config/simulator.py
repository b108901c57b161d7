"""The `simulator` section."""

from rlpipe.config.base import Settings


class SimulatorSettings(Settings):
    """A simulator that is learned from the log."""
