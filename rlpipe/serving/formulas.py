"""The pipeline file's formulas over a unit's latest steps, as ingest would work them out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlpipe.formulas.columns import named
from rlpipe.formulas.expression import Expression, Variable

Row = Mapping[str, Any]


def tag_of(variable: Variable, tags: Sequence[str]) -> str | None:
    found = named(variable.name, tags)
    return found[0] if len(found) == 1 else None


class StepFormula:
    def __init__(self, expression: Expression, tags: Sequence[str]) -> None:
        self.expression = expression
        self.tags = {each: tag_of(each, tags) for each in expression.variables}
        shifts = [0, *(shift for _, shift in expression.reads)]
        self.ahead = max(shifts)
        self.span = self.ahead - min(shifts) + 1
        """How many rows it reads."""

    def value(self, rows: Sequence[Row]) -> float:
        """For the row that lies `ahead` before the last. NaN where something is missing."""
        if len(rows) < self.span:
            return math.nan
        cells = {
            (variable, shift): _number(rows[shift - self.ahead - 1].get(tag or ""))
            for variable, shift in self.expression.reads
            for tag in [self.tags[variable]]
        }
        if any(map(math.isnan, cells.values())):
            return math.nan
        with np.errstate(all="ignore"):
            return float(self.expression.value(lambda *read: np.float64(cells[read])))


def _number(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return math.nan
