"""Kill a pipeline at random moments, and check that it always ends as the unbroken run did.

python benchmarks/soak.py [--kills 100] [--seed 0] [--store s3://bucket/empty-prefix]
"""

import argparse
import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE / "work" / "soak"
os.environ.update(OMP_NUM_THREADS="1", RLPIPE_CACHE=str(WORK / "cache"), RLPIPE_LEASE_SECONDS="2")
sys.path.insert(0, str(HERE.parent / "tests"))

from support.crashes import outcome  # noqa: E402
from support.toy import tiny_pipeline  # noqa: E402

import rlpipe  # noqa: E402
from rlpipe.store.runs import list_runs  # noqa: E402
from rlpipe.store.store import open_store  # noqa: E402

STAGES = ("ingest", "pretrain", "finetune", "validate", "promote")


def run(pipeline: Path, store: str) -> None:
    rlpipe.run(pipeline, overrides=[f"store={store}"])


def survives(pipeline: Path, store: str, seconds: float | None) -> bool:
    """Run in a fork, which has torch loaded already, and kill it after `seconds`."""
    child = multiprocessing.get_context("fork").Process(target=run, args=(pipeline, store))
    child.start()
    child.join(seconds)
    child.kill()
    child.join()
    if child.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"A run on {store} failed with status {child.exitcode}.")
    return child.exitcode == 0


def stage_reached(store: str) -> str:
    newest = list_runs(open_store(store), limit=1)
    done = newest[0].stages if newest else ()
    return next((stage for stage in STAGES if stage not in done), "report")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", default=str(WORK / "stores"))
    arguments = parser.parse_args()
    logging.getLogger("rlpipe").setLevel(logging.ERROR)
    shutil.rmtree(WORK, ignore_errors=True)
    pipeline = tiny_pipeline(WORK, gate={"min_return": -100}, runtime={"checkpoint_seconds": 0.02})

    run(pipeline, str(WORK / "unbroken"))  # here, so that every fork has everything imported
    expected = outcome(WORK / "unbroken")
    began = time.monotonic()
    survives(pipeline, f"{arguments.store}/timed", None)
    whole_run = time.monotonic() - began

    moments, killed_in, stores = random.Random(arguments.seed), Counter[str](), 0
    while killed_in.total() < arguments.kills:
        stores += 1
        store = f"{arguments.store}/{stores}"
        # Short lives strike many times in one store, and long ones reach the last stages.
        longest = whole_run * moments.choice([0.25, 0.5, 1.0])
        while killed_in.total() < arguments.kills:
            if survives(pipeline, store, moments.uniform(0, longest)):
                break
            killed_in[stage_reached(store)] += 1
            longest *= 1.1  # on a bucket, a run first waits for the last one's lease
        else:
            survives(pipeline, store, None)
        if outcome(store) != expected:
            sys.exit(f"{store} differs from the unbroken run.")
    print(f"{killed_in.total()} kills, by stage: {dict(killed_in)}")
    print(f"All {stores} stores ended with the unbroken run's artifacts and registry.")


if __name__ == "__main__":
    main()
