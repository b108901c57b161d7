"""The geometry of charts, in percent of a plot's width and height, so that text keeps its size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Point = tuple[float, float]
_MARGIN = 0.06


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float]) -> "Axis":
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        flat = math.isclose(low, high)
        margin = _MARGIN * ((abs(low) or 1.0) if flat else high - low)
        return cls(low - margin, high + margin)

    def right(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def down(self, value: float) -> float:
        return round(100 - self.right(value), 2)

    def ticks(self, most: int = 5) -> list[tuple[float, str]]:
        """Round values on the axis, each with its label."""
        least = (self.high - self.low) / most
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= least)
        indices = range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)
        return [(index * step, _label(index * step, step)) for index in indices]


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    points: Sequence[Point]

    @classmethod
    def over_steps(cls, points: Sequence[Point], y: Axis | None = None, end: float = 0) -> "Plot":
        finite = [point for point in points if math.isfinite(point[1])]
        last = max(1, end, *(step for step, _ in finite))
        return cls(Axis(0, last), y or Axis.around(value for _, value in finite), finite)

    @classmethod
    def side_by_side(cls, *series: Sequence[float]) -> list["Plot"]:
        axis = Axis.around(value for values in series for value in values)
        return [cls.over_steps(list(enumerate(values)), axis) for values in series]

    @property
    def places(self) -> list[Point]:
        return [(self.x.right(x), self.y.down(y)) for x, y in self.points]

    @property
    def path(self) -> str:
        return " ".join(f"{x},{y}" for x, y in self.places)


def _label(value: float, step: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if step >= size and value:
            return f"{value / size:.12g}{suffix}"
    return f"{value:,.12g}"
