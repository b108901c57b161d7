"""From a plant's log to a controller: what rlpipe gains in truth, and what it claims.

python benchmarks/plants.py [--sets main hard ...] [--seeds 11 12 13] [--out results.jsonl]

Each run is `rlpipe.run` on a log alone, with the defaults. Its result is appended to `--out` as it
comes, and runs that are there already are not made again. `--sets` with no name only sums up.
"""

import argparse
import json
import logging
import tempfile
import time
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plant_tclab
from plant_models import (
    PLANTS,
    Array,
    Case,
    Controller,
    Plant,
    Readings,
    cost,
    logged_controller,
    pi_controller,
    record,
)

import rlpipe
from rlpipe import control
from rlpipe.policy.network_controller import NetworkController

COPIES = 128
MAIN = {"usual": Case(), "tuned": Case(tuned=True), "quiet": Case(quiet=True)}
HARD = {
    "stiction": Case(stiction=3),
    "slow actuator": Case(slew=1),
    "drift": Case(drift=0.3),
    "retune": Case(retune=0.8),
    "operator": Case(operator=6),
    "3,000 rows": Case(rows=3000),
    "gaps": Case(gaps=80),
}
HISTORIAN = {
    "compressed": Case(export="compressed"),
    "deadband": Case(export="deadband"),
    "averaged": Case(export="averaged"),
    "sticky": Case(stiction=4, short=0.25),
    "on and off": Case(thermostat=True),
    "late action": Case(export="late action"),
}
Runs = Mapping[str, Mapping[str, Case]]
"""Cases by plant."""
SETS: dict[str, Runs] = {
    "main": dict.fromkeys(("heater", "tanks", "reactor"), MAIN),
    "hard": dict.fromkeys(("heater", "tanks", "reactor"), HARD),
    "historian": dict.fromkeys(("heater", "tanks", "reactor"), HISTORIAN),
    "wide": {"heater": {"45 unrelated sensors": Case(others=45)}},
    "others": {
        "exchanger": {
            "one setpoint, operator": Case(quiet=True, operator=6),
            "stiction": Case(stiction=5),
            "tuned, slow actuator": Case(tuned=True, slew=2),
            "tuned, drift": Case(tuned=True, drift=0.15),
            "tuned, operator": Case(tuned=True, operator=10),
        },
        "surge tank": {
            "stiction": Case(stiction=2),
            "tuned, gaps": Case(tuned=True, gaps=150),
            "3,000 rows": Case(rows=3000),
            "operator": Case(operator=6),
        },
        "boiler": {
            "slow actuator": Case(slew=0.5),
            "drift": Case(drift=0.2),
            "tuned, noisy, 3,000 rows": Case(tuned=True, noise=0.6, rows=3000),
            "retune, gaps": Case(retune=0.5, gaps=100),
        },
        "neutraliser": {
            "3,000 rows, gaps": Case(rows=3000, gaps=8),
            "tuned, stiction": Case(tuned=True, stiction=1.5),
            "one setpoint, operator": Case(quiet=True, operator=4),
            "drift": Case(drift=0.25),
        },
        "conveyor": {
            "gaps": Case(gaps=200),
            "tuned, operator": Case(tuned=True, operator=6),
            "late retune": Case(retune=0.93),
            "tuned, 3,000 rows": Case(tuned=True, rows=3000),
        },
    },
}
Row = dict[str, Any]


def write_pipeline(folder: Path, plant: Plant, log: pd.DataFrame, seed: int) -> Path:
    log.to_csv(folder / "log.csv", index=False)
    columns = {
        "observation": [*plant.outputs, *plant.given, *log.filter(like="other_")],
        "action": plant.actions,
        "exogenous": plant.given,
    }
    data = {
        "path": "log.csv",
        "columns": columns,
        "reward": plant.reward,
        "action_bounds": [0, 100],
    }
    settings = {"name": "plant", "seed": seed, "data": data, "history": "auto", "simulator": {}}
    (folder / "pipeline.yaml").write_text(json.dumps(settings))
    return folder / "pipeline.yaml"


def learned_controller(
    plant: Plant, checkpoint: str, pace: int = 1, log: pd.DataFrame | None = None
) -> Controller:
    """What `load_controller` does for all copies at once. Unrelated sensors replay the `log`."""
    controller, state, clock = NetworkController(rlpipe.load_policy(checkpoint)), None, count()
    others = np.empty((1, 0)) if log is None else log.filter(like="other_").to_numpy()

    def act(readings: Readings) -> Array:
        nonlocal state
        observation, position = (
            np.array([readings[name] for name in names], np.float32).T
            for names in ([*plant.outputs, *plant.given], plant.actions)
        )
        if (step := next(clock)) % pace:
            return position.T
        rows = (step + 200 * np.arange(len(position))) % len(others)
        observation = np.hstack([observation, others[rows]], dtype=np.float32)
        state = controller.start(observation[:, :0]) if state is None else state
        action, state, _ = controller.step(state, control.Readings(observation, position))
        return action.T

    return act


