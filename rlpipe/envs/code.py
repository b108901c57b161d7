"""Finding the code that a pipeline file names."""

import importlib
import sys
from functools import reduce
from typing import Any

from rlpipe.config.base import Settings, is_url
from rlpipe.config.network import NetworkSettings
from rlpipe.errors import InputError


def look_beside_pipeline(settings: Settings) -> None:
    """Let modules beside the pipeline file be imported, after those that are installed."""
    folder = settings.resolve(".")
    if not is_url(folder) and folder not in sys.path:
        sys.path.append(folder)
        importlib.invalidate_caches()


def import_named(name: str, key: str, settings: Settings) -> Any:
    """The object that `module:attribute` names. `key` is where the pipeline file said so."""
    look_beside_pipeline(settings)
    module, _, attribute = name.partition(":")
    try:
        imported = importlib.import_module(module)
        return reduce(getattr, attribute.split("."), imported) if attribute else imported
    except Exception as error:
        raise InputError(
            f"{key}: cannot import {name}: {type(error).__name__}: {error}. "
            "The module must be installed, or lie beside the pipeline file."
        ) from error


def network_factory(network: NetworkSettings) -> Any:
    """The pipeline file's own, or None. Never give it a checkpoint's `network`."""
    return import_named(network.factory, "network.factory", network) if network.factory else None
