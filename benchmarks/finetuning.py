"""Does fine-tuning keep what pretraining learned, and improve on it? On three MuJoCo logs.

    python benchmarks/finetuning.py LOGS                      # the defaults: about 65 core-minutes
    python benchmarks/finetuning.py LOGS --ways sac scratch --seeds 0
    python benchmarks/finetuning.py LOGS --ways cql --tasks halfcheetah
    python benchmarks/finetuning.py LOGS --ways bfloat16      # 2 core-hours where it is emulated
    python benchmarks/finetuning.py LOGS --seeds --plot docs/finetuning.png

LOGS holds halfcheetah.hdf5, hopper.hdf5 and walker2d.hdf5. Finished runs are kept under
benchmarks/work, so several processes can share them, and the table covers all that are there.
"""

import argparse
import csv
import json
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import torch

from rlpipe.config.control import ControlPipeline
from rlpipe.pipeline import run_of
from rlpipe.stages.finetune import finetune
from rlpipe.stages.ingest import ingest
from rlpipe.stages.pretrain import pretrain
from rlpipe.training.compute import kernels
from rlpipe.training.compute.machine import cpu_traits

WORK = Path(__file__).resolve().parent / "work" / "finetuning"
TASKS = {"halfcheetah": "HalfCheetah-v5", "hopper": "Hopper-v5", "walker2d": "Walker2d-v5"}
WAYS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("rlpipe's default", {}),
    "sac": ("plain SAC from the same start", {"recipe": "sac"}),
    "scratch": (
        "SAC from nothing",
        {"recipe": "sac", "pretrain": None, "finetune": {"offline_fraction": 0}},
    ),
    "cql": (
        "CQL at width 64, then the default",
        {"pretrain": {"algorithm": "cql", "eval_interval": 0}, "network": {"hidden": [64, 64]}},
    ),
    # A store of its own, since the precision is no part of what identifies a result.
    "bfloat16": (
        "the default in bfloat16",
        {"runtime": {"precision": "bfloat16"}, "store": str(WORK / "store-bfloat16")},
    ),
}
LINES: dict[str, dict[str, Any]] = {
    "default": {"color": "#1769aa", "lw": 2.5},
    "bfloat16": {"color": "#1769aa", "ls": "--"},
    "sac": {"color": "#d9730d"},
    "scratch": {"color": "#999999"},
}


def emulated_bfloat16(*operands: torch.Tensor) -> torch.Tensor:
    """What a processor with bfloat16 computes: rounded operands, float32 sums, a rounded result.

    Gradients are rounded at the same places. Without such a processor, torch's own product
    takes 30 times as long.
    """
    return torch.baddbmm(*(operand.bfloat16().float() for operand in operands)).bfloat16()


def measure(logs: Path, task: str, way: str, seed: int) -> None:
    document = {
        "name": task,
        "seed": seed,
        "store": str(WORK / "store"),
        "env": TASKS[task],
        "data": {"path": str(logs.resolve() / f"{task}.hdf5")},
        "pretrain": {"eval_interval": 0},
        **WAYS[way][1],
    }
    document["finetune"] = {"eval_interval": 1000, **document.get("finetune", {})}
    run = run_of(ControlPipeline.model_validate(document))
    log = ingest(run)
    start = pretrain(run, log.artifact).checkpoint if run.settings.pretrain else None
    tuned = finetune(run, log.artifact, start)
    with (Path(tuned.path) / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["name"] == "collected_return"]
    collected = float(np.mean([float(row["value"]) for row in rows]))
    result = {"log": log.mean_return, "curve": tuned.curve, "collected": collected}
    (WORK / f"{task}-{way}-{seed}.json").write_text(json.dumps(result))


def averaged(task: str, way: str) -> dict[str, Any] | None:
    runs = [json.loads(file.read_text()) for file in WORK.glob(f"{task}-{way}-*.json")]
    if not runs:
        return None
    return {"seeds": len(runs)} | {key: np.mean([run[key] for run in runs], 0) for key in runs[0]}


def print_table() -> None:
    print("| task | way | seeds | log | start | worst point | last point | collected |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for task, env in TASKS.items():
        for way, (label, _) in WAYS.items():
            if mean := averaged(task, way):
                curve = mean["curve"][:, 1]
                figures = [mean["log"], curve[0], curve.min(), curve[-1], mean["collected"]]
                cells = [env, label, str(mean["seeds"]), *(f"{x:,.0f}" for x in figures)]
                print(f"| {' | '.join(cells)} |")


def plot(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.3), layout="constrained")
    legend = {}
    for axes, (task, env) in zip(figure.subplots(1, 3), TASKS.items(), strict=True):
        for way, line in LINES.items():
            if mean := averaged(task, way):
                (legend[WAYS[way][0]],) = axes.plot(*mean["curve"].T, **{"lw": 1.3} | line)
                legend["the log"] = axes.axhline(mean["log"], color="black", ls=":", lw=1)
        axes.set(title=env, xlabel="frames of fine-tuning", xticks=range(0, 20_001, 5_000))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("return")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["default"])
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    if not {"avx512_bf16", "amx_bf16"} & cpu_traits():
        kernels._bfloat16 = emulated_bfloat16
    for seed in args.seeds:
        for task in args.tasks:
            for way in args.ways:
                measure(args.logs, task, way, seed)
    print_table()
    if args.plot:
        plot(args.plot)


if __name__ == "__main__":
    main()
