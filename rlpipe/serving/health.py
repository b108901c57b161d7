"""Telling which of a server's values can be acted on."""

import math
from typing import Any

from rlpipe.config.control import ControlPipeline
from rlpipe.data.service_log import Tags
from rlpipe.formulas.columns import globbed, named
from rlpipe.serving.opcua import Scan, Value

STALE_PERIODS = 5


class Health:
    def __init__(self, settings: ControlPipeline) -> None:
        assert settings.service.opcua is not None
        data, self._opcua = settings.data, settings.service.opcua
        self._steady = [*self._opcua.steady]
        if data:
            self._steady += [*data.hold, *(data.columns.exogenous or [])]
        self._needed: tuple[str, ...] = ()
        self._moving: set[str] = set()
        self._oldest = math.inf
        self._seen: dict[str, tuple[object, float]] = {}

    def watch(self, tags: Tags, period: float) -> None:
        paths = [(name,) for name in tags.readings]
        steady = {
            name
            for pattern in self._steady
            for (name,) in named(pattern, paths)
            or globbed(pattern, paths)
            or (paths[int(pattern) :][:1] if pattern.isdecimal() else [])
        }
        self._needed, self._moving = (*tags.readings, *tags.actions), set(tags.readings) - steady
        self._moving -= set(tags.actions)
        self._oldest = self._opcua.stale_after or STALE_PERIODS * period

    def check(self, scan: Scan, now: float) -> tuple[dict[str, Any], str | None]:
        """The readings, with None for each that is unfit, and the first fault among them."""
        readings = {name: each.value for name, each in scan.tags.items()}
        faults = []
        for name in self._needed:
            if fault := self._fault(name, scan.tags[name], scan.time, now):
                readings[name] = None
                faults.append(f"{name} {fault}")
        return readings, next(iter(faults), None)

    def _fault(self, name: str, found: Value, server_time: float | None, now: float) -> str | None:
        if not found.quality.startswith("Good"):
            return f"has the quality {found.quality}"
        if not (isinstance(found.value, int | float) and math.isfinite(found.value)):
            return "is not a finite number"
        if name not in self._moving:
            return None
        # Two ages, so that neither a server whose clock has stopped nor one that is set wrongly
        # against ours can mislead.
        if name not in self._seen or self._seen[name][0] != found:
            self._seen[name] = found, now
        age = now - self._seen[name][1]
        if server_time is not None and found.stamp is not None:
            age = max(age, server_time - found.stamp)
        return f"is stale (over {self._oldest:g} s old)" if age > self._oldest else None
