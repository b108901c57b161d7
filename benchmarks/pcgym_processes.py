"""Two of pcgym's processes, from a detuned PI's log: our cost beside a tuned PI's and an MPC's.

pip install --no-deps pcgym==0.1.8
python benchmarks/pcgym_processes.py [--processes cstr extraction] [--seeds 31 32 33]

The equations and their parameters are pcgym's. The ranges, the noise and a drifting feed that
nobody measures are ours. A step costs its error, in percent of the setpoints' range, plus a tenth
of its move, in percent of the actuator's. Every controller meets the same setpoints and feed, and
none knows them ahead. The MPC alone is told the true state and feed, with no noise.
"""

import argparse
import importlib.metadata
import json
import logging
import runpy
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from plants import claims
from scipy import sparse
from scipy.optimize import fsolve, linprog

import rlpipe
from rlpipe.control import Array, Controller, Decision, Readings, run_loop
from rlpipe.policy.network_controller import NetworkController

ROWS, COPIES, STEPS = 30_000, 32, 400
MOVE_COST, SETPOINT_STEPS, HORIZON = 0.1, 80, 12


def pcgym_model(name: str) -> Any:
    """Importing pcgym needs JAX, CasADi and do-mpc. These equations need only NumPy."""
    file = importlib.metadata.distribution("pcgym").locate_file("pcgym/model_classes.py")
    with mock.patch.dict(sys.modules, {"jax": SimpleNamespace(numpy=np), "jax.numpy": np}):
        return runpy.run_path(str(file))[name](int_method="casadi")


@dataclass(frozen=True)
class Process:
    model: str
    readings: dict[str, tuple[int, float]]
    """Each one's place in the state, and its noise. The first is controlled."""
    setpoints: tuple[float, float]
    action: str
    bounds: tuple[float, float]
    others: tuple[float, ...]
    """The model's further inputs."""
    drift: tuple[float, ...]
    """The standard deviation of each of those."""
    guess: tuple[float, ...]
    """Of the state at rest, with the actuator in the middle."""
    unit: str
    """Of the model's time."""
    period: float
    substeps: int
    detuned: tuple[float, float]
    """The PI's gains, in percent for a percent, and for a percent and step."""

    @cached_property
    def equations(self) -> Any:
        return pcgym_model(self.model)

    @cached_property
    def rest(self) -> Array:
        inputs = np.array([np.mean(self.bounds), *self.others])
        return fsolve(lambda state: self.equations(state, inputs), self.guess)

    @property
    def controlled(self) -> int:
        return next(iter(self.readings.values()))[0]

    @property
    def weights(self) -> tuple[float, float]:
        """What an error and a move of one unit cost."""
        return 100 / np.ptp(self.setpoints), 100 * MOVE_COST / np.ptp(self.bounds)

    def advance(self, state: Array, action: Array, others: Array) -> Array:
        """One period by Runge-Kutta, for all columns at once."""
        inputs, step = np.vstack([action, others]), self.period / self.substeps
        for _ in range(self.substeps):
            slopes = [np.array(self.equations(state, inputs))]
            for share in (0.5, 0.5, 1):
                slopes.append(np.array(self.equations(state + share * step * slopes[-1], inputs)))
            state = state + step / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        return state


PROCESSES = {
    # The coolant sets the reactant's concentration. The feed's temperature drifts.
    "cstr": Process(
        model="cstr",
        readings={"Ca": (0, 0.0003), "T": (1, 0.03)},
        setpoints=(0.86, 0.9),
        action="Tc",
        bounds=(295, 302),
        others=(350, 1),
        drift=(0.4, 0),
        guess=(0.9, 322),
        unit="min",
        period=0.25,
        substeps=2,
        detuned=(-0.1, -0.03),
    ),
    # The liquid's flow sets what is left in it after five stages. The feed's concentration drifts.
    "extraction": Process(
        model="multistage_extraction",
        readings={"X5": (8, 0.0007), "Y1": (1, 0.0007)},
        setpoints=(0.1, 0.25),
        action="L",
        bounds=(5, 50),
        others=(20, 0.6, 0.05),
        drift=(0, 0.015, 0),
        guess=(0.4,) * 10,
        unit="h",
        period=0.1,
        substeps=2,
        detuned=(0.15, 0.05),
    ),
}


