"""From what size a second learner pays: python benchmarks/learners.py

Each row times updates of one learner on one thread and on two, and of two learners on one thread
each. It needs two idle cores.
"""

import os
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from random_task import random_dataset

from rlpipe.allocator import claim_process
from rlpipe.config.control import ControlPipeline
from rlpipe.pipeline import run_of
from rlpipe.stages.ingest import ingest
from rlpipe.stages.pretrain import pretrain

CASES = [
    ("iql", 64, 256, 400),
    ("iql", 256, 256, 200),
    ("iql", 256, 1024, 100),
    ("iql", 1024, 256, 80),
    ("iql", 256, 4096, 80),
    ("cql", 256, 256, 80),
]
"""The algorithm, the width, the batch's size and the number of updates."""


def ms_per_update(
    folder: Path, case: tuple[str, int, int, int], learners: int, threads: int
) -> float:
    algorithm, width, rows, steps = case
    document = {
        "name": "timed",
        "store": str(folder / f"runs{learners}{threads}"),
        "data": {"path": str(folder / "log")},
        "network": {"hidden": [width, width]},
        "pretrain": {"algorithm": algorithm, "batch_size": rows, "steps": steps},
        "runtime": {"learners": learners, "threads": threads},
    }
    marks: list[tuple[int, float]] = []

    def progress(task: str, done: int, total: int, note: str = "") -> None:
        if task == "pretrain":
            marks.append((done, time.perf_counter()))

    run = run_of(ControlPipeline.model_validate(document), progress)
    pretrain(run, ingest(run).artifact)
    return statistics.median(1000 * (b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(marks))


def main() -> None:
    claim_process()
    print(f"Load before: {os.getloadavg()[0]:.1f}\n")
    print("| update | width | batch | one thread, ms | two threads | two learners |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        random_dataset(Path(name, "log"), 20_000)
        for case in CASES:
            times = [ms_per_update(Path(name), case, *way) for way in ((1, 1), (1, 2), (2, 1))]
            cells = [case[0].upper(), *case[1:3], *(f"{each:.1f}" for each in times)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
