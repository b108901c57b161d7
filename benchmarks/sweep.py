"""How much sooner a sweep ends with two members at once. It needs two idle cores.

python benchmarks/sweep.py [--seeds 4] [--repeats 1]
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from rlpipe.operations.starter import SAMPLE

WORK = Path(__file__).resolve().parent / "work" / "sweep"


def timed(jobs: int, seeds: int) -> tuple[float, list[dict[str, str]]]:
    """The whole command on the sample pipeline, from an empty store, and its members' weights."""
    shutil.rmtree(WORK, ignore_errors=True)
    command = [sys.executable, "-m", "rlpipe", "sweep", str(SAMPLE / "pipeline.yaml"), "--json"]
    command += ["--set", f"store={json.dumps(str(WORK))}", f"--seeds={seeds}", f"--jobs={jobs}"]
    started = time.perf_counter()
    result = json.loads(subprocess.check_output(command))
    return time.perf_counter() - started, [member["weights"] for member in result["members"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    ratios = []
    for _ in range(options.repeats):
        (together, weights), (in_turn, same) = (timed(jobs, options.seeds) for jobs in (2, 1))
        ratios.append(together / in_turn)
        print(
            f"{options.seeds} members: {in_turn:.1f} s in turn, {together:.1f} s two at once, "
            f"{'the same' if weights == same else 'DIFFERENT'} weights"
        )
    print(f"ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
