"""The CPU time and memory of `rlpipe fit` on a plant's log, and on ten times the rows or readings.

python benchmarks/plant_size.py [--plant tanks] [--command run]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from plant_models import PLANTS, Case, record
from plants import write_pipeline


def with_followers(log: pd.DataFrame, readings: list[str], count: int) -> pd.DataFrame:
    """Further sensors that each follow a reading with a lag, so that none can be left out."""
    random, followers = np.random.default_rng(0), {}
    for n in range(count):
        followed = log[readings[n % len(readings)]].ewm(span=random.uniform(2, 30)).mean()
        followers[f"other_{n}"] = followed + random.normal(0, 0.02 * followed.std(), len(log))
    return log.assign(**followers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plant", choices=PLANTS, default="tanks")
    parser.add_argument("--command", choices=["fit", "run"], default="fit")
    arguments = parser.parse_args()
    plant = PLANTS[arguments.plant]
    months = [
        log.assign(timestamp=log.timestamp + pd.Timedelta(days=30 * month))
        for month, log in enumerate(record(plant, [(Case(), seed) for seed in range(10)]))
    ]
    more = 9 * len([*plant.outputs, *plant.given])
    logs = {
        "30,000 rows": months[0],
        "ten times the rows": pd.concat(months),
        "ten times the readings, unrelated": next(iter(record(plant, [(Case(others=more), 0)]))),
        "ten times the readings, related": with_followers(months[0], [*plant.outputs], more),
    }
    for name, log in logs.items():
        with tempfile.TemporaryDirectory() as folder:
            pipeline = write_pipeline(Path(folder), plant, log, seed=0)
            command = [sys.executable, "-m", "rlpipe", arguments.command, pipeline]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, used = os.wait4(child.pid, 0)
        print(
            f"{name}: {used.ru_utime + used.ru_stime:.0f} CPU-seconds, "
            f"{used.ru_maxrss / 2**20:.2f} GiB, exit status {os.waitstatus_to_exitcode(status)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
