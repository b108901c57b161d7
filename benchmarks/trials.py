"""Many simulated trials: how often they claim a win, and whether their intervals hold the truth.

python benchmarks/trials.py [--trials 200] [--seed 1]

The plans, the adjustment and the verdicts are the service's own. Only the plants and their
controllers are stepped here, all trials side by side. Each is looked at after every pair of blocks.
"""

import argparse
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plant_models
from plant_models import Array, Controller, Readings
from scipy.signal import lfilter

from rlpipe.config.load import load_pipeline
from rlpipe.data.dataset import Dataset
from rlpipe.formulas.expression import Expression
from rlpipe.pipeline import run_of
from rlpipe.serving.experiments.measurement import (
    Block,
    TrialPlan,
    TrialProgress,
    TrialResult,
    measured,
)
from rlpipe.serving.experiments.planning import Beliefs, Planner
from rlpipe.stages.ingest import ingest
from rlpipe.store.registry_records import Experiment

HORIZON = 64
"""The shortest response that `fit` reports, and so the shortest washout."""
Rows = Iterator[Readings]
"""Each step's readings, with the action that was then chosen."""


@dataclass(frozen=True)
class Bench:
    operate: Callable[[Controller, int, int, int, float], Rows]
    """From a controller, the copies, the steps, a seed and the load's drift."""
    period: int
    readings: list[str]
    given: list[str]
    action: str
    reward: str
    logged_steps: int
    baseline: Callable[[], Controller]
    candidates: dict[str, Callable[[], Controller]]


HEATER = plant_models.PLANTS["heater"]
WEEK = 7 * 1440


def heater(controller: Controller, copies: int, steps: int, seed: int, drift: float) -> Rows:
    """With a drift of 1, the unmeasured upset grows by its own size each week."""
    clock = count()

    def advance(x: Array, u: Array, load: Array, upset: Array) -> Array:
        return HEATER.advance(x, u, load, upset * (1 + drift * next(clock) / WEEK))

    cases = [(plant_models.Case(), 10_000 * seed + copy) for copy in range(copies)]
    plant = replace(HEATER, advance=advance)
    for readings, action in plant_models.operate(plant, cases, controller, steps, log=False):
        yield readings | {"power": action[0]}


def pi(*gains: float) -> Callable[[], Controller]:
    return lambda: plant_models.pi_controller(HEATER, gains)


def zone(controller: Controller, copies: int, steps: int, seed: int, drift: float) -> Rows:
    """An office whose walls store cold for a day or two, in steps of 15 minutes.

    Trials begin at any time of the week. With a drift of 1, each week is half a degree warmer.
    """
    random, days = np.random.default_rng(seed), steps // 96 + 9
    spell = lfilter([1.8], [1, -0.7], random.standard_normal((days, copies)), axis=0)
    peak = 0.35 * random.lognormal(0, 0.25, (days, copies))
    clear, crowd = (random.uniform(*ends, (days, copies)) for ends in ((0.4, 1), (0.7, 1.3)))
    begun, own = random.integers(7 * 96, size=copies), np.arange(copies)
    air, walls, power = np.full(copies, 26.0), np.full(copies, 26.0), np.zeros(copies)
    for step in range(steps):
        day, quarter = np.divmod(begun + step, 96)
        hour, weekday = quarter / 4, day % 7 < 5
        warmth = spell[day, own] + (spell[day + 1, own] - spell[day, own]) * hour / 24
        outdoor = 27 + warmth + 5 * np.sin(np.pi * (hour - 9) / 12) + drift * step / 96 / 14
        sun = 800 * clear[day, own] * np.sin(np.pi * (hour - 6) / 14).clip(0)
        occupied = 1.0 * (weekday & (hour >= 8) & (hour < 18))
        price = np.where(weekday & (hour >= 14) & (hour < 19), peak[day, own], 0.08)
        readings = {"hour": hour, "weekday": 1.0 * weekday, "outdoor": outdoor, "sun": sun}
        readings |= {"price": price, "occupied": occupied, "power": power}
        readings["zone_temp"] = air + random.normal(0, 0.05, copies)
        (setpoint,) = controller(readings)
        yield readings | {"zone_sp": setpoint}
        gains, power = 1 + 0.002 * sun + 5 * occupied * crowd[day, own], np.zeros(copies)
        for _ in range(3):
            heat = gains + 0.4 * (outdoor - air) + 4 * (walls - air)
            cooling = (heat + 12 * (air - setpoint)).clip(0, 30)
            walls = walls + (4 * (air - walls) + 0.1 * (outdoor - walls) + 0.004 * sun) / 300
            air = air + (heat - cooling) / 24
            power = power + cooling / (6.2 - 0.1 * outdoor) / 3


def schedule(*spans: tuple[float, float]) -> Callable[[], Controller]:
    """On weekdays, each setpoint until its hour."""

    def act(readings: Readings) -> Array:
        before = [(readings["hour"] < until) & (readings["weekday"] > 0) for _, until in spans]
        return np.select(before, [setpoint for setpoint, _ in spans], 28.0)[None]

    return lambda: act


