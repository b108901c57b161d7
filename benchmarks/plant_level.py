"""A drum whose level integrates: a pump draws from it after a dead time. A step is ten seconds.

The main inflow is measured, and a side stream is not.
"""

import json
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

Controller = Callable[[dict[str, float]], dict[str, float]]
DEAD_TIME, UPSET_AT = 3, 100


def pi_controller(proportional: float = 0.8, integral: float = 0.008) -> Controller:
    errors: deque[float] = deque(maxlen=2)

    def act(readings: dict[str, float]) -> dict[str, float]:
        errors.append(readings["level"] - readings["level_sp"])
        move = proportional * (errors[-1] - errors[0]) + integral * errors[-1]
        return {"pump": readings["pump"] + move}

    return act


def operate(
    controller: Controller,
    steps: int,
    seed: int,
    gain: float = 1,
    side: float = 0,
    more: float = 0,
    manual: bool = False,
    noise: float = 1,
) -> pd.DataFrame:
    """`gain` scales the pump's effect. From `UPSET_AT`, `side` and `more` add to the streams."""
    random, rows = np.random.default_rng(seed), []
    level = pump = flow = setpoint = by_hand = 50.0
    pipe, swing, upset, manual_until = deque([pump] * DEAD_TIME), 0.0, 0.0, 0
    for step in range(steps):
        if random.random() < noise / 500:
            setpoint = float(round(random.uniform(40, 60)))
        swing, upset = (
            0.997 * swing + random.normal(0, 0.35 * noise),
            0.99 * upset + random.normal(0, 0.2 * noise),
        )
        inflow = 50 + swing + more * (step >= UPSET_AT)
        readings = {
            "level": level + random.normal(0, 0.05 * noise),
            "level_sp": setpoint,
            "inflow": inflow,
        }
        wanted = controller(readings | {"pump": pump})["pump"]
        if manual and random.random() < 1 / 1000:
            manual_until, by_hand = step + 15, pump + random.normal(0, 5)
        pump = min(max(by_hand if step < manual_until else wanted, 0), 100)
        rows.append(readings | {"pump": pump})
        pipe.append(pump)
        flow += (50 + gain * (pipe.popleft() - 50) - flow) / 2
        level += 0.05 * (inflow + upset + side * (step >= UPSET_AT) - flow)
        level = min(max(level, 0), 100)
    return pd.DataFrame(rows)


def write_pipeline(folder: Path, seed: int, rows: int = 30_000) -> Path:
    log = operate(pi_controller(), rows, seed, manual=True).round(3)
    log.insert(0, "time", pd.date_range("2025-06-02", periods=rows, freq="10s"))
    log.to_csv(folder / "log.csv", index=False)
    given = ["level_sp", "inflow"]
    data = {
        "path": "log.csv",
        "columns": {"observation": ["level", *given], "action": ["pump"], "exogenous": given},
        "reward": "-abs(next(level) - level_sp) - 0.3 * abs(pump - prev(pump))",
        "action_bounds": [0, 100],
    }
    settings = {"name": "level", "seed": seed, "data": data, "history": "auto", "simulator": {}}
    (folder / "pipeline.yaml").write_text(json.dumps(settings))
    return folder / "pipeline.yaml"
