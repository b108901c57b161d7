"""The CPU time and memory of a whole `rlpipe run` on a plant's log, and on ten times the rows.

python benchmarks/plant_size.py [--plant tanks]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from plant_models import PLANTS, Case, record
from plants import write_pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plant", choices=PLANTS, default="tanks")
    plant = PLANTS[parser.parse_args().plant]
    months = [
        log.assign(timestamp=log.timestamp + pd.Timedelta(days=30 * month))
        for month, log in enumerate(record(plant, [(Case(), seed) for seed in range(10)]))
    ]
    for log in (months[0], pd.concat(months)):
        with tempfile.TemporaryDirectory() as folder:
            pipeline = write_pipeline(Path(folder), plant, log, seed=0)
            command = [sys.executable, "-m", "rlpipe", "run", pipeline]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, used = os.wait4(child.pid, 0)
        print(
            f"{len(log):,} rows: {used.ru_utime + used.ru_stime:.0f} CPU-seconds, "
            f"{used.ru_maxrss / 2**20:.2f} GiB, exit status {os.waitstatus_to_exitcode(status)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
