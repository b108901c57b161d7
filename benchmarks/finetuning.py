"""The table in docs/handoff.md: what pretraining reaches, and what fine-tuning adds.

    python benchmarks/finetuning.py LOGS                     # about three core-hours
    python benchmarks/finetuning.py LOGS --cases hopper --seeds 0 --set recipe=sac

LOGS holds what record.py writes, and perhaps Minari's `D4RL/door/human-v2` as `door`, and d3rlpy's
random logs as `pendulum.h5` and `cartpole.h5`. A case without its log is passed over. Finished runs
are kept under benchmarks/work, so several processes can share the seeds.
"""

import argparse
import csv
import json
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import yaml

from rlpipe import load_policy
from rlpipe.config.load import load_pipeline
from rlpipe.envs.rollout import run_episodes
from rlpipe.pipeline import run_of
from rlpipe.policy.network_controller import NetworkController
from rlpipe.stages.finetune import finetune
from rlpipe.stages.ingest import ingest
from rlpipe.stages.pretrain import pretrain
from rlpipe.store.documents import digest_of

WORK = Path(__file__).resolve().parent / "work" / "finetuning"
EPISODES = range(1_000_001, 1_000_201, 2)
ROBOTS = {"halfcheetah": "HalfCheetah-v5", "hopper": "Hopper-v5", "walker2d": "Walker2d-v5"}
REFERENCES = {
    "HalfCheetah-v5": (-280.2, 12135.0),
    "Hopper-v5": (-20.3, 3234.3),
    "Walker2d-v5": (1.6, 4592.3),
}
"""D4RL's returns of a random and an expert policy."""
REBRAC = ["recipe=rebrac"]
SHORT = ["pretrain.steps=10000", "finetune.frames=6000"]
# name: the environment, the log, and what differs from the defaults
CASES = {
    **{
        name + kind: (env, f"{name}{kind}.hdf5", REBRAC + more)
        for kind, more in {
            "": [],
            "-mixed": [],
            "-million": ["pretrain.steps=60000", "finetune=null"],
        }.items()
        for name, env in ROBOTS.items()
    },
    "door": ("AdroitHandDoor-v1", "door", REBRAC),
    "pendulum": ("Pendulum-v1", "pendulum.h5", REBRAC + SHORT),
    "cartpole": ("CartPole-v1", "cartpole.h5", ["network.hidden=[64, 64]", SHORT[0]]),
}


def measure(case: str, log: Path, seed: int, overrides: list[str]) -> dict[str, Any]:
    env, _, own = CASES[case]
    document = {"name": case, "seed": seed, "env": env, "data": {"path": str(log.resolve())}}
    (file := WORK / f"{case}-{seed}.yaml").write_text(yaml.safe_dump(document))
    no_curves = ["pretrain.eval_interval=0", "finetune.eval_interval=0"]
    run = run_of(load_pipeline(file, [*no_curves, *own, *overrides]))

    def score(policy: str) -> float:
        loaded = load_policy(policy)
        played = run_episodes(NetworkController(loaded), loaded.spaces, run.settings.env, EPISODES)
        return float(np.mean([episode.total for episode in played]))

    dataset = ingest(run)
    start = pretrain(run, dataset.artifact)
    result = {"log": dataset.mean_return, "start": score(start.policy)}
    if run.settings.finetune:
        tuned = finetune(run, dataset.artifact, start.checkpoint)
        with (Path(tuned.path) / "metrics.csv").open() as metrics:
            rows = [row for row in csv.DictReader(metrics) if row["name"] == "collected_return"]
        collected = float(np.mean([float(row["value"]) for row in rows]))
        result |= {"end": score(tuned.policy), "collected": collected}
    return result


def cells(case: str, runs: list[dict[str, Any]]) -> list[str]:
    def each(key: str) -> str:
        return " / ".join(f"{run[key]:,.0f}" for run in runs)

    mean = {key: np.mean([run[key] for run in runs]) for key in runs[0]}
    low, high = REFERENCES.get(CASES[case][0], (0, 0))
    score = f"{100 * (mean['start'] - low) / (high - low):.1f}" if high else ""
    row = [case, f"{mean['log']:,.0f}", each("start"), score]
    if "end" not in mean:
        return [*row, "", "", ""]
    gain = (mean["end"] - mean["start"]) / abs(mean["start"])
    return [*row, each("end"), f"{gain:+.0%}", f"{mean['collected']:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--set", nargs="+", default=[], help="further settings, as key=value")
    args = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    print("| log | its return | start | its score | end | mean gain | collected |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in args.cases:
        if not (log := args.logs / CASES[case][1]).exists():
            continue
        runs = []
        for seed in args.seeds:
            kept = WORK / f"{case}-{seed}-{digest_of(args.set)[:8]}.json"
            if not kept.exists():
                kept.write_text(json.dumps(measure(case, log, seed, args.set)))
            runs.append(json.loads(kept.read_text()))
        print(f"| {' | '.join(cells(case, runs))} |", flush=True)


if __name__ == "__main__":
    main()
