"""Objectives beyond a self-regulating loop: what the gate's choice gains in truth, and its claim.

python benchmarks/objectives.py [--tasks building shifted level] [--seeds 71 72 73]
python benchmarks/objectives.py --tasks masses --masses DMSD-high-100000-train.npz

`building` is datasets/building.yaml, and `shifted` has columns that look ahead in place of
`known_ahead` and the clock. `level` is an integrating loop. `masses` is NeoRL-2's log of a PID on
two coupled masses. `--picture` draws docs/building.png from the first building.
"""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plant_level
import yaml

import rlpipe

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "datasets"))
import building  # noqa: E402

TRUTH_SEEDS = (101, 102)
SHIFTED = ["hour", "weekday", "price_2h", "price_4h", "occupied_1h", "outdoor_4h"]


def run(pipeline: Any) -> tuple[str, str]:
    """The gate's choice, and what is said of it."""
    began = time.process_time()
    result = rlpipe.run(pipeline)
    found, gain = result.validate, result.validate.improvement
    return found.policy, (
        f"{found.candidate}, estimate {gain.mean:.1%} ({gain.low:.1%} to {gain.high:.1%}), "
        f"{found.doubts or 'trusted'}, margins {found.margins}, {result.promote.outcome}, "
        f"{time.process_time() - began:.0f} CPU-seconds"
    )


def office(folder: Path, seed: int, shifted: bool, picture: bool) -> str:
    settings = yaml.safe_load((ROOT / "datasets" / "building.yaml").read_text())
    data = settings["data"] | {"path": str(building.write_log(folder / "building.csv", seed))}
    if shifted:
        del data["known_ahead"], data["timezone"]
        for role in ("observation", "exogenous"):
            data["columns"][role] += SHIFTED
    policy, said = run(settings | {"data": data, "seed": seed, "store": str(folder)})

    def learned() -> building.Controller:
        step = rlpipe.load_controller(policy).step
        if shifted:
            return lambda tags, *_: step(tags).action["zone_sp"]
        return lambda tags, ahead, now: step(tags, ahead=ahead, time=now).action["zone_sp"]

    makers = (lambda: building.schedule, lambda: building.precool, learned)
    logged, rule, own = (
        pd.concat(building.operate(make(), 28, each) for each in TRUTH_SEEDS) for make in makers
    )
    if picture:
        draw(logged, own)
    saving, of_rule = (1 - each.cost.mean() / logged.cost.mean() for each in (own, rule))
    return f"truly saves {saving:.1%}, and the rule {of_rule:.1%}; {said}"


def draw(logged: pd.DataFrame, own: pd.DataFrame) -> None:
    import matplotlib.pyplot as plt

    shown = slice(8 * building.DAY, 10 * building.DAY)
    figure, panes = plt.subplots(2, sharex=True, figsize=(9, 4))
    hours, dear = np.arange(2 * building.DAY) / 4, logged.price.iloc[shown] > logged.price.min()
    for axes, (tag, label) in zip(panes, (("zone_temp", "°C"), ("power", "kW")), strict=True):
        axes.fill_between(
            hours, 0, 1, dear, color="#fdeccf", transform=axes.get_xaxis_transform(), label="dear"
        )
        axes.plot(hours, logged[tag].iloc[shown], "#8a8f98", label="the schedule")
        axes.plot(hours, own[tag].iloc[shown], "#1565c0", label="learned from its log")
        axes.set(ylabel=f"{tag}, {label}", xlim=(0, 48), xticks=range(0, 49, 6))
        axes.spines[["top", "right"]].set_visible(False)
    panes[0].legend(ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    panes[1].set(xlabel="hours")
    figure.savefig(ROOT / "docs" / "building.png", dpi=100, bbox_inches="tight")


def level(folder: Path, seed: int) -> str:
    policy, said = run(plant_level.write_pipeline(folder, seed))

    def learned() -> plant_level.Controller:
        step = rlpipe.load_controller(policy).step
        return lambda readings: step(readings).action

    def cost(make: Any) -> float:
        rows = pd.concat(plant_level.operate(make(), 2000, each) for each in TRUTH_SEEDS)
        return (abs(rows.level - rows.level_sp) + 0.3 * abs(rows.pump.diff())).mean()

    def errors(**plant: float) -> np.ndarray:
        rows = plant_level.operate(learned(), 1200, 0, noise=0, **plant)
        return (rows.level - rows.level_sp).to_numpy()

    peaks = [round(float(abs(errors(more=size)).max()), 1) for size in range(5, 45, 5)]
    return (
        f"truly gains {1 - cost(learned) / cost(plant_level.pi_controller):.1%}, swings by "
        f"{np.ptp(errors(gain=2, side=5)[-200:]):.3f} at twice the gain, is off by "
        f"{errors(side=10)[-200:].mean():.3f} under a load, peaks at {peaks} for inflow steps of "
        f"5 to 40; {said}"
    )


def masses(folder: Path, seed: int, log: Path) -> str:
    """The task's own equations, and NeoRL-2's scale from a random policy to an expert."""
    data = {"path": str(log.absolute()), "action_bounds": [-1, 1]}
    settings = {"name": "masses", "seed": seed, "store": str(folder), "simulator": {}}
    checkpoint, said = run(settings | {"data": data})
    policy, random, total = rlpipe.load_policy(checkpoint), np.random.default_rng(0), 0.0
    place, speed = random.uniform(-0.25, 0.25, (200, 2)), random.uniform(-0.1, 0.1, (200, 2))
    first, second = random.uniform(-1.5, 1.5, (2, 200, 2))
    targets = [first] * 50 + [np.where(random.random((200, 2)) < 0.5, first, second)] * 51
    for step in range(100):
        force = 30 * policy(np.hstack([place, speed, targets[step]], dtype=np.float32))
        force = force + (2 * place + 4 * speed) @ np.array([[-2, 1], [1, -2]])
        place, speed = place + 0.2 * speed, speed + 0.2 * force / 20
        total -= np.log(abs(place - targets[step + 1]) + 0.01).sum(1).mean()
    return f"scores {(total - 30.6) / 8.189:.1f}; {said}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["building", "shifted", "level"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[71, 72, 73])
    parser.add_argument("--masses", type=Path)
    parser.add_argument("--picture", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    first = arguments.seeds[0] if arguments.picture else None
    tasks = {
        "building": lambda folder, seed: office(folder, seed, False, seed == first),
        "shifted": lambda folder, seed: office(folder, seed, True, False),
        "level": level,
        "masses": lambda folder, seed: masses(folder, seed, arguments.masses),
    }
    for name in arguments.tasks:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                print(f"{name}, seed {seed}: {tasks[name](Path(folder), seed)}", flush=True)


if __name__ == "__main__":
    main()
