"""rlpipe beside TorchRL's stock trainer, d3rlpy and SBX, on the same work and in one run.

    python benchmarks/speed.py --d3rlpy D3RLPY/bin/python --sbx SBX/bin/python
    python benchmarks/speed.py --d3rlpy ... --whole 1      # a whole run: up to an hour

d3rlpy pins an old Gymnasium, so it needs an environment of its own, with `d3rlpy mujoco imageio`.
SBX gets another, with `sbx-rl mujoco imageio h5py`.
An update is timed on one thread, on 100,000 random transitions (17 observations, 6 actions), with
batch 256, two hidden layers and two critics. rlpipe runs through its real trainer, with sampling,
logging, hooks and every `auto` as it is for a default budget.
"""

import argparse
import contextlib
import io
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

ENV, LOGGED_STEPS, DEFAULT_STEPS = "HalfCheetah-v5", 100_000, 20_000
NETWORKS = {"normalised": (256, True), "256": (256, False), "64": (64, False)}


def answer(folder: Path) -> None:
    """In each library's own process: a figure for each request on the standard input."""
    import peers

    @cache
    def dataset() -> Any:
        import random_task

        return random_task.random_dataset(folder, LOGGED_STEPS)

    def update(library: str, algorithm: str, network: str, seconds: float) -> float:
        width, layer_norm = NETWORKS[network]
        if make := getattr(peers, f"{library}_update", None):
            updates = peers.SBX_UPDATES if library == "sbx" else 1
            return peers.ms_per_call(make(algorithm, width, layer_norm), seconds) / updates
        from random_task import PLAIN_SAC, ms_per_update, random_trainer

        section = PLAIN_SAC if algorithm == "sac" else {}
        with random_trainer(dataset(), algorithm, width, 0, layer_norm, **section) as trainer:
            return ms_per_update(trainer, seconds, time.process_time)

    chatter = io.StringIO()
    for line in sys.stdin:
        kind, *arguments = json.loads(line)
        with contextlib.redirect_stdout(chatter):
            figure = (update if kind == "update" else peers.d3rlpy_run)(*arguments)
        print(figure, flush=True)


@contextlib.contextmanager
def process_of(python: str, threads: int = 1) -> Iterator[Callable[..., float]]:
    """Gives a function that asks that process for a figure."""
    variables = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONWARNINGS": "ignore"}
    variables["JAX_PLATFORMS"] = "cpu"
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([python, __file__, "--answer", folder], env=variables, **pipes) as child,
    ):

        def ask(*request: object) -> float:
            print(json.dumps(request), file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield ask


def compare_updates(args: argparse.Namespace) -> None:
    """The libraries take turns, since a shared machine's pace drifts."""
    pythons = {"rlpipe": sys.executable, "torchrl": sys.executable, "d3rlpy": args.d3rlpy}
    pythons = {name: python for name, python in (pythons | {"sbx": args.sbx}).items() if python}
    print(f"| update | {', ms | '.join(pythons)}, ms | times as fast as the faster peer |")
    with contextlib.ExitStack() as stack:
        asks = {name: stack.enter_context(process_of(python)) for name, python in pythons.items()}
        for network in args.networks:
            for algorithm in args.algorithms:
                case = (algorithm, network, args.seconds)
                able = {name: name != "sbx" or algorithm == "sac" for name in asks}
                rounds = [
                    [ask("update", n, *case) if able[n] else math.inf for n, ask in asks.items()]
                    for _ in range(args.rounds)
                ]
                times = [f"{statistics.median(each):.2f}" for each in zip(*rounds, strict=True)]
                ratios = [min(each[1:]) / each[0] for each in rounds]
                spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                cells = [f"{algorithm.upper()} {network}", *times, spread]
                print(f"| {' | '.join(cells)} |", flush=True)


def record_log(file: Path) -> None:
    """Random actions, in D4RL's layout. What a log shows hardly changes the time."""
    import gymnasium as gym
    import h5py
    import numpy as np

    env, rows = gym.make(ENV), []
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    for _ in range(LOGGED_STEPS):
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else following
    names = ["observations", "actions", "rewards", "terminals", "timeouts"]
    with h5py.File(file, "w") as log:
        for name, column in zip(names, zip(*rows, strict=True), strict=True):
            log[name] = np.array(column, np.float32)


def compare_runs(args: argparse.Namespace) -> None:
    """IQL and then SAC, with its start-up, curves, validation and report, against d3rlpy."""
    steps = round(args.whole * DEFAULT_STEPS)
    with tempfile.TemporaryDirectory() as folder:
        log = args.log or Path(folder, "log.hdf5")
        if not log.exists():
            record_log(log)
        document = {
            "name": "timed",
            "env": ENV,
            "recipe": "guarded",
            "data": {"path": str(log.resolve())},
            "pretrain": {"steps": steps},
            "finetune": {"frames": steps, "critic_warmup": steps // 20},
            "validation": {"episodes": round(args.whole * 100)},
        }
        Path(folder, "pipeline.yaml").write_text(json.dumps(document))
        began = time.perf_counter()
        printed = subprocess.check_output(
            [sys.executable, "-m", "rlpipe", "run", folder, "--json"],
            env=os.environ | {"OMP_NUM_THREADS": str(args.cores)},
        )
        ours = time.perf_counter() - began
        stages = {name: each for name, each in json.loads(printed).items() if name != "report"}
        took = {name: round(each["seconds"]) for name, each in stages.items() if each}
        print(f"rlpipe: {ours:.0f} s, {took}", flush=True)
        with process_of(args.d3rlpy, args.cores) as ask:
            theirs = ask("run", ENV, str(log), steps)
    print(f"d3rlpy: {theirs:.0f} s, so rlpipe is {theirs / ours:.2f} times as fast")


def main() -> None:
    if sys.argv[1:2] == ["--answer"]:
        # JAX starts a thread for each core that it may use.
        cores = sorted(os.sched_getaffinity(0))[-int(os.environ["OMP_NUM_THREADS"]) :]
        os.sched_setaffinity(0, cores)
        answer(Path(sys.argv[2]))
        return
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--d3rlpy", help="the Python of an environment with d3rlpy")
    parser.add_argument("--sbx", help="the same for SBX")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--seconds", type=float, default=3, help="that each library is timed for")
    parser.add_argument("--algorithms", nargs="+", default=["iql", "sac", "cql"])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--whole", type=float, help="time a run, on this share of default budgets")
    parser.add_argument("--cores", type=int, default=2, help="for each library in that run")
    parser.add_argument("--log", type=Path, help="keeps the log that is recorded for that run")
    args = parser.parse_args()
    if args.whole and not args.d3rlpy:
        parser.error("--whole needs --d3rlpy")
    (compare_runs if args.whole else compare_updates)(args)


if __name__ == "__main__":
    main()