BENCHES = {
    "heater": Bench(
        heater, 60, ["temp"], HEATER.given, "power", HEATER.reward, 30_000, pi(*HEATER.sluggish),
        {"20% better": pi(1.2, 0.04, -1.3), "tuned": pi(*HEATER.tuned), "worse": pi(0.5, 0.02, 0)},
    ),
    "zone": Bench(
        zone, 900, ["zone_temp", "power"],
        ["hour", "weekday", "outdoor", "sun", "price", "occupied"], "zone_sp",
        "-0.25 * price * next(power)"
        " - 0.3 * occupied * (max(next(zone_temp) - 24, 0) + max(21 - next(zone_temp), 0))",
        91 * 96, schedule((28, 7), (23.5, 18)),
        {
            "precools": schedule((20, 7.5), (21.2, 14), (23.9, 18)),
            "precools a little": schedule((28, 7), (22.5, 14), (23.9, 18)),
            "cools for the next day": schedule((28, 7), (23.5, 18), (21, 24)),
        },
    ),
}  # fmt: skip


def plan_of(bench: Bench, seed: int) -> TrialPlan:
    rows = bench.operate(bench.baseline(), 1, bench.logged_steps, seed, 0)
    log = pd.DataFrame([{name: value[0] for name, value in row.items()} for row in rows])
    log["time"] = pd.date_range("2025-06-02", periods=len(log), freq=f"{bench.period}s")
    columns = {"observation": [*bench.readings, *bench.given], "exogenous": bench.given}
    columns |= {"action": [bench.action], "time": ["time"]}
    data = {"path": "log.csv", "columns": columns, "reward": bench.reward}
    with tempfile.TemporaryDirectory() as folder:
        log.to_csv(Path(folder, "log.csv"), index=False)
        (file := Path(folder, "pipeline.yaml")).write_text(json.dumps({"name": "a", "data": data}))
        dataset = Dataset(ingest(run_of(settings := load_pipeline(file))).artifact.path)
        plan = Planner(settings, dataset, "", bench.period, Beliefs(HORIZON)).trial(seed)
    return plan.model_copy(update={"terms": [bench.reward], "shown": []})


def rewarded(bench: Bench, rows: Rows) -> Iterator[tuple[Readings, Array]]:
    formula, before = Expression(bench.reward, "reward"), None
    for now, after in pairwise(rows):
        near = {-1: before or now, 0: now, 1: after}
        yield now, formula.value(lambda variable, shift, near=near: near[shift][variable.name])
        before = now


def truth(bench: Bench, candidate: Callable[[], Controller], steps: int, seed: int) -> float:
    """The improvement of one that always runs over the other that always does."""
    means = [
        sum(r.mean() for _, r in rewarded(bench, bench.operate(make(), 200, steps, seed, 1)))
        for make in (candidate, bench.baseline)
    ]
    return float((means[0] - means[1]) / abs(means[1]))


def blocks_of(
    bench: Bench, plan: TrialPlan, candidate: Controller, trials: int, seed: int
) -> list[list[Block]]:
    numbers = range(plan.steps // plan.block + 1)
    turns = np.array(
        [[plan.has_candidate(f"{seed} {n}", b) for n in range(trials)] for b in numbers]
    )
    baseline, clock = bench.baseline(), count()

    def either(readings: Readings) -> Array:
        return np.where(turns[next(clock) // plan.block], candidate(readings), baseline(readings))

    sums, averages = np.zeros((len(numbers), trials, 3)), None
    rows = rewarded(bench, bench.operate(either, trials, plan.steps + 1, seed, 1))
    for step, (readings, reward) in enumerate(rows):
        given = np.stack([readings[name] for name in plan.adjustment.names], -1)
        averages = plan.adjustment.averaged(averages, given)
        if step % plan.block >= plan.washout:
            sums[step // plan.block] += np.c_[reward, plan.adjustment.covariates(averages, given)]
    steps = {"present": plan.block, "measured": plan.block - plan.washout}
    return [
        [Block(number=b, candidate=turns[b, n], sums=sums[b, n], **steps) for b in numbers]
        for n in range(trials)
    ]


def looks_at(plan: TrialPlan, blocks: list[Block]) -> Iterator[TrialResult]:
    """Until it ends."""
    record = Experiment(number=1, kind="trial", against=None, reason="")
    for end in range(3, len(blocks) + 1, 2):
        yield (look := measured(record, plan, [TrialProgress(unit="a", blocks=blocks[:end])]))
        if look.is_clear:
            return


def summary(plan: TrialPlan, trials: list[list[Block]], true: float) -> dict[str, Any]:
    looks = [list(looks_at(plan, blocks)) for blocks in trials]
    held = [[g.low <= true <= g.high for look in own if (g := look.improvement)] for own in looks]
    verdicts = np.array([own[-1].shown for own in looks])
    days = np.array([own[-1].blocks for own in looks]) * plan.block * (plan.period or 0) / 86400
    return {
        "truth": true,
        "estimate": np.median([own[-1].improvement.mean for own in looks]),
        "better": np.mean(verdicts == "better"),
        "worse": np.mean(verdicts == "worse"),
        "won in a week": np.mean((verdicts == "better") & (days <= 7)),
        "median days": np.median(days),
        "last holds": np.mean([own[-1] for own in held]),
        "all hold": np.mean([all(own) for own in held]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=BENCHES, default=[*BENCHES])
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.plants:
        bench, seed, rows = BENCHES[name], 100 * arguments.seed, {}
        plan = plan_of(bench, seed)
        for number, (label, make) in enumerate(
            {"equal": bench.baseline, **bench.candidates}.items()
        ):
            true = truth(bench, make, plan.steps // 3, seed + 1) if number else 0.0
            trials = blocks_of(bench, plan, make(), arguments.trials, seed + 2 + number)
            rows[label] = summary(plan, trials, true)
        print(f"\n{name}: blocks of {plan.block} steps, of which {plan.washout} are washed out")
        print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
