"""Plants whose truth is known, their PI controllers, and the logs that those leave.

Each plant has dead time, unmeasured states, a measured load, an unmeasured upset and sensor noise.
Many copies run side by side, so every array has the copies as its last dimension.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import plant_exports as exports
from scipy.signal import lfilter

Array = np.ndarray
Readings = dict[str, Array]
Controller = Callable[[Readings], Array]
Gains = tuple[float, float, float]
"""Proportional, integral and feed-forward."""


@dataclass(frozen=True)
class Plant:
    outputs: tuple[str, ...]
    """The first states. Each has a setpoint, and is held by the action of the same index."""
    actions: tuple[str, ...]
    load: str
    start: tuple[float, ...]
    advance: Callable[[Array, Array, Array, Array], Array]
    """From the states, the actions in [0, 1], the load and the upset to the next states."""
    delay: int
    setpoints: tuple[float, float]
    sluggish: Gains
    tuned: Gains
    """The best that a search on the true plant found."""

    @property
    def given(self) -> list[str]:
        return [*(f"{name}_sp" for name in self.outputs), self.load]

    @property
    def reward(self) -> str:
        errors = [f"abs(next({name}) - {name}_sp)" for name in self.outputs]
        moves = [f"{MOVE_COST} * abs({name} - prev({name}))" for name in self.actions]
        return "-" + " - ".join(errors + moves)


@dataclass(frozen=True)
class Case:
    """How a plant is run and logged, and what is wrong with it. Actions are in percent."""

    rows: int = 30_000
    tuned: bool = False
    quiet: bool = False
    """One setpoint, and no manual moves but those that `operator` makes."""
    noise: float = 0.15
    stiction: float = 0.0
    """The valve sticks until the command is this far away, and then jumps to it."""
    short: float = 0.0
    """The share of that distance by which the jump falls short."""
    slew: float = 100.0
    """The most that the valve travels in a step."""
    drift: float = 0.0
    """The share of its effect that the action loses over the log."""
    retune: float | None = None
    """The share of the log after which the tuned controller takes over."""
    operator: float = 0.0
    """The size of unlogged upsets, which an operator sees coming and meets by hand."""
    gaps: int = 0
    thermostat: bool = False
    """The logging controller switches between two values, and nobody acts by hand."""
    export: Literal["compressed", "deadband", "averaged", "late action"] | None = None
    others: int = 0
    """Unrelated sensors in the log."""

    @property
    def pace(self) -> int:
        """The plant's steps in one row."""
        return exports.AVERAGED_STEPS if self.export == "averaged" else 1


MOVE_COST = 0.1


def heater(x: Array, u: Array, load: Array, upset: Array) -> Array:
    sensor, element = x
    element = element + (20 + 6 * load + 1.5 * upset + 70 * u[0] - element) / 18
    return np.array([sensor + (element - sensor) / 5, element])


def tanks(x: Array, u: Array, load: Array, upset: Array) -> Array:
    out = np.sqrt(np.maximum(x, 0))
    upper = [8 * u[0] + out[2] + 0.5 * load, 8 * u[1] + out[3] + 0.15 * upset]
    return np.maximum(x + 0.8 * (np.array([*upper, 4.5 * u[1], 4.5 * u[0]]) - out), 0)


def reactor(x: Array, u: Array, load: Array, upset: Array) -> Array:
    temperature, reactant, jacket = x
    rate = 0.05 * np.exp((temperature - 70) / 22) * reactant
    heat = (45 + 5 * load - temperature) / 25 + 38 * rate + (jacket - temperature) / 12
    feed = (1 + 0.03 * upset - reactant) / 25
    steam = (35 + 80 * u[0] ** 1.6 - jacket) / 7
    return np.array([temperature + heat, reactant + feed - rate, jacket + steam])


def surge_tank(x: Array, u: Array, load: Array, upset: Array) -> Array:
    """It integrates: nothing but the controller holds its level."""
    level, inflow = x
    return np.array(
        [level + inflow - 1 + 0.12 * load + 0.04 * upset, inflow + (2 * u[0] - inflow) / 3]
    )


def boiler(x: Array, u: Array, load: Array, upset: Array) -> Array:
    """It first moves the wrong way."""
    _, slow, quick = x
    slow = slow + (100 * u[0] + 4 * load + 1.5 * upset - slow) / 25
    quick = quick + (30 * u[0] - quick) / 4
    return np.array([15 + slow - quick, slow, quick])


def neutraliser(x: Array, u: Array, load: Array, upset: Array) -> Array:
    """Its gain is three times as high in the middle of its range as at the ends."""
    probe, excess = x
    excess = excess + (6 * (u[0] - 0.5) + 0.25 * load + 0.1 * upset - excess) / 12
    return np.array([probe + (50 + 12 * np.arcsinh(2 * excess) - probe) / 3, excess])


