"""The user's networks."""

from typing import Any

from rlpipe.config.network import NetworkSettings
from rlpipe.plugins import import_named


def network_factory(network: NetworkSettings) -> Any:
    """The pipeline file's own, or None. Never give it a checkpoint's `network`."""
    return import_named(network.factory, "network.factory", network) if network.factory else None
