"""The `tclab` package's model of a heater board, under a detuned PI controller.

A step is five seconds. The board's second heater is switched at random, and is the measured load.
"""

import contextlib
import io
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from tclab import TCLabModel

import rlpipe

Tags = dict[str, float]
PERIOD = 5
DETUNED, TUNED = (2.0, 0.015), (8.0, 0.06)
"""The gains in percent for a degree, and for a degree and second."""
REWARD = "-abs(next(T1) - T1_sp) - 0.1 * abs(Q1 - prev(Q1))"


def pi_controller(proportional: float, integral: float) -> Callable[[Tags], float]:
    errors: list[float] = []

    def act(tags: Tags) -> float:
        errors[:] = [*errors[-1:], tags["T1_sp"] - tags["T1"]]
        move = proportional * (errors[-1] - errors[0]) + integral * PERIOD * errors[-1]
        return min(max(tags["Q1"] + move, 0), 100)

    return act


def operate(controller: Callable[[Tags], float], steps: int, seed: int) -> Iterator[Tags]:
    random.seed(seed)  # the board's noise
    rng, setpoint, load, power = np.random.default_rng(seed), 45.0, 0.0, 40.0
    with contextlib.redirect_stdout(io.StringIO()):
        board = TCLabModel(synced=False)
    board.tlast = 0
    for step in range(steps):
        board.update(step * PERIOD)
        setpoint = round(rng.uniform(35, 60), 1) if rng.random() < 1 / 200 else setpoint
        load = round(rng.uniform(0, 100)) if rng.random() < 1 / 150 else load
        tags = {"T1": board.T1, "T1_sp": setpoint, "Q2": load, "Q1": power}
        power = board.Q1(controller(tags))
        board.Q2(load)
        yield tags | {"Q1": power}


def write_pipeline(folder: Path, seed: int, rows: int = 30_000) -> Path:
    log = pd.DataFrame(operate(pi_controller(*DETUNED), rows, seed)).round(3)
    log.insert(0, "timestamp", pd.date_range("2025-03-01", periods=rows, freq=f"{PERIOD}s"))
    log.to_csv(folder / "log.csv", index=False)
    columns = {"observation": ["T1", "T1_sp", "Q2"], "action": "Q1", "exogenous": ["T1_sp", "Q2"]}
    data = {"path": "log.csv", "columns": columns, "reward": REWARD, "action_bounds": [0, 100]}
    settings = {"name": "tclab", "seed": seed, "data": data, "history": "auto", "simulator": {}}
    (folder / "pipeline.yaml").write_text(json.dumps(settings))
    return folder / "pipeline.yaml"


def cost(controller: Callable[[Tags], float]) -> float:
    log = pd.DataFrame(operate(controller, 8_000, seed=4242))[200:]
    return float(((log.T1.shift(-1) - log.T1_sp).abs() + 0.1 * log.Q1.diff().abs()).mean())


def costs(checkpoint: str) -> dict[str, float]:
    learned = rlpipe.load_controller(checkpoint)
    return {
        "logged": cost(pi_controller(*DETUNED)),
        "tuned": cost(pi_controller(*TUNED)),
        "learned": cost(lambda tags: learned.step(tags).action["Q1"]),
    }