def conveyor(x: Array, u: Array, load: Array, upset: Array) -> Array:
    """Its dead time is three times its time constant."""
    return x + (80 * u + 10 + 3 * load + 1.5 * upset - x) / 6


def exchanger(x: Array, u: Array, load: Array, upset: Array) -> Array:
    """The flow sets its gain and its speed, and its valve opens by equal percentages."""
    outlet, shell = x
    flow = 1 + 0.3 * np.tanh(load / 2)
    shell = shell + (25 + 1.5 * upset + 80 * 6 ** (u[0] - 1) / flow - shell) * flow / 10
    return np.array([outlet + (shell - outlet) / 4, shell])


PLANTS = {
    "heater": Plant(("temp",), ("power",), "ambient", (55, 55), heater, 6, (40, 70),
                    (0.8, 0.03, 0), (2.21, 0.0792, -7.37)),
    "tanks": Plant(("level_a", "level_b"), ("pump_a", "pump_b"), "feed", (39, 39, 5, 5), tanks, 3,
                   (33, 45), (0.6, 0.03, 0), (2.79, 0.237, -1.22)),
    "reactor": Plant(("temp",), ("steam",), "feed_temp", (66, 0.5, 62), reactor, 4, (58, 82),
                     (0.6, 0.025, 0), (1.37, 0.0749, -1.78)),
    "surge tank": Plant(("level",), ("inlet",), "draw", (50, 1), surge_tank, 2, (40, 60),
                        (1.2, 0.015, 0), (6.15, 0.242, -4.63)),
    "boiler": Plant(("drum",), ("water",), "steam", (50, 50, 15), boiler, 2, (40, 60),
                    (0.4, 0.02, 0), (2.36, 0.0622, -4.0)),
    "neutraliser": Plant(("acidity",), ("reagent",), "feed", (50, 0), neutraliser, 3, (35, 65),
                         (0.25, 0.02, 0), (1.66, 0.0919, -3.79)),
    "conveyor": Plant(("moisture",), ("spray",), "feed", (50,), conveyor, 18, (35, 65),
                      (0.1, 0.015, 0), (0.666, 0.042, -0.975)),
    "exchanger": Plant(("outlet",), ("steam",), "flow", (58, 58), exchanger, 3, (48, 72),
                       (0.5, 0.035, 0), (2.39, 0.15, 6.28)),
}  # fmt: skip


def pi_controller(plant: Plant, gains: Gains) -> Controller:
    """In velocity form, so that it starts from wherever the actuator stands."""
    before: Array | None = None

    def act(readings: Readings) -> Array:
        nonlocal before
        error = np.array([readings[f"{name}_sp"] - readings[name] for name in plant.outputs])
        now = gains[0] * error + gains[2] * readings[plant.load]
        change, before = (0 if before is None else now - before), now
        return np.array([readings[name] for name in plant.actions]) + change + gains[1] * error

    return act


def thermostat(plant: Plant) -> Controller:
    def act(readings: Readings) -> Array:
        error = np.array([readings[f"{name}_sp"] - readings[name] for name in plant.outputs])
        on = np.array([readings[name] for name in plant.actions]) > 50
        return np.where(error > np.where(on, -0.5, 0.5), 85.0, 15.0)

    return act


def logged_controller(plant: Plant, case: Case) -> Controller:
    """The one that ran when the log ended."""
    if case.thermostat:
        return thermostat(plant)
    return pi_controller(plant, plant.tuned if case.tuned or case.retune else plant.sluggish)


def _held(begins: Array, values: Array, steps: int | None = None) -> Array:
    """Each value from where it begins until the next does, or for so many steps and then 0."""
    clock = np.arange(len(begins))
    since = np.maximum.accumulate(np.where(begins, clock, 0))
    return values[since] * (True if steps is None else (since > 0) & (clock - since < steps))


def _events(plant: Plant, case: Case, steps: int, seed: int, log: bool) -> dict[str, Array]:
    """All that happens to one copy of a plant, whatever its controller does."""
    rng, size, clock = np.random.default_rng(seed), len(plant.outputs), np.arange(steps)
    setpoints = rng.uniform(*plant.setpoints, (size, steps)).round(1)
    setpoints[:, 0] = np.mean(plant.setpoints)
    changes = (rng.random((size, steps)) < 1 / 150) & (not case.quiet)
    taken, moves = rng.random(steps) < 1 / 800, rng.uniform(-12, 12, (steps, size))
    surges = case.operator * rng.uniform(-1, 1, steps)
    if case.operator:
        taken, moves = rng.random(steps) < 1 / 200, np.repeat(-2 * surges[:, None], size, 1)
    upset = lfilter([0.1], [1, -0.995], rng.standard_normal(steps)) + _held(taken, surges, 25)
    taken = (
        taken & (log and bool(case.operator or not (case.quiet or case.thermostat))) & (clock > 0)
    )
    return {
        "setpoint": np.stack(list(map(_held, changes, setpoints)), 1),
        "load": lfilter([0.14], [1, -0.99], rng.standard_normal(steps)),
        "upset": upset,
        "noise": case.noise * rng.standard_normal((steps, size)),
        "manual": _held(taken, np.ones(steps), 25) > 0,
        "manual_move": moves * taken[:, None],
        "effect": 1 - case.drift * (clock / case.rows if log else np.ones(steps)),
    }


