"""rlpipe beside TorchRL's stock trainer and d3rlpy: the same work, one thread, one run.

    python benchmarks/speed.py --d3rlpy /path/to/d3rlpy-venv/bin/python
    python benchmarks/speed.py --d3rlpy ... --whole halfcheetah.hdf5    # a whole run: half an hour

The work is that of the peers' script: 100,000 random transitions (17 observations, 6 actions),
batch 256, two hidden layers, two critics, no layer norm. rlpipe runs through its real trainer,
with sampling, logging, hooks and every `auto` as it is for a default budget.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch
from random_task import ACTIONS, OBSERVATIONS, random_dataset, random_trainer

from rlpipe.data.dataset import Dataset
from rlpipe.training.trainer import Trainer

PEERS = Path(__file__).resolve().parents[2] / "shared" / "bench" / "peers.py"
BATCH = 256
# Like the peers: 1-step, with the actor in every update. Frames are few, as the peers collect none.
PLAIN_SAC = {
    "guard": None,
    "average_rate": None,
    "critic_warmup": 0,
    "actor_interval": 1,
    "entropy_backup": True,
    "n_step": 1,
    "frames": 1_000,
    "updates_per_frame": 20,
}


def ms_per_update(trainer: Trainer, blocks: int = 5) -> float:
    """The median of blocks of a second or more, after the first updates."""
    marks: list[tuple[float, int]] = []

    def mark() -> None:
        if not marks or time.perf_counter() - marks[-1][0] >= 1:
            marks.append((time.perf_counter(), trainer.optimization_stepper.updates))
        if len(marks) > blocks:
            trainer.request_stop()

    trainer.register_op("post_steps", mark)
    trainer.train()
    return 1000 * statistics.median((b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(marks))


def time_rlpipe(dataset: Dataset, algorithm: str, width: int) -> tuple[float, str]:
    section = PLAIN_SAC if algorithm == "sac" else {}
    with random_trainer(dataset, algorithm, width, **section) as trainer:
        milliseconds, plan = ms_per_update(trainer), trainer.optimization_stepper.runtime
    return milliseconds, f"{plan.kernel}, {plan.precision}" + ", compiled" * plan.compile


def time_peer(python: str, script: Path, peer: str, algorithm: str, width: int) -> float:
    command = [python, str(script), peer, algorithm, str(width)]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(json.loads(printed.splitlines()[-1])["ms_per_update"])


def operations(algorithm: str, width: int) -> float:
    """Floating-point operations in the dense matrix products that one update needs."""

    def network(inputs: int, outputs: int) -> tuple[int, int]:
        forward = 2 * BATCH * width * (inputs + width + outputs)
        return forward, 3 * forward - 2 * BATCH * width * inputs

    actor, trained_actor = network(OBSERVATIONS, 2 * ACTIONS)
    critic, trained_critic = network(OBSERVATIONS + ACTIONS, 1)
    value, trained_value = network(OBSERVATIONS, 1)
    shared = trained_actor + 2 * critic + 2 * trained_critic
    if algorithm == "iql":
        return shared + value + trained_value
    return shared + actor + 4 * critic + (60 * trained_critic if algorithm == "cql" else 0)


def best_rate() -> float:
    """Operations a second of torch's float32 product, at the size that suits it best."""
    left, right, times = torch.randn(256, 256), torch.randn(256, 256), []
    for _ in range(500):
        began = time.perf_counter()
        left @ right
        times.append(time.perf_counter() - began)
    return 2 * 256**3 / statistics.median(times)


def whole_run(log: Path, python: str, script: Path) -> None:
    """The default pipeline, with its curves, validation and report, against d3rlpy's IQL twice."""
    with tempfile.TemporaryDirectory() as folder:
        document = {"name": "timed", "env": "HalfCheetah-v5", "data": {"path": str(log.resolve())}}
        Path(folder, "pipeline.yaml").write_text(json.dumps(document))
        began = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-m", "rlpipe", "run", folder, "--json"])
        ours = time.perf_counter() - began
    stages = {name: each for name, each in json.loads(printed).items() if name != "report"}
    print(f"rlpipe: {ours:.0f} s,", {name: round(each["seconds"]) for name, each in stages.items()})
    command = [python, str(script), "HalfCheetah-v5", str(log)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as peer:
        lines = (json.loads(line) for line in peer.stdout if line.startswith("{"))
        offline, online = next(lines), next(lines)
        peer.terminate()  # before it fine-tunes a second time
    theirs = offline["seconds"] + online["seconds"]
    print(f"d3rlpy: {theirs} s, {offline}, {online}\n{theirs / ours:.2f} times as fast")


def compare(dataset: Dataset, algorithm: str, width: int, args: argparse.Namespace) -> str:
    """A row of the table. The three take turns, since a shared machine's pace drifts."""
    rounds = []
    for _ in range(args.rounds):
        torchrl = time_peer(sys.executable, args.peers, "torchrl", algorithm, width)
        ours, plan = time_rlpipe(dataset, algorithm, width)
        floor = 1000 * operations(algorithm, width) / best_rate()
        d3rlpy = time_peer(args.d3rlpy, args.peers, "d3rlpy", algorithm, width)
        rounds.append((ours, torchrl, d3rlpy, min(torchrl, d3rlpy) / ours, ours / floor))
    ours, torchrl, d3rlpy, ratio, above = map(statistics.median, zip(*rounds, strict=True))
    ratios = [each[3] for each in rounds]
    return (
        f"| {algorithm.upper()} {width} | {ours:.2f} | {torchrl:.1f} | {d3rlpy:.1f} "
        f"| {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | {above:.2f} | {plan} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--d3rlpy", required=True, help="the Python of an environment with d3rlpy")
    parser.add_argument("--peers", type=Path, default=PEERS, help="the script that times a peer")
    parser.add_argument("--whole", type=Path, help="time a whole run on this HalfCheetah log")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--algorithms", nargs="+", default=["iql", "sac", "cql"])
    parser.add_argument("--widths", nargs="+", type=int, default=[256, 64])
    args = parser.parse_args()
    if args.whole:
        whole_run(args.whole, args.d3rlpy, args.peers.with_name("peer_learning.py"))
        return
    print("| update | rlpipe, ms | TorchRL | d3rlpy | times as fast | times the floor | `auto` |")
    print("|---|--:|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        dataset = random_dataset(Path(folder), 100_000)
        for width in args.widths:
            for algorithm in args.algorithms:
                print(compare(dataset, algorithm, width, args), flush=True)


if __name__ == "__main__":
    main()
