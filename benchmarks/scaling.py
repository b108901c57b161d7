"""How training's cost grows: with the log, with the updates, and with copies of a slow simulator.

python benchmarks/scaling.py
"""

import statistics
import tempfile
import time
from pathlib import Path

from random_task import PLAIN_SAC, ms_per_update, random_dataset, random_trainer

from rlpipe.data.dataset import Dataset
from rlpipe.stages.learn import Checkpointer
from rlpipe.store.artifact import Recipe
from rlpipe.store.store import Workspace, open_store

WORK = Path(__file__).parent / "work"


def private_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def with_the_log(small: Dataset, large: Dataset) -> None:
    times: dict[Dataset, list[float]] = {small: [], large: []}
    for dataset in (small, large) * 3:  # in turns, so that the machine's moods hit both alike
        with random_trainer(dataset, "iql", 64) as trainer:
            times[dataset].append(ms_per_update(trainer))
    for dataset, measured in times.items():
        print(f"IQL 64 on {len(dataset.table):,} rows: {statistics.median(measured):.2f} ms")


def with_the_updates(dataset: Dataset) -> None:
    def note() -> None:
        if trainer.collected_frames in (2_000, 20_000):
            print(f"After {trainer.collected_frames:,} updates: {private_megabytes():.1f} MB")

    with random_trainer(dataset, "iql", 64) as trainer:
        trainer.register_op("post_steps", note)
        trainer.train()


def with_the_copies(dataset: Dataset, copies: int) -> None:
    ticks, stamps = 200, []
    section = {"envs": copies, "frames": ticks * copies, "learning_starts": ticks * copies}
    with random_trainer(dataset, "sac", 256, step_seconds=0.02, **section) as trainer:
        trainer.register_op("post_steps", lambda: stamps.append(time.perf_counter()))
        trainer.train()
    rate = (ticks - 1) * copies / (stamps[-1] - stamps[0])
    print(f"{copies} copies at 20 ms a step: {rate:.0f} frames a second")


def a_checkpoint(dataset: Dataset, workspace: Workspace) -> dict[str, object]:
    """Each save has 5,000 new frames, about a minute's worth, and ever more old ones."""
    section = PLAIN_SAC | {"frames": 50_000, "updates_per_frame": 0.001}

    def save() -> None:
        if trainer.collected_frames % 5_000 == 0:
            began = time.perf_counter()
            checkpointer.save()
            took = 1000 * (time.perf_counter() - began)
            print(f"Checkpoint of SAC 256 at {trainer.collected_frames:,} frames: {took:.0f} ms")

    with random_trainer(dataset, "sac", 256, **section) as trainer:
        checkpointer = Checkpointer(trainer, workspace.checkpoints, seconds=60)
        trainer.register_op("post_steps", save)
        trainer.train()
    return {}


def main() -> None:
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        small = random_dataset(Path(name, "small"), 100_000)
        with_the_log(small, random_dataset(Path(name, "large"), 10_000_000))
        with_the_updates(small)
        for copies in (1, 8):
            with_the_copies(small, copies)
        store = open_store(str(Path(name, "store")))
        store.build(Recipe("finetune", {}), lambda workspace: a_checkpoint(small, workspace))


if __name__ == "__main__":
    main()
