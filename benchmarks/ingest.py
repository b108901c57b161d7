"""Time and private memory of `rlpipe ingest`, and of training on the result. Linux only.

python benchmarks/ingest.py [--rows 1000000 10000000] [--formats hdf5 parquet]

Ten million rows need about 7 GB of disk at the peak. Every file is removed afterwards.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow.parquet as pq

from rlpipe.data.saving import as_table

OBSERVATIONS, ACTIONS, EPISODE = 17, 6, 1000
BLOCK = 100 * EPISODE
PIPELINE = """
name: benchmark
data: {path: log, action_bounds: [-1, 1]}
pretrain: {steps: 200}
"""


def blocks(rows: int) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    for start in range(0, rows, BLOCK):
        numbers = np.arange(start, min(start + BLOCK, rows))
        seen = random.standard_normal((len(numbers) + 1, OBSERVATIONS), np.float32)
        yield {
            "observations": seen[:-1],
            "next_observations": seen[1:],
            "actions": random.uniform(-1, 1, (len(numbers), ACTIONS)).astype(np.float32),
            "rewards": random.standard_normal(len(numbers), np.float32),
            "terminals": np.zeros(len(numbers), bool),
            "timeouts": numbers % EPISODE == EPISODE - 1,
            "episode": numbers // EPISODE,
            "step": numbers % EPISODE,
        }


def write_hdf5(path: Path, rows: int) -> None:
    with h5py.File(path, "w") as file:
        for number, block in enumerate(blocks(rows)):
            del block["episode"], block["step"]
            for name, values in block.items():
                array = file.require_dataset(name, (rows, *values.shape[1:]), values.dtype)
                array[number * BLOCK : (number + 1) * BLOCK] = values


def write_parquet(path: Path, rows: int) -> None:
    schema = as_table(next(blocks(EPISODE))).schema
    with pq.ParquetWriter(path, schema, use_dictionary=False) as file:
        for block in blocks(rows):
            file.write_table(as_table(block))


def measure(command: str, folder: Path) -> tuple[dict[str, Any], str]:
    """The command's JSON, and its time and the peak of its memory that no file backs."""
    before, started, peak = cpu_seconds(), time.monotonic(), 0
    with subprocess.Popen(
        [sys.executable, "-m", "rlpipe", command, str(folder), "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"RLPIPE_CACHE": str(folder / "cache")},
    ) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)
            peak = max(peak, 1024 * sum(map(int, sizes)))
            time.sleep(0.01)
        answer = json.loads(process.communicate()[0])
    if process.returncode:
        raise SystemExit(answer["error"])
    seconds, cpu = time.monotonic() - started, cpu_seconds() - before
    return answer, f"{seconds:6.1f} s ({cpu:5.1f} s of CPU) {peak / 1e6:5.0f} MB"


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    writers = {"hdf5": write_hdf5, "parquet": write_parquet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--formats", nargs="+", choices=writers, default=list(writers))
    options = parser.parse_args()
    (work := Path(__file__).parent / "work").mkdir(exist_ok=True)
    for name in options.formats:
        for rows in options.rows:
            with tempfile.TemporaryDirectory(dir=work) as temporary:
                folder = Path(temporary)
                (folder / "pipeline.yaml").write_text(PIPELINE)
                writers[name](folder / "log", rows)
                steps = {"ingest": "ingest", "reused": "ingest"}
                steps |= {"pretrain": "pretrain"} if name == options.formats[0] else {}
                for step, command in steps.items():
                    answer, figures = measure(command, folder)
                    if command == "ingest" and answer["transitions"] != rows:
                        raise SystemExit(f"{answer['transitions']:,} of {rows:,} rows were kept.")
                    print(f"{name:8}{rows:>11,} rows  {step:9}{figures}", flush=True)


if __name__ == "__main__":
    main()
