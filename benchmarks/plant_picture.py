"""Draws docs/plant.png: the example's policy beside its PID, on the true plant and the same day.

python datasets/heater.py && python benchmarks/plant_picture.py
"""

import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import rlpipe

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "datasets"))
import heater  # noqa: E402

STEPS, SHOWN, SEED = 10_080, slice(200, 800), 1


def operate(controller: Callable[[heater.Tags], heater.Tags]) -> list[heater.Tags]:
    plant, rows = heater.Plant(SEED), []
    for _ in range(STEPS):
        rows.append(plant.readings())
        plant.step(controller(rows[-1]))
    return rows


def main() -> None:
    result = rlpipe.run(sys.argv[1] if sys.argv[1:] else ROOT / "datasets" / "heater.yaml")
    learned = rlpipe.load_controller(result.finetune.policy)
    plays = {
        ("the logged PID", "#8a8f98"): operate(heater.PID()),
        ("learned from its log", "#1565c0"): operate(lambda tags: learned.step(tags).action),
    }
    figure, (above, below) = plt.subplots(2, sharex=True, figsize=(9, 4), height_ratios=(2, 1))
    hours = np.arange(SHOWN.stop - SHOWN.start) / 60
    for (name, colour), rows in plays.items():
        cost = np.mean([heater.cost(*pair) for pair in pairwise(rows)])
        print(f"{name}: a step costs {cost:.3f}")
        above.plot(hours, [row["temp"] for row in rows[SHOWN]], colour, label=name)
        below.plot(hours, [row["power"] for row in rows[SHOWN]], colour)
    print(f"estimated gain: {result.validate.improvement}")
    setpoints = [row["temp_sp"] for row in rows[SHOWN]]
    above.step(hours, setpoints, "k--", where="post", linewidth=0.9, label="setpoint")
    above.set(ylabel="temperature, °C")
    above.legend(ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    below.set(ylabel="power, %", xlabel="hours", xlim=(0, hours[-1]))
    for axes in (above, below):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "plant.png", dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main()
