"""Finding the code that a pipeline file names."""

import importlib
import sys
from functools import reduce
from pathlib import Path
from typing import Any

from rlpipe.config.base import Settings, is_url
from rlpipe.config.network import NetworkSettings
from rlpipe.errors import InputError

_added: list[str] = []
"""The one pipeline folder that is on `sys.path` because of us."""
_seen: dict[str, tuple[Path, bytes]] = {}
"""The file and the source of each module that was looked for beside a pipeline file."""


def look_beside_pipeline(module: str, settings: Settings) -> None:
    """Let modules beside the pipeline file be imported, after those that are installed.

    One process may run several pipelines, or one whose simulator was edited in between. Python
    would go on with the module that it imported first, so that one is forgotten.
    """
    folder = settings.resolve(".")
    if is_url(folder):
        return
    if folder not in sys.path:
        sys.path[:] = [entry for entry in sys.path if entry not in _added] + [folder]
        _added[:] = [folder]
    importlib.invalidate_caches()
    file = Path(folder, f"{module}.py")
    if file.is_file():
        now = (file, file.read_bytes())
        if _seen.setdefault(module, now) != now:
            sys.modules.pop(module, None)
            _seen[module] = now


def import_named(name: str, key: str, settings: Settings) -> Any:
    """The object that `module:attribute` names. `key` is where the pipeline file said so."""
    module, _, attribute = name.partition(":")
    look_beside_pipeline(module, settings)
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
