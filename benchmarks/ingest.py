"""Time and private memory of `rlpipe ingest`, and of training on the result. Linux only.

python benchmarks/ingest.py [--rows 1000000 10000000] [--formats hdf5 parquet readings files]
python benchmarks/ingest.py --rows 10000000 --formats tag-table tag-files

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
import pandas as pd
import pyarrow.parquet as pq

from rlpipe.data.saving import as_table

OBSERVATIONS, ACTIONS, EPISODE = 17, 6, 1000
BLOCK = 100 * EPISODE
PIPELINE = """
name: benchmark
data: {path: log, action_bounds: [-1, 1]}
pretrain: {steps: 200}
"""
PLANT = """
name: benchmark
data:
  path: log
  columns: {observation: [TI*, SP*], action: FV*}
  reward: -abs(next(TI0) - SP0)
  action_bounds: [0, 100]
"""
TAGS = {**{f"TI{n}": 10 for n in range(14)}, "SP0": 600, **{f"FV{n}": 25 for n in range(5)}}
"""The mean seconds between each tag's readings."""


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


def write_readings(path: Path, rows: int) -> None:
    """A CSV of tag, time, value and quality. No two tags share their times."""
    random = np.random.default_rng(0)
    span = rows / sum(1 / seconds for seconds in TAGS.values())
    sizes = [int(span / seconds) for seconds in TAGS.values()]
    sizes[0] += rows - sum(sizes)
    with path.open("w") as file:
        file.write("tag,time,value,quality\n")
        for (tag, seconds), size in zip(TAGS.items(), sizes, strict=True):
            ticks = np.arange(size) + random.uniform(-0.2, 0.2, size)
            times = np.datetime64("2025-01-01") + (ticks * seconds * 1000).astype("timedelta64[ms]")
            values = random.uniform(0, 100, size).round(3).tolist()
            pairs = zip(times.astype(str).tolist(), values, strict=True)
            file.writelines(f"{tag},{time},{value},Good\n" for time, value in pairs)


def write_files(path: Path, rows: int) -> None:
    """A folder of CSV files of 200 rows each."""
    path.mkdir()
    values = np.random.default_rng(0).uniform(0, 100, (rows, 4)).round(3)
    times = pd.date_range("2025-01-01", periods=rows, freq="5min", name="timestamp")
    table = pd.DataFrame(values, times, ["TI0", "TI1", "SP0", "FV0"])
    for start in range(0, rows, 200):
        table[start : start + 200].to_csv(path / f"{start}.csv")


def series(rows: int) -> Iterator[tuple[str, list[str]]]:
    """Two hundred tags, each with its lines of time and value, about ten seconds apart."""
    random, size = np.random.default_rng(0), rows // 200
    for tag in ["SP0", *(f"FV{n}" for n in range(9)), *(f"TI{n}" for n in range(190))]:
        ticks = 10_000 * (np.arange(size) + random.uniform(-0.2, 0.2, size))
        times = np.datetime64("2025-01-01") + ticks.astype("timedelta64[ms]")
        values = random.uniform(0, 100, size).round(3).tolist()
        pairs = zip(times.astype(str).tolist(), values, strict=True)
        yield tag, [f"{time},{value}\n" for time, value in pairs]


def write_tag_table(path: Path, rows: int) -> None:
    with path.open("w") as file:
        file.write("tag,time,value\n")
        for tag, lines in series(rows):
            file.writelines(f"{tag},{line}" for line in lines)


def write_tag_files(path: Path, rows: int) -> None:
    path.mkdir()
    for tag, lines in series(rows):
        (path / f"{tag}.csv").write_text("".join(["time,value\n", *lines]))


def measure(command: str, folder: Path) -> tuple[dict[str, Any], str]:
    """The command's JSON, and its time, and the peaks of its private and its resident memory."""
    before, started, peak, resident = cpu_seconds(), time.monotonic(), 0, 0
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
            resident = max([resident, *map(int, re.findall(r"VmHWM:\s+(\d+)", status))])
            time.sleep(0.01)
        answer = json.loads(process.communicate()[0])
    if process.returncode:
        raise SystemExit(answer["error"])
    seconds, cpu = time.monotonic() - started, cpu_seconds() - before
    memory = f"{peak / 1e6:5.0f} MB private, {resident * 1024 / 1e6:5.0f} MB resident"
    times = f"{seconds:6.1f} s ({cpu:5.1f} s of CPU, {answer['seconds']:5.1f} s in the stage)"
    return answer, f"{times} {memory}"


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    writers = {"hdf5": write_hdf5, "parquet": write_parquet}
    plants = {"readings": write_readings, "files": write_files}
    plants |= {"tag-table": write_tag_table, "tag-files": write_tag_files}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--formats", nargs="+", choices=writers | plants, default=list(writers))
    options = parser.parse_args()
    (work := Path(__file__).parent / "work").mkdir(exist_ok=True)
    for name in options.formats:
        for rows in options.rows:
            with tempfile.TemporaryDirectory(dir=work) as temporary:
                folder = Path(temporary)
                (folder / "pipeline.yaml").write_text(PLANT if name in plants else PIPELINE)
                (writers | plants)[name](folder / "log", rows)
                steps = {"ingest": "ingest", "reused": "ingest"}
                steps |= {"pretrain": "pretrain"} if name == "hdf5" else {}
                for step, command in steps.items():
                    answer, figures = measure(command, folder)
                    counted = "rows" if name in plants else "transitions"
                    if command == "ingest" and answer[counted] != rows:
                        raise SystemExit(f"It gave {answer[counted]:,} {counted} of {rows:,}.")
                    print(f"{name:10}{rows:>11,} rows  {step:9}{figures}", flush=True)


if __name__ == "__main__":
    main()