def claims(pipeline: Path) -> tuple[Row, str]:
    """What rlpipe says of its candidate, and that candidate's checkpoint."""
    began = time.process_time()
    result = rlpipe.run(pipeline)
    seconds, validation = time.process_time() - began, result.validate
    evidence = validation.evidence()
    row = {
        "candidate": evidence.candidate,
        **validation.improvement.model_dump(),
        "trusted": validation.trusted,
        "passed": result.promote.outcome != "refused",
        "doubts": evidence.doubts,
        "reason": result.promote.reason,
        "diagnostics": validation.diagnostics[evidence.candidate],
        "margins": validation.margins and validation.margins.model_dump(),
        "pid policy": validation.pid and validation.pid.policy,
        "seconds": seconds,
    }
    return row, str(validation.candidates[evidence.candidate].path)


def run_plant(plant: Plant, case: Case, log: pd.DataFrame, seed: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        row, checkpoint = claims(write_pipeline(Path(folder), plant, log, seed))
        controllers = {
            "logged": logged_controller(plant, case),
            "tuned": pi_controller(plant, plant.tuned),
            "learned": learned_controller(plant, checkpoint, case.pace, log),
        }
        if pid := row.pop("pid policy"):
            controllers["pid"] = learned_controller(plant, pid, case.pace, log)
    return row | {name: cost(plant, case, each, COPIES) for name, each in controllers.items()}


def run_tclab(seed: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        row, checkpoint = claims(plant_tclab.write_pipeline(Path(folder), seed))
        return row | plant_tclab.costs(checkpoint)


def run_set(name: str, seeds: list[int], done: set[tuple[str, str, int]]) -> Iterator[Row]:
    """The main cases run with every seed. The harder ones take the seeds in turn."""
    if name == "tclab":
        for seed in (seed for seed in seeds if ("tclab", "detuned", seed) not in done):
            yield {"plant": "tclab", "case": "detuned", "seed": seed} | run_tclab(seed)
        return
    for place, (plant, cases) in enumerate(SETS[name].items()):
        runs = [
            (case, seed, 1000 * seed + 100 * place + number)
            for number, case in enumerate(cases)
            for seed in (seeds if name == "main" else [seeds[(place + number) % len(seeds)]])
            if (plant, case, seed) not in done
        ]
        copies = [(cases[case], log_seed) for case, _, log_seed in runs]
        for (case, seed, _), log in zip(runs, record(PLANTS[plant], copies), strict=False):
            labels = {"plant": plant, "case": case, "seed": seed}
            yield labels | run_plant(PLANTS[plant], cases[case], log, seed)


def summarise(rows: list[Row]) -> None:
    table = pd.DataFrame(rows).reindex(columns=[*dict.fromkeys([*rows[0], "pid"])])
    table["gain"], table["width"] = 1 - table.learned / table.logged, table.high - table.low
    table["held"] = table.trusted & table.gain.between(table.low, table.high)
    shown = ["plant", "case", "seed", "tuned", "pid", "learned", "gain", "mean", "low", "high"]
    for name, runs in table.groupby("set", sort=False):
        print(f"\n{name}")
        print(runs[[*shown, "trusted", "passed", "seconds"]].round(3).to_string(index=False))
        print(tally(runs))
    print(f"\nIn all: {tally(table)}")
    quiet, usual = table[table.case == "quiet"], table[table.case.isin(["usual", "tuned"])]
    if len(quiet):
        print(f"Of {len(quiet)} quiet logs, {(quiet.trusted | quiet.passed).sum()} claim anything.")
    if len(usual):
        pid, chosen = usual.pid / usual.tuned, usual.learned / usual.tuned
        print(
            f"On the usual and tuned logs the PID costs {pid.min():.2f} to {pid.max():.2f} of the "
            f"best PI, and the chosen controller {chosen.min():.2f} to {chosen.max():.2f}."
        )
    wide, heater = table[table.set == "wide"], table.query("plant == 'heater' and case == 'usual'")
    if len(wide) and len(heater):
        kept = wide.gain.mean() / heater.gain.mean()
        print(f"Among unrelated sensors the heater keeps {kept:.0%} of its gain.")


def tally(runs: pd.DataFrame) -> str:
    trusted, good, worse = runs[runs.trusted], runs[runs.gain >= 0.2], runs[runs.gain <= 0]
    return (
        f"{len(runs)} runs, {len(trusted)} trusted, of which {trusted.held.sum()} hold the truth "
        f"({trusted.held.mean():.0%}). The widest is {100 * trusted.width.max():.0f} points wide, "
        f"and the furthest {100 * (trusted['mean'] - trusted.gain).abs().max():.1f} from it. "
        f"{len(good)} truly gain 20%, and {good.passed.sum()} of those passed "
        f"({good.passed.mean():.0%}). {len(worse)} gain nothing, and {worse.passed.sum()} passed. "
        f"The longest took {runs.seconds.max():.0f} CPU-seconds."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="*", choices=[*SETS, "tclab"], default=[*SETS, "tclab"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13])
    parser.add_argument("--out", type=Path, default=Path("plant-results.jsonl"))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    lines = arguments.out.read_text().splitlines() if arguments.out.exists() else []
    rows = list(map(json.loads, lines))
    done = {(row["plant"], row["case"], row["seed"]) for row in rows}
    for name in arguments.sets:
        for row in run_set(name, arguments.seeds, done):
            rows.append({"set": name} | row)
            with arguments.out.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    summarise(rows)


if __name__ == "__main__":
    main()