def operate(
    plant: Plant, copies: Sequence[tuple[Case, int]], controller: Controller, steps: int, log: bool
) -> Iterator[tuple[Readings, Array]]:
    """Each step's readings and action, for copies that each have a case and a seed.

    Among the readings, an action's name is its last command. Outside the `log` nobody acts by
    hand, and the plant is as the log left it.
    """
    drawn = [_events(plant, case, steps, seed, log) for case, seed in copies]
    events = {name: np.stack([each[name] for each in drawn], -1) for name in drawn[0]}
    stiction, short, slew = np.array([(c.stiction, c.short, c.slew) for c, _ in copies]).T
    x = np.repeat(np.array(plant.start, float)[:, None], len(copies), 1)
    command = valve = np.full((len(plant.outputs), len(copies)), 50.0)
    pipe, names = [valve / 100] * (plant.delay + 1), [*plant.outputs, *plant.given, *plant.actions]
    for setpoint, load, upset, noise, manual, move, effect in zip(*events.values(), strict=True):
        values = [*(x[: len(noise)] + noise), *setpoint, load, *command]
        readings = dict(zip(names, values, strict=True))
        command = np.where(manual, command + move, controller(readings)).clip(0, 100)
        yield readings, command
        pull = command - valve
        jump = (pull - np.sign(pull) * short * stiction) * (abs(pull) > stiction)
        valve = valve + jump.clip(-slew, slew)
        pipe = [*pipe[1:], valve * effect / 100]
        x = plant.advance(x, pipe[0], load, upset)


def cost(plant: Plant, case: Case, controller: Controller, copies: int, steps: int = 1000) -> float:
    """Minus the mean reward of a step, after the first 100. Every controller meets the same."""
    seeded = [(case, 10**6 + copy) for copy in range(copies)]
    rows = list(operate(plant, seeded, controller, steps, log=False))[100:]
    readings = {name: np.array([now[name] for now, _ in rows]) for name in rows[0][0]}
    errors = [readings[name][1:] - readings[f"{name}_sp"][:-1] for name in plant.outputs]
    moves = [MOVE_COST * np.diff(readings[name], axis=0) for name in plant.actions]
    return float(sum(np.abs(each).mean() for each in errors + moves))


def record(plant: Plant, copies: Sequence[tuple[Case, int]]) -> Iterator[pd.DataFrame]:
    """A log for each case and seed. Each minute has its readings and the action then chosen."""
    sluggish, tuned = pi_controller(plant, plant.sluggish), pi_controller(plant, plant.tuned)
    retunes = np.array([0 if c.tuned else (c.retune or np.inf) * c.rows for c, _ in copies])
    clock, longest = itertools.count(), max(case.rows * case.pace for case, _ in copies)
    switched, switch = np.array([case.thermostat for case, _ in copies]), thermostat(plant)

    def controller(readings: Readings) -> Array:
        action = np.where(next(clock) >= retunes, tuned(readings), sluggish(readings))
        return np.where(switched, switch(readings), action)

    names = [*plant.outputs, *plant.given]
    steps = operate(plant, copies, controller, longest, log=True)
    rows = np.array([[*(now[name] for name in names), *action] for now, action in steps])
    for copy, (case, seed) in enumerate(copies):
        table = pd.DataFrame(
            rows[: case.rows * case.pace, :, copy], columns=[*names, *plant.actions]
        )
        table = exports.among_others(_exported(plant, case, table), case.others, seed).round(3)
        times = pd.date_range("2025-03-01", periods=case.rows, freq=f"{case.pace}min")
        table.insert(0, "timestamp", times)
        rng, lost = np.random.default_rng(seed), np.zeros(case.rows, bool)
        for start in rng.integers(case.rows, size=case.gaps):
            lost[start : start + rng.integers(5, 120)] = True
        yield table[~lost]


def _exported(plant: Plant, case: Case, log: pd.DataFrame) -> pd.DataFrame:
    widths = dict.fromkeys(plant.outputs, 3 * case.noise) | dict.fromkeys(plant.actions, 0.5)
    widths[plant.load] = 0.2
    match case.export:
        case "compressed":
            return exports.compressed(log, widths)
        case "deadband":
            return exports.with_deadband(log, widths)
        case "averaged":
            return exports.averaged(log)
        case "late action":
            return exports.stamped_late(log, list(plant.actions))
    return log
