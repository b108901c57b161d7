"""The service's guards with trained policies: their false alarms, and what they catch.

    python benchmarks/guards.py [--seeds 1] [--steps 100000] [--plants level] [--folder DIR]

Each policy comes from `rlpipe.run` on a log alone, with the defaults, and meets its faults as in
`rlpipe host`, without HTTP. Training takes a CPU-minute a policy. `--folder` keeps them.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plant_level
from plant_models import PLANTS, Array, Case, Readings, operate, record
from plants import write_pipeline

from rlpipe import control
from rlpipe.config.control import ControlPipeline
from rlpipe.config.load import load_pipeline
from rlpipe.policy.network_controller import NetworkController
from rlpipe.serving.exporting import exported
from rlpipe.serving.follower import Follower
from rlpipe.serving.guards.watch import Watch
from rlpipe.serving.served import Served
from rlpipe.serving.step_log import StepLog
from rlpipe.serving.units import StepRequest, Units
from rlpipe.store.store import open_store

START = datetime(2026, 1, 1, tzinfo=UTC)
UPSETS = {
    "side stream +10": {"side": 10},
    "side stream -20": {"side": -20},
    "side stream +40": {"side": 40},
    "inflow +25": {"more": 25},
    "inflow -40": {"more": -40},
}
FAULTS: dict[str, Callable[[float, float], float]] = {
    "32767": lambda now, before: 32767,
    "drops to 0": lambda now, before: 0,
    "offset of a third": lambda now, before: now + before / 3,
    "freezes": lambda now, before: before,
}
"""What the first reading shows, from its true value and the last before the fault."""
ONSET, COPIES = 100, 10


class Service:
    """One unit under a pipeline's champion, from a fresh start."""

    def __init__(self, file: Path) -> None:
        settings = load_pipeline(file, ["service.log=null"])
        assert isinstance(settings, ControlPipeline)
        store = open_store(settings.resolve(settings.store))
        follower = Follower(settings, store, partial(exported, str(file), ()))
        follower.hand_backs.release()
        follower.refresh()
        assert follower.current, follower.problem or f"{file} gave no champion"
        self.served, self._units = follower.current, Units(settings, StepLog(settings))
        self.hand_backs, self.reasons = follower.hand_backs, list[str]()
        """Of each step: empty, `range`, `sensor` or `handed back`."""
        self.fault: Callable[[float, float], float] | None = None
        self._before = 0.0

    def __call__(self, readings: dict[str, float]) -> dict[str, float]:
        first, step = next(iter(readings)), len(self.reasons)
        if step < ONSET:
            self._before = readings[first]
        elif self.fault:
            readings = readings | {first: self.fault(readings[first], self._before)}
        time = START + timedelta(seconds=step * (self.served.period or 0))
        answer = self._units.step(self.served, StepRequest(readings=readings, time=time))
        reason = answer["reason"] or ""
        kind = "range" if reason.startswith("Far outside") else "sensor" if reason else ""
        self.reasons.append("handed back" if self.hand_backs.standing else kind)
        return dict(answer["action"])


def trained(folder: Path, name: str, seed: int) -> Path:
    if not (file := folder / "pipeline.yaml").exists():
        folder.mkdir(parents=True, exist_ok=True)
        if name == "level":
            plant_level.write_pipeline(folder, seed)
        else:
            write_pipeline(folder, PLANTS[name], next(record(PLANTS[name], [(Case(), seed)])), seed)
    if not list(folder.glob("runs/*/champion.json")):
        for command in (["run"], ["promote", "--approve"]):
            rlpipe = [sys.executable, "-m", "rlpipe", *command, str(file), "--set=export.onnx=true"]
            subprocess.run(rlpipe, capture_output=True, check=False)
    return file


def drive(name: str, controller: plant_level.Controller, steps: int, seed: int) -> None:
    if name == "level":
        plant_level.operate(controller, steps, seed)
        return

    def one_copy(readings: Readings) -> Array:
        action = controller({tag: float(values[0]) for tag, values in readings.items()})
        return np.array([[*action.values()]]).T

    for _ in operate(PLANTS[name], [(Case(), seed)], one_copy, steps, log=False):
        pass


