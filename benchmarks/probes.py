"""From a quiet log through a probe to a candidate, beside the best tuned PI.

python benchmarks/probes.py [--plants heater tanks reactor] [--seeds 21] [--room 12]

The probe goes through the service's own `/step`, with the defaults. Each reading gets limits
`--room` away from its setpoint.
"""

import argparse
import json
import logging
import tempfile
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from plant_models import PLANTS, Array, Case, Plant, Readings, cost, operate, pi_controller, record
from plants import COPIES, Row, claims, learned_controller, write_pipeline

from rlpipe.config.load import load_pipeline
from rlpipe.operations.experiments import start_probe
from rlpipe.pipeline import run_of
from rlpipe.serving.exporting import exported
from rlpipe.serving.follower import Follower
from rlpipe.serving.step_log import StepLog
from rlpipe.serving.units import StepRequest, Units

QUIET = Case(quiet=True)
START = datetime(2025, 6, 1, tzinfo=UTC)


def probe(plant: Plant, file: Path, seed: int) -> Row:
    """What was planned, and what the probe did to the plant beside the PI alone."""
    run = run_of(settings := load_pipeline(file))
    _, plan = start_probe(run)
    own, modes = pi_controller(plant, plant.sluggish), []
    with StepLog(settings) as log, Follower(settings, run.store, partial(exported, file, ())) as of:
        units, running = Units(settings, log), of.experiment

        def served(readings: Readings) -> Array:
            """The second copy meets the same upsets with no probe."""
            action = own(readings).clip(0, 100)
            request = StepRequest(
                readings={name: float(values[0]) for name, values in readings.items()},
                own=dict(zip(plant.actions, action[:, 0].tolist(), strict=True)),
                time=START + timedelta(minutes=len(modes)),
            )
            answer = units.step(running.watched, request, running)
            modes.append(answer["mode"])
            action[:, 0] = [answer["action"][name] for name in plant.actions]
            return action

        rows = [r for r, _ in operate(plant, [(QUIET, seed)] * 2, served, plan.steps + 1, False)]
    errors = np.array([[row[n] - row[f"{n}_sp"] for n in plant.outputs] for row in rows])
    moves = np.diff([[row[name] for name in plant.actions] for row in rows], axis=0)
    costs = abs(errors).sum((0, 1)) + 0.1 * abs(moves).sum((0, 1))
    return {
        "days": plan.steps / 1440,
        "size": max(each.size for each in plan.actions.values()),
        "probing": modes.count("probe") / plan.steps,
        "excursion planned": max(plan.excursions.values()),
        "excursion": abs(errors[..., 0] - errors[..., 1]).max(),
        "furthest": abs(errors[..., 0]).max(),
        "cost planned": plan.cost,
        "cost": costs[0] - costs[1],
    }


def run_plant(plant: Plant, seed: int, room: float) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        file = write_pipeline(Path(folder), plant, next(record(plant, [(QUIET, seed)])), seed)
        middle = np.mean(plant.setpoints)
        limits = {name: {"min": middle - room, "max": middle + room} for name in plant.outputs}
        file.write_text(json.dumps(json.loads(file.read_text()) | {"limits": limits}))
        row = probe(plant, file, seed + 1)
        claimed, checkpoint = claims(file)
        controllers = {
            "logged": pi_controller(plant, plant.sluggish),
            "tuned": pi_controller(plant, plant.tuned),
            "learned": learned_controller(plant, checkpoint),
        }
        row |= {name: cost(plant, QUIET, each, COPIES) for name, each in controllers.items()}
    shown = ("candidate", "mean", "low", "high", "trusted", "passed", "doubts")
    return row | {name: claimed[name] for name in shown}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=[*PLANTS][:3])
    parser.add_argument("--seeds", nargs="+", type=int, default=[21])
    parser.add_argument("--room", type=float, default=12)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = {
        (name, seed): run_plant(PLANTS[name], 1000 * seed + 10 * place, arguments.room)
        for place, name in enumerate(arguments.plants)
        for seed in arguments.seeds
    }
    with pd.option_context("display.precision", 3, "display.max_colwidth", None):
        print(pd.DataFrame(rows).to_string())


if __name__ == "__main__":
    main()
