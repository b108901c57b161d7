"""A simulated heater and its sluggish PI controller. `python heater.py` writes a month of log.

The power reaches the element six minutes late. The room's temperature is measured, a draught is
not, and the sensor lags and is noisy. A step is one minute.
"""

import csv
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

Tags = dict[str, float]

START = datetime(2025, 3, 1)
PERIOD = timedelta(minutes=1)
DEAD_TIME = 6
MOVE_COST = 0.1


class Plant:
    def __init__(self, seed: int = 0, quiet: bool = False) -> None:
        """A `quiet` one keeps its setpoint."""
        self._random, self._quiet = np.random.default_rng(seed), quiet
        self._sensor = self._element = self._setpoint = self._measured = 55.0
        self._room = self._draught = 0.0
        self._pipe = deque([50.0] * (DEAD_TIME + 1), maxlen=DEAD_TIME + 1)

    def readings(self) -> Tags:
        """`power` is where the actuator stands."""
        return {
            "temp": round(self._measured, 2),
            "temp_sp": self._setpoint,
            "ambient": round(20 + 6 * self._room, 2),
            "power": self._pipe[-1],
        }

    def step(self, action: Mapping[str, float]) -> None:
        self._pipe.append(min(max(action["power"], 0.0), 100.0))
        settles_at = 20 + 6 * self._room + 1.5 * self._draught + 0.7 * self._pipe[0]
        self._element += (settles_at - self._element) / 18
        self._sensor += (self._element - self._sensor) / 5
        room, draught, noise = self._random.standard_normal(3).tolist()
        self._room = 0.99 * self._room + 0.14 * room
        self._draught = 0.995 * self._draught + 0.1 * draught
        self._measured = self._sensor + 0.15 * noise
        if self._random.random() < 1 / 150 and not self._quiet:
            self._setpoint = round(self._random.uniform(40, 70), 1)


class PID:
    """In velocity form, so that it takes over from wherever the actuator stands."""

    def __init__(self, proportional: float = 0.8, integral: float = 0.03) -> None:
        self._proportional, self._integral = proportional, integral
        self._error: float | None = None

    def __call__(self, readings: Mapping[str, float]) -> Tags:
        error = readings["temp_sp"] - readings["temp"]
        change, self._error = 0.0 if self._error is None else error - self._error, error
        power = readings["power"] + self._proportional * change + self._integral * error
        return {"power": round(min(max(power, 0.0), 100.0), 3)}


def cost(before: Mapping[str, float], after: Mapping[str, float]) -> float:
    """Of the step between two readings: minus the pipeline file's reward."""
    move = abs(after["power"] - before["power"])
    return abs(after["temp"] - before["temp_sp"]) + MOVE_COST * move


def operate(rows: int, seed: int = 0, quiet: bool = False) -> Iterator[Tags]:
    """Each row's readings with the power chosen after them. Now and then an operator sets it."""
    plant, pid, random = Plant(seed, quiet), PID(), np.random.default_rng([seed, 1])
    by_hand, until = {}, 0
    for row in range(rows):
        readings = plant.readings()
        action = pid(readings)
        if random.random() < 1 / 800 and not quiet:
            power = np.clip(readings["power"] + random.uniform(-12, 12), 0, 100)
            by_hand, until = {"power": round(float(power), 1)}, row + 25
        action = by_hand if row < until else action
        yield readings | action
        plant.step(action)


def write_log(path: Path, rows: int = 43_200, seed: int = 0, quiet: bool = False) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["timestamp", *Plant().readings()], lineterminator="\n")
        writer.writeheader()
        for number, row in enumerate(operate(rows, seed, quiet)):
            writer.writerow({"timestamp": START + number * PERIOD} | row)


if __name__ == "__main__":
    write_log(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_suffix(".csv"))
