"""A valve beside 0 to 3 compressors: what rlpipe gains in truth, and what it claims.

python benchmarks/chiller.py [--seeds 21 22 23]

The compressors cool a water loop, from which the valve cools a process under a load that nobody
measures. The PLC moves one stage at a time, and keeps each for ten minutes. The pipeline file says
nothing of that, nor that the stages are whole.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from plants import claims

import rlpipe
from rlpipe.control import Array, Controller, Decision, Readings, run_loop
from rlpipe.policy.network_controller import NetworkController

MIN_RUN, ROWS, COPIES, STEPS = 10, 30_000, 48, 1_500
READINGS, ACTIONS = ["temp", "temp_sp", "water", "since_switch"], ["valve", "stages"]
DATA = {
    "path": "log.csv",
    "columns": {
        "time": "time",
        "observation": READINGS,
        "action": ACTIONS,
        "exogenous": ["temp_sp"],
    },
    "action_bounds": [[0, 0], [100, 3]],
    "reward": "-abs(next(temp) - temp_sp) - 0.1 * abs(next(water) - 7)"
    " - 0.02 * abs(valve - prev(valve)) - abs(stages - prev(stages))",
}


class Chiller:
    """One step is a minute. With `manual`, an operator now and then holds the valve by hand."""

    def __init__(self, copies: int, steps: int, seed: int, manual: bool = False) -> None:
        self.random, self.steps, self.manual = np.random.default_rng(seed), steps, manual
        start = np.tile([[25.0], [25], [7], [MIN_RUN], [45], [2], [2], [0], [0], [0]], copies)
        self.temp, self.setpoint, self.water, self.since, self.valve, self.stages = start[:6]
        self.duty, self.load, self.by_hand, self.hand_steps = start[6:]
        self.pipe = [self.valve] * 3
        self.rows: list[Array] = []
        self.costs: list[Array] = []
        self.fractional = self.early = 0

    def history(self, frames: int) -> Array:
        return np.zeros((len(self.temp), 0, 0))

    def read(self) -> Readings | None:
        random, copies = self.random, len(self.temp)
        changes = random.random(copies) < 1 / 300
        self.setpoint = np.where(changes, random.integers(23, 28, copies), self.setpoint)
        temp, water = random.normal([self.temp, self.water], 0.03)
        self.seen = np.c_[temp, self.setpoint, water, np.minimum(self.since, 2 * MIN_RUN)]
        readings = Readings(self.seen.astype(np.float32), np.c_[self.valve, self.stages])
        return readings if len(self.rows) < self.steps else None

    def apply(self, decision: Decision) -> list[int]:
        random, copies = self.random, len(self.temp)
        valve, asked = decision.action.T
        taken = (random.random(copies) < 1 / 600) & self.manual
        self.by_hand = np.where(taken, self.valve + random.normal(0, 8, copies), self.by_hand)
        self.hand_steps = np.where(taken, 15, self.hand_steps - 1)
        valve = np.where(self.hand_steps > 0, self.by_hand, valve).clip(0, 100)
        wanted = (asked.round().clip(0, 3) - self.stages).clip(-1, 1)
        move = wanted * (self.since >= MIN_RUN)
        self.fractional += int((asked != asked.round()).sum())
        self.early += int((wanted != move).sum())
        travel, self.valve, self.stages = abs(valve - self.valve), valve, self.stages + move
        self.since = np.where(move != 0, 1, self.since + 1)
        self.rows.append(np.c_[self.seen, valve, self.stages])

        flow, self.pipe = self.pipe[0], [*self.pipe[1:], valve]
        self.load = 0.99 * self.load + random.normal(0, 2, copies)
        transfer = 0.1 * flow * (self.temp - self.water)
        self.duty = self.duty + (self.stages - self.duty) / 3
        self.temp = self.temp + (80 + self.load - transfer - 2 * (self.temp - 25)) / 150
        cooling = 50 * self.duty * (1 + 0.04 * (self.water - 7))
        self.water = self.water + (transfer - cooling) / 200
        errors = abs(self.temp - self.setpoint) + 0.1 * abs(self.water - 7)
        self.costs.append(errors + 0.02 * travel + abs(move))
        return []


@dataclass(frozen=True)
class Rule:
    """A PI on the valve, and staging by a band round the water's temperature."""

    proportional: float = 2.0
    integral: float = 0.1
    look_ahead: float = 0.0
    feed_forward: float = 0.0
    memory: int = 0

    def start(self, history: Array) -> Array:
        """The last error, the last water temperature, and its slope."""
        return np.tile([0.0, 7.0, 0.0], (len(history), 1))

    def step(self, state: Array, readings: Readings) -> Decision:
        (temp, setpoint, water, since), (valve, stages) = readings[0].T, readings[1].T
        error, rise = temp - setpoint, water - state[:, 1]
        slope = 0.6 * state[:, 2] + 0.4 * rise
        ahead = water - 7 + self.look_ahead * slope
        stages = stages + (since >= MIN_RUN) * np.sign(ahead) * (abs(ahead) > 1.5)
        move = self.proportional * (error - state[:, 0]) + self.integral * error
        action = np.c_[valve + move + self.feed_forward * rise, stages]
        return Decision(action, np.c_[error, water, slope], np.zeros(len(state)))


LOGGED, TUNED = Rule(), Rule(18, 1, 10, 2.5)


def operated(controller: Controller) -> Chiller:
    run_loop(controller, plant := Chiller(COPIES, STEPS, seed=0))
    return plant


def write_pipeline(folder: Path, seed: int) -> Path:
    run_loop(LOGGED, plant := Chiller(1, ROWS, seed, manual=True))
    log = pd.DataFrame(np.vstack(plant.rows).round(3), columns=READINGS + ACTIONS)
    log.insert(0, "time", pd.date_range("2025-06-02", periods=ROWS, freq="min"))
    log.to_csv(folder / "log.csv", index=False)
    (folder / "pipeline.yaml").write_text(
        json.dumps({"name": "chiller", "seed": seed, "data": DATA})
    )
    return folder / "pipeline.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[21, 22, 23])
    logged, tuned = (np.mean(operated(rule).costs) for rule in (LOGGED, TUNED))
    print(f"A rule that was tuned on the true plant gains {1 - tuned / logged:.1%}.")
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as folder:
            row, checkpoint = claims(write_pipeline(Path(folder), seed))
            plant = operated(NetworkController(rlpipe.load_policy(checkpoint)))
        print(
            f"seed {seed}: a true gain of {1 - np.mean(plant.costs) / logged:.1%}, estimated at "
            f"{row['mean']:.1%} ({row['low']:.1%} to {row['high']:.1%}), "
            f"{'trusted' if row['trusted'] else row['doubts']}. {plant.fractional} commands were "
            f"no whole stage, and {plant.early} too early. {row['seconds']:.0f} CPU-seconds.",
            flush=True,
        )


if __name__ == "__main__":
    main()
