"""What a stage logs. Values are averaged into a bounded number of points."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any

MOST_POINTS = 500


class Metrics:
    def __init__(self) -> None:
        self.points: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        self._open: dict[str, tuple[float, int]] = {}

    def add(self, name: str, total: float, count: int = 1) -> None:
        """Count `count` values, whose sum is `total`, towards the next point."""
        total_before, count_before = self._open.get(name, (0.0, 0))
        self._open[name] = (total_before + total, count_before + count)

    def set(self, name: str, value: float) -> None:
        """The next point's value, in place of an average."""
        self._open[name] = (value, 1)

    def record(self, step: int, name: str, value: float) -> None:
        """A point of its own, averaged with nothing."""
        self.points[name].append((step, value))

    def close_point(self, step: int) -> None:
        for name, (total, count) in self._open.items():
            self.points[name].append((step, total / count))
        self._open.clear()

    def write_csv(self, path: Path) -> None:
        rows = [(step, name, v) for name, points in self.points.items() for step, v in points]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("step", "name", "value"), *sorted(rows)])

    def state_dict(self) -> dict[str, Any]:
        return {"points": dict(self.points), "open": self._open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.points.update(state["points"])
        self._open = state["open"]


def read_points(path: Path) -> dict[str, list[tuple[int, float]]]:
    """What `write_csv` wrote."""
    points = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            points[row["name"]].append((int(row["step"]), float(row["value"])))
    return points
