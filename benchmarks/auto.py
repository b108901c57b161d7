"""Whether `auto` is within 10% of the best `runtime` that can be set by hand, on this processor.

    python benchmarks/auto.py [--compile] [--widths 256 100] [--algorithms cql]

It times updates of the default network by the clock on the wall, so the machine should be idle. A
choice that is far behind after one round is not timed again. The exit status is 1 if `auto` loses.
"""

import argparse
import statistics
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from random_task import PLAIN_SAC, ms_per_update, random_dataset, random_trainer

from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.training.compute.machine import available_cores, cpu_traits

ALLOWED, FAR_BEHIND = 1.1, 1.4


def by_hand(with_compile: bool) -> list[dict[str, Any]]:
    ways = [("sparse", "float32"), ("blas", "float32")]
    if {"avx512_bf16", "amx_bf16"} & cpu_traits():  # elsewhere it is emulated, and far slower
        ways += [("blas", "bfloat16"), ("sparse", "bfloat16")]
    threads = [count for count in (1, 2, 4, 8, 16) if count <= available_cores()]
    return [
        {"kernel": kernel, "precision": precision, "compile": compiled, "threads": count}
        for (kernel, precision), compiled, count in product(ways, {False, with_compile}, threads)
    ]


def named(runtime: dict[str, Any]) -> str:
    return "{kernel} {precision} x{threads}".format(**runtime) + " compiled" * runtime["compile"]


def compare(dataset: Dataset, algorithm: str, width: int, args: argparse.Namespace) -> bool:
    section = PLAIN_SAC if algorithm == "sac" else {}
    with random_trainer(
        dataset, algorithm, width, 0, True, {"device": "cpu"}, **section
    ) as trainer:
        auto = trainer.optimization_stepper.runtime.model_dump()
    choices = {named(each): each for each in [*by_hand(args.compile), auto]}
    times: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        for name, choice in list(choices.items()):
            runtime = choice | {"device": "cpu"}
            try:
                with random_trainer(dataset, algorithm, width, 0, True, runtime, **section) as made:
                    times.setdefault(name, []).append(ms_per_update(made, args.seconds))
            except InputError:  # the settings do not go together, or not on this machine
                del choices[name]
        medians = {name: statistics.median(each) for name, each in times.items()}
        best = min(medians.values())
        choices = {n: c for n, c in choices.items() if c is auto or medians[n] < FAR_BEHIND * best}
    ratio = medians[named(auto)] / best
    print(f"{algorithm.upper()} {width}: auto is {named(auto)}, at {ratio:.2f} times the best")
    for name in sorted(medians, key=medians.__getitem__):
        print(f"  {medians[name]:8.2f} ms  {name}", flush=True)
    return ratio <= ALLOWED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compile", action="store_true", help="also try that: a minute for each")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--seconds", type=float, default=3, help="that each choice is timed for")
    parser.add_argument("--algorithms", nargs="+", default=["iql", "sac", "cql"])
    parser.add_argument("--widths", nargs="+", type=int, default=[256, 128, 64])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dataset = random_dataset(Path(folder), 100_000)
        cases = product(args.widths, args.algorithms)
        held = [compare(dataset, algorithm, width, args) for width, algorithm in cases]
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()