def traces(served: Served, name: str, steps: int, seed: int) -> Iterator[pd.DataFrame]:
    """Each step's readings and action under the policy, with no guard. Copies run side by side."""
    network, tags = NetworkController(served.model, served.action), served.tags
    copies = 1 if name == "level" else COPIES
    state = network.start(np.zeros((copies, 0, 0)))

    def act(readings: Mapping[str, Any]) -> Array:
        nonlocal state
        seen, position = (
            np.float32([readings[tag] for tag in each]).reshape(len(each), -1).T
            for each in (tags.readings, tags.actions)
        )
        action, state, _ = network.step(state, control.Readings(seen, position))
        return np.asarray(action.T)

    if name == "level":
        yield plant_level.operate(lambda readings: {"pump": act(readings).item()}, steps, seed)
        return
    cases = [(Case(), seed * COPIES + copy) for copy in range(COPIES)]
    run = operate(PLANTS[name], cases, act, steps // COPIES, log=False)
    rows = np.array([[*(now[tag] for tag in tags.readings), *action] for now, action in run])
    yield from (pd.DataFrame(each, columns=tags.names) for each in rows.transpose(2, 0, 1))


def healthy(file: Path, name: str, steps: int, seed: int) -> dict[str, int]:
    """The guards change nothing until they fire, so they can watch a run afterwards."""
    service, found = Service(file), {"steps": 0, "hand-backs": 0, "unfit": 0}
    guards = service.served.guards
    for trace in traces(service.served, name, steps, seed):
        watch = Watch("unit")
        for row in trace.to_dict("records"):
            found["steps"] += 1
            found["unfit"] += watch.before_step(guards, row)[1] is not None
            watch.after_step(row, True, None)
            if service.hand_backs.standing:
                found["hand-backs"] += 1
                print(f"  step {found['steps']:,}: {service.hand_backs.release()[0].cause}")
                service.hand_backs.refresh()
    return found


def broken(file: Path, name: str, seed: int) -> dict[str, int]:
    """In how many of a fault's first 30 steps the reading was acted on."""
    acted = {}
    for fault, shown in FAULTS.items():
        service = Service(file)
        service.fault = shown
        drive(name, service, ONSET + 30, seed)
        acted[fault] = 30 - service.reasons[ONSET:].count("sensor")
    return acted


def upsets(file: Path, seed: int) -> dict[str, str]:
    found = {}
    for upset, sizes in UPSETS.items():
        plant_level.operate(service := Service(file), 600, seed, **sizes)
        found[upset] = f"{service.reasons.count('sensor')} sensor"
        if service.hand_backs.standing:
            step, cause = service.reasons.index("handed back"), service.hand_backs.standing[0].cause
            found[upset] += f", handed back at {step}: {cause}"
    return found


def unstable(file: Path, gain: float, seed: int) -> dict[str, Any]:
    """Cycles are counted from the first swing of a tenth of the pump's range that lasts."""
    service = Service(file)
    table = plant_level.operate(service, 1500, seed, gain=gain)
    pump = table["pump"].to_numpy()
    if not service.hand_backs.standing:
        return {"handed back": None, "pump's last swing": float(np.ptp(pump[-200:]).round(1))}
    step = service.reasons.index("handed back")
    spectrum = abs(np.fft.rfft(np.diff(pump[max(0, step - 64) : step]), 1024))
    period = 1024 / (spectrum[1:].argmax() + 1)
    swings = np.array([np.ptp(pump[max(0, n - round(period)) : n + 1]) for n in range(step)])
    onset = np.flatnonzero(swings < 10)[-1]
    return {
        "handed back": step,
        "cycles": round((step - onset) / period, 1),
        "cause": service.hand_backs.standing[0].cause,
        "pump's last swing": float(np.ptp(pump[-200:]).round(1)),
        "level's last error": float(abs(table["level"] - table["level_sp"])[-200:].mean().round(1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", default=["heater", "tanks", "reactor", "level"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    logging.getLogger("rlpipe").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for seed in arguments.seeds:
            for name in arguments.plants:
                file = trained((arguments.folder or Path(scratch)) / f"{name}{seed}", name, seed)
                world = 2000 + seed
                found: dict[str, Any] = {"healthy": healthy(file, name, arguments.steps, world)}
                found["acted on"] = broken(file, name, world)
                if name == "level":
                    found["upsets"] = upsets(file, world)
                    for gain in (2, 3):
                        found[f"gain {gain}"] = [unstable(file, gain, world + n) for n in range(3)]
                print(name, seed, json.dumps(found, indent=1), flush=True)


if __name__ == "__main__":
    main()
