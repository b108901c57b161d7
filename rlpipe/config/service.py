"""The `service` section."""

from rlpipe.config.base import Settings


class ServiceSettings(Settings):
    """How `rlpipe host` and `rlpipe connect` put the champion into service."""
