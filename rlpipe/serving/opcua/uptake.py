"""Telling from the actuator's next position whether the PLC applied what was written."""

from collections.abc import Mapping
from typing import Any

from rlpipe.serving.unit import Step

_FLOAT32 = 2**-23
_ROUNDED = 1e-3
"""A share of an action's range."""
_CONVINCING = 5
_FORGIVEN = 2


class Uptake:
    """An exact match is proof. A PLC may also round, filter or limit a move.

    So a step that comes closer counts too, after one that counted. The PLC's own controller often
    comes closer by chance, so to begin takes an exact match, or several closer steps in a row from
    a PLC that has never been exact.
    """

    def __init__(self) -> None:
        self._closer = self._missed = 0
        self._following = self._ever_exact = False

    @property
    def lacking(self) -> bool:
        """For long enough to tell a person. A PLC may want a few beats before it switches."""
        return self._missed > _FORGIVEN

    def pause(self) -> None:
        self._missed = 0

    def shown(self, step: Step, later: Mapping[str, Any]) -> bool:
        assert step.served is not None
        parts, exact, closer = step.served.signature.action.parts, True, True
        for part, (name, sent) in zip(parts, (step.applied or {}).items(), strict=True):
            miss = float("inf") if later.get(name) is None else abs(sent - later[name])
            move = abs(sent - step.readings[name])
            exact &= miss <= _FLOAT32 * abs(sent)
            closer &= miss < move or miss <= _ROUNDED * (part.high - part.low)
        self._closer = self._closer + 1 if closer else 0
        self._ever_exact |= exact and any(step.readings[n] != later[n] for n in step.applied or {})
        convinced = self._closer >= _CONVINCING and not self._ever_exact
        self._following = exact or convinced or (closer and self._following)
        self._missed = 0 if self._following else self._missed + 1
        return self._following