class Operation:
    """`repeats` of the same `copies`. With `manual`, an operator now and then takes over."""

    def __init__(
        self,
        process: Process,
        copies: int,
        steps: int,
        seed: int,
        repeats: int = 1,
        manual: bool = False,
    ) -> None:
        self.process, self.steps, self.manual = process, steps, manual
        self.random, self.copies, self.repeats = np.random.default_rng(seed), copies, repeats
        rows = copies * repeats
        self.state = np.tile(process.rest[:, None], rows)
        self.action = np.full(rows, np.mean(process.bounds))
        self.setpoint = self.state[process.controlled]
        self.drift, self.by_hand, self.hand_steps = np.zeros((3, rows))
        self.rows: list[Array] = []
        self.costs: list[Array] = []

    def draw(self, kind: str, *parameters: float) -> Array:
        return np.tile(getattr(self.random, kind)(*parameters, self.copies), self.repeats)

    @property
    def others(self) -> Array:
        return np.c_[[*self.process.others]] + np.outer(self.process.drift, self.drift)

    def history(self, frames: int) -> Array:
        return np.zeros((len(self.action), 0, 0))

    def read(self) -> Readings | None:
        process, changes = self.process, self.draw("random") < 1 / SETPOINT_STEPS
        self.setpoint = np.where(changes, self.draw("uniform", *process.setpoints), self.setpoint)
        sensed = [self.state[n] + self.draw("normal", 0, sd) for n, sd in process.readings.values()]
        self.seen = np.column_stack([*sensed, self.setpoint])
        readings = Readings(self.seen.astype(np.float32), self.action[:, None])
        return readings if len(self.rows) < self.steps else None

    def apply(self, decision: Decision) -> list[int]:
        process, taken = self.process, (self.draw("random") < 1 / 600) & self.manual
        jump = self.draw("normal", 0, 0.1 * np.ptp(process.bounds))
        self.by_hand = np.where(taken, self.action + jump, self.by_hand)
        self.hand_steps = np.where(taken, 15, self.hand_steps - 1)
        action = np.where(self.hand_steps > 0, self.by_hand, decision.action[:, 0])
        action = action.clip(*process.bounds)
        move, self.action = action - self.action, action
        self.rows.append(np.c_[self.seen, action])

        self.state = process.advance(self.state, action, self.others)
        self.drift = 0.99 * self.drift + self.draw("normal", 0, (1 - 0.99**2) ** 0.5)
        error = self.state[process.controlled] - self.setpoint
        self.costs.append(np.dot(process.weights, np.abs([error, move])))
        return []


@dataclass(frozen=True)
class PI:
    """In velocity form, so it does not wind up. The gains may differ from row to row."""

    process: Process
    proportional: Array
    integral: Array
    memory: int = 0

    def start(self, history: Array) -> Array:
        """The last error."""
        return np.zeros(len(history))

    def step(self, state: Array, readings: Readings) -> Decision:
        process, seen = self.process, readings.observation
        error = (seen[:, -1] - seen[:, 0]) / np.ptp(process.setpoints)
        move = (self.proportional * (error - state) + self.integral * error) * np.ptp(
            process.bounds
        )
        return Decision(readings.position + move[:, None], error, np.zeros(len(state)))


@dataclass(frozen=True)
class MPC:
    """It minimises the true cost by linear programs, each about the last plan's true response."""

    plant: Operation
    iterations: int = 2
    memory: int = 0

    def start(self, history: Array) -> Array:
        """The plan."""
        return np.tile(self.plant.action[:, None], HORIZON)

    def step(self, state: Array, readings: Readings) -> Decision:
        for _ in range(self.iterations):
            state = self.improved(state)
        return Decision(state[:, :1], np.c_[state[:, 1:], state[:, -1]], np.zeros(len(state)))

    def response(self, plan: Array) -> tuple[Array, Array]:
        """Each row's errors over the horizon, and their derivatives by its plan."""
        plant, process, nudge = self.plant, self.plant.process, 1e-4
        plans = (plan[:, None] + nudge * np.eye(HORIZON + 1, HORIZON)).reshape(-1, HORIZON)
        state, others = (np.repeat(each, HORIZON + 1, 1) for each in (plant.state, plant.others))
        outputs = []
        for action in plans.T:
            state = process.advance(state, action, others)
            outputs.append(state[process.controlled].reshape(len(plan), -1))
        paths = np.stack(outputs, 1)
        return paths[..., -1] - plant.setpoint[:, None], (paths[..., :-1] - paths[..., -1:]) / nudge

    def improved(self, plan: Array) -> Array:
        """The unknowns are the plan's change, then the errors' and the moves' two signs apart."""
        process, (errors, slopes) = self.plant.process, self.response(plan)
        (per_error, per_move), one = process.weights, sparse.eye(plan.size)
        moves = np.diff(plan, prepend=self.plant.action[:, None])
        differences = sparse.block_diag([np.eye(HORIZON) - np.eye(HORIZON, k=-1)] * len(plan))
        effects = sparse.block_diag(per_error * slopes)
        found = linprog(
            np.repeat([0, 1, 1, per_move, per_move], plan.size),
            A_eq=sparse.bmat(
                [[effects, -one, one, None, None], [differences, None, None, -one, one]]
            ),
            b_eq=-np.r_[per_error * errors.ravel(), moves.ravel()],
            bounds=[*(process.bounds - plan.reshape(-1, 1)), *[(0, np.inf)] * (4 * plan.size)],
        )
        return plan + found.x[: plan.size].reshape(plan.shape)


