"""Telling by quality and timestamps which of a server's values can be acted on."""

import math
from typing import Any

from rlpipe.serving.opcua.session import Scan, Value
from rlpipe.serving.served import Watched

STALE_PERIODS = 5
_UNMOVED_PERIODS = 1.5
"""Coming values move up at each step. One step may come just before the server moves them."""


class Health:
    def __init__(self, stale_after: float | None) -> None:
        self._stale_after = stale_after
        self._seen: dict[str, tuple[Value, float]] = {}
        self._arrays: dict[str, tuple[str, float]] = {}

    def check(self, served: Watched, scan: Scan, now: float) -> tuple[dict[str, Any], str | None]:
        """The readings, with None for each that is unfit, and the first fault among them."""
        faults = {}
        for name in (*served.tags.readings, *served.tags.actions):
            if not (found := scan.tags[name]).quality.startswith("Good"):
                faults[name] = f"{name} has the quality {found.quality}"
            elif found.number is None:
                faults[name] = f"{name} is not a finite number"
            elif self._age(name, scan, now) > (oldest := self._oldest(served, name, found)):
                faults[name] = f"{name} is stale (over {oldest:g} s old)"
        readings = {name: each.value for name, each in scan.tags.items()}
        return readings | dict.fromkeys(faults), next(iter(faults.values()), None)

    def coming(
        self, served: Watched, scan: Scan, now: float
    ) -> tuple[dict[str, list[Any]], str | None]:
        """The arrays that a policy needs, or else a fault. It judges their numbers itself."""
        assert served.period is not None
        arrays = {}
        for wanted in served.signature.derived.ahead:
            if (found := scan.ahead.get(name := wanted.column)) is None:
                return {}, f"service.opcua.ahead has no node for {name}"
            what = f"service.opcua.ahead.{name}"
            if not found.quality.startswith("Good"):
                return {}, f"{what} has the quality {found.quality}"
            if not isinstance(found.value, list) or not all(
                isinstance(each, int | float) for each in found.value
            ):
                return {}, f"{what} is not an array of numbers"
            arrays[name] = values = found.value[: wanted.steps]
            if self._arrays.get(name, ("",))[0] != (text := repr(values)):
                self._arrays[name] = text, now
            unmoved = now - self._arrays[name][1] > _UNMOVED_PERIODS * served.period
            if unmoved and len(set(values)) > 1:
                return {}, f"{what} is stale, as its values do not move up at each step"
        return arrays, None

    def _oldest(self, served: Watched, name: str, found: Value) -> float:
        """Many servers stamp a value only when it changes, so the log says how long that takes."""
        assert served.period is not None
        screen = served.guards.screen
        usual = screen.behaviours.get(name)
        if name in (*served.tags.actions, *screen.steady) or (usual and found.value in usual.rests):
            return math.inf
        still = usual.longest_still if usual else 0
        return self._stale_after or (STALE_PERIODS + still) * served.period

    def _age(self, name: str, scan: Scan, now: float) -> float:
        """By both clocks, so that neither a stopped one nor one that is set wrongly misleads."""
        found = scan.tags[name]
        if name not in self._seen or self._seen[name][0] != found:
            self._seen[name] = found, now
        by_server = 0 if scan.time is None or found.stamp is None else scan.time - found.stamp
        return max(now - self._seen[name][1], by_server)
