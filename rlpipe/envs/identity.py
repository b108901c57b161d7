"""What makes one environment the same as another, for the reuse of artifacts."""

import importlib.metadata
import importlib.util
from functools import cache
from typing import Any

from rlpipe.config.env import EnvSettings
from rlpipe.envs.make import registered
from rlpipe.plugins import source_digest

_HOW_IT_IS_RUN = ("real", "eval_copies", "subprocesses", "step_timeout", "restarts")


def env_identity(settings: EnvSettings) -> dict[str, Any]:
    """Its settings, the source of the module that makes it, and its packages' versions."""
    entry = settings.factory or registered(settings).entry_point
    module = entry.partition(":")[0] if isinstance(entry, str) else str(entry.__module__)
    identity = settings.as_json(*_HOW_IT_IS_RUN)
    if settings.id:
        spec = registered(settings)
        identity["registered"] = [spec.max_episode_steps, _plain(spec.kwargs)]
    packages = [module.partition(".")[0]]
    if "mujoco" in module or "robotics" in module:
        packages.append("mujoco")
    identity["packages"] = {name: _version(name) for name in packages}
    identity["source"] = source_digest(module, "env", settings)
    return identity


def _plain(arguments: dict[str, Any]) -> dict[str, Any]:
    # Other objects have no spelling that is the same in every process.
    return {key: value for key, value in arguments.items() if isinstance(value, str | int | float)}


@cache
def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        owners = importlib.metadata.packages_distributions().get(package)
        return importlib.metadata.version(owners[0]) if owners else None