def cost(controller: Controller, plant: Operation) -> Array:
    """A step's mean, for each repeat."""
    run_loop(controller, plant)
    return np.mean(plant.costs, 0).reshape(plant.repeats, -1).mean(1)


def trial(process: Process, repeats: int = 1) -> Operation:
    return Operation(process, COPIES, STEPS, seed=0, repeats=repeats)


def tuned_pi(process: Process) -> PI:
    """The best of ever finer grids, on the very trial that scores it."""
    best = np.array(process.detuned)
    for reach in (30, 3, 1.4):
        factors = np.meshgrid(*[np.geomspace(1 / reach, reach, 9)] * 2)
        gains = best[:, None] * np.reshape(factors, (2, -1))
        costs = cost(PI(process, *np.repeat(gains, COPIES, 1)), trial(process, gains.shape[1]))
        best = gains[:, np.nanargmin(costs)]
    return PI(process, *best)


def write_pipeline(folder: Path, process: Process, seed: int) -> Path:
    run_loop(PI(process, *process.detuned), plant := Operation(process, 1, ROWS, seed, manual=True))
    (reading, *_), action, (per_error, per_move) = process.readings, process.action, process.weights
    observation = [*process.readings, f"{reading}_sp"]
    log = pd.DataFrame(np.vstack(plant.rows).round(5), columns=[*observation, action])
    period = pd.Timedelta(process.period, process.unit).round("s")
    log.insert(0, "time", pd.date_range("2025-06-02", periods=ROWS, freq=period))
    log.to_csv(folder / "log.csv", index=False)
    data = {
        "path": "log.csv",
        "columns": {"observation": observation, "action": action},
        "action_bounds": process.bounds,
        "reward": f"-{per_error:g} * abs(next({reading}) - {reading}_sp)"
        f" - {per_move:g} * abs({action} - prev({action}))",
    }
    (folder / "pipeline.yaml").write_text(json.dumps({"name": "pcgym", "seed": seed, "data": data}))
    return folder / "pipeline.yaml"


def report(name: str, seeds: list[int]) -> None:
    process = PROCESSES[name]
    (logged,) = cost(PI(process, *process.detuned), trial(process))
    (tuned,) = cost(pi := tuned_pi(process), trial(process))
    (ideal,) = cost(MPC(plant := trial(process)), plant)
    print(
        f"{name}: the logged PI costs {logged:.2f}, a tuned PI {tuned:.2f} (gains "
        f"{pi.proportional:.3g} and {pi.integral:.3g}), and the MPC {ideal:.2f}.",
        flush=True,
    )
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            row, checkpoint = claims(write_pipeline(Path(folder), process, seed))
            (learned,) = cost(NetworkController(rlpipe.load_policy(checkpoint)), trial(process))
        print(
            f"  seed {seed}: ours costs {learned:.2f}, a true gain of {1 - learned / logged:.1%}, "
            f"estimated at {row['mean']:.1%} ({row['low']:.1%} to {row['high']:.1%}), "
            f"{'trusted' if row['trusted'] else row['doubts']}. {row['seconds']:.0f} CPU-seconds.",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", nargs="+", choices=PROCESSES, default=[*PROCESSES])
    parser.add_argument("--seeds", nargs="*", type=int, default=[31, 32, 33])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.processes:
        report(name, arguments.seeds)


if __name__ == "__main__":
    main()
