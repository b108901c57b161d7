"""What the store's promises cost: checking a reused artifact, and saving a checkpoint."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rlpipe.store.artifact import Recipe
from rlpipe.store.checkpoints import Checkpoints
from rlpipe.store.store import Workspace, open_store

WORK = Path(__file__).resolve().parent / "work" / "store"
MB = 10**6


def milliseconds(action: Callable[[], object]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    return 1000 * (time.perf_counter() - wall), 1000 * (time.process_time() - cpu)


def report(what: str, times: list[tuple[float, float]]) -> None:
    wall, cpu = map(statistics.median, zip(*times, strict=True))
    print(f"{what}: median {wall:.1f} ms, {cpu:.1f} ms of CPU")


def make_dataset(workspace: Workspace) -> dict[str, Any]:
    (workspace.out / "table").write_bytes(os.urandom(200 * MB))
    return {}


def main() -> None:
    shutil.rmtree(WORK, ignore_errors=True)
    store, recipe = open_store(str(WORK)), Recipe("ingest", {})
    store.build(recipe, make_dataset)
    report("Checking 200 MB", [milliseconds(partial(store.find, recipe)) for _ in range(5)])

    checkpoints = Checkpoints(store, "checkpoints")
    state, frames = os.urandom(4 * MB), os.urandom(MB)
    saves = [milliseconds(partial(checkpoints.save, step, state, frames)) for step in range(500)]
    report("Saving 4 MB of state and 1 MB of frames, the first 50 times", saves[:50])
    report("The same with 450 to 500 MB of frames already saved", saves[-50:])
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
