"""How the store grows when a log is added each night, and what a large dataset costs to shrink.

python benchmarks/growth.py [--nights 40] [--megabytes 500]
"""

import argparse
import logging
import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe import save_log
from rlpipe.config.load import load_pipeline
from rlpipe.operations.steps import recording
from rlpipe.pipeline import run_of
from rlpipe.stages.ingest import ingest
from rlpipe.store import deltas
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.disk import files_below
from rlpipe.store.store import Store, Workspace, open_store

WORK = Path(__file__).resolve().parent / "work" / "growth"


def megabytes_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in files_below(folder)) / 1e6


def nightly(nights: int) -> None:
    (WORK / "logs").mkdir(parents=True)
    (file := WORK / "pipeline.yaml").write_text("{name: growth, data: {path: logs}}")
    random, unshrunk = np.random.default_rng(0), 0.0
    for night in range(1, nights + 1):
        steps = {
            "observations": random.normal(size=(2000, 3)),
            "actions": random.uniform(-1, 1, (2000, 1)),
            "rewards": random.normal(size=2000),
            "terminals": np.arange(1, 2001) % 200 == 0,
        }
        save_log(WORK / "logs" / f"{night:04}.parquet", steps)
        run = run_of(load_pipeline(file))
        with recording(run, "ingest") as run:
            unshrunk += megabytes_in(run.step("ingest", ingest).artifact.path)
        if night in (nights // 2, nights):
            print(
                f"{night} nights: {megabytes_in(WORK / 'logs'):.1f} MB of logs, "
                f"{megabytes_in(WORK / 'runs'):.1f} MB of store, {unshrunk:.1f} MB unshrunk"
            )


def dataset_of(store: Store, megabytes: range) -> Artifact:
    def make(workspace: Workspace) -> dict[str, Any]:
        with (workspace.out / "table").open("wb") as file:
            file.writelines(np.random.default_rng(seed).bytes(10**6) for seed in megabytes)
        return {}

    return store.build(Recipe("ingest", {"megabytes": str(megabytes)}), make)[0]


def large(megabytes: int) -> None:
    """A window that has moved on by a hundredth."""
    store, shift = open_store(str(WORK / "large")), megabytes // 100
    old, new = (dataset_of(store, range(first, first + megabytes)) for first in (0, shift))
    started = time.process_time()
    made = deltas.difference(old, new)
    assert made is not None
    store.write("frames", made[1])
    shrunk = time.process_time()
    deltas.restore(old.manifest, [(made[0], store.local("frames"))], new.path, WORK / "restored")
    print(
        f"{megabytes} MB shrank to {len(made[1]) / 1e6:.1f} MB in {shrunk - started:.1f} s of CPU, "
        f"and came back in {time.process_time() - shrunk:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=40)
    parser.add_argument("--megabytes", type=int, default=500)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # The findings on these made-up logs.
    shutil.rmtree(WORK, ignore_errors=True)
    os.environ["RLPIPE_CACHE"] = str(WORK / "cache")
    nightly(options.nights)
    large(options.megabytes)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
