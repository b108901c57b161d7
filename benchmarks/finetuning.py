"""The tables in docs/handoff.md: what pretraining reaches, and what fine-tuning adds.

    python benchmarks/finetuning.py LOGS --cases medium      # or held-out, others, tuning
    python benchmarks/finetuning.py LOGS --cases hopper --seeds 0 --set recipe=guarded

LOGS holds what record.py writes, and perhaps Minari's `D4RL/door/human-v2` as `door`, and d3rlpy's
random Pendulum log as `pendulum.h5`. A case without its log is passed over. Finished runs are kept
under benchmarks/work, so several processes can share the seeds.
"""

import argparse
import csv
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import record
import yaml

from rlpipe import load_policy
from rlpipe.allocator import claim_process
from rlpipe.config.load import load_pipeline
from rlpipe.control import run_loop
from rlpipe.envs.pool import EnvPool
from rlpipe.envs.rollout import Episodes
from rlpipe.pipeline import run_of
from rlpipe.policy.header import acting_digest
from rlpipe.policy.network_controller import NetworkController
from rlpipe.stages.base import Run
from rlpipe.stages.finetune import finetune
from rlpipe.stages.ingest import ingest
from rlpipe.stages.pretrain import pretrain
from rlpipe.store.documents import digest_of

WORK = Path(__file__).resolve().parent / "work" / "finetuning"
IQL = ["recipe=guarded", "pretrain.eval_interval=0"]


class Case(NamedTuple):
    env: str
    log: str
    settings: tuple[str, ...] = ()
    episodes: int = 20
    """For each score."""
    success: str | None = None
    """The key of `info` that says so, at an episode's end."""


CASES = {name: Case(log.env, f"{name}.hdf5") for name, log in record.LOGS.items()} | {
    "door": Case("AdroitHandDoor-v1", "door", ("finetune.frames=100000",), 100, "success"),
    "fetch-reach": Case("FetchReach-v4", "fetch-reach.hdf5", (), 100, "is_success"),
    "pendulum": Case("Pendulum-v1", "pendulum.h5", ("finetune.frames=6000",), 100),
}
GROUPS = {
    "medium": record.MEDIUM,
    "tuning": record.TUNING,
    "held-out": record.HELD_OUT,
    "others": [*record.OTHER_TASKS, "door", "pendulum"],
}


def score(run: Run, policy: str, case: Case) -> dict[str, float]:
    loaded, keys = load_policy(policy), [case.success] if case.success else []
    pool = EnvPool(run.settings.env, loaded.spaces.observation, keys)
    played = Episodes(pool, loaded.spaces, range(1_000_001, 1_000_001 + 2 * case.episodes, 2))
    run_loop(NetworkController(loaded), played)
    pool.close()
    found = {"return": np.mean([each.total for each in played.results])}
    if case.success:
        found["success"] = np.mean([each.info[case.success] for each in played.results])
    return found


def measure(name: str, logs: Path, seed: int, overrides: list[str]) -> dict[str, Any]:
    case = CASES[name]
    path = str((logs / case.log).resolve())
    document = {"name": name, "seed": seed, "env": case.env, "data": {"path": path}}
    (file := WORK / f"{name}-{seed}.yaml").write_text(yaml.safe_dump(document))
    run = run_of(load_pipeline(file, [*case.settings, *overrides]))
    dataset = ingest(run)
    start = pretrain(run, dataset.artifact)
    result = {"log": dataset.mean_return, "start": score(run, start.policy, case)}
    result |= {"start curve": start.curve, "seconds": [start.seconds]}
    if run.settings.finetune:
        tuned = finetune(run, dataset.artifact, start.checkpoint)
        with (Path(tuned.path) / "metrics.csv").open() as metrics:
            rows = [row for row in csv.DictReader(metrics) if row["name"] == "collected_return"]
        gave_back = acting_digest(Path(tuned.policy)) == acting_digest(Path(start.policy))
        result["seconds"].append(tuned.seconds)
        result |= {
            "end": result["start"] if gave_back else score(run, tuned.policy, case),
            "gave back": gave_back,
            "collected": [float(row["value"]) for row in rows],
            "curve": tuned.curve,
        }
    return result


def measured(name: str, logs: Path, seed: int, overrides: list[str]) -> dict[str, Any]:
    kept = WORK / f"{name}-{seed}-{digest_of(overrides)[:8]}.json"
    if not kept.exists():
        kept.write_text(json.dumps(measure(name, logs, seed, overrides)))
    return json.loads(kept.read_text())


def cells(runs: list[dict[str, Any]]) -> list[str]:
    def scores(key: str) -> str:
        shown = "{success:.0%}" if "success" in runs[0][key] else "{return:,.0f}"
        return " / ".join(shown.format_map(run[key]) for run in runs)

    row = [f"{runs[0]['log']:,.0f}", scores("start")]
    if "end" not in runs[0]:
        return row
    start = np.mean([run["start"]["return"] for run in runs])
    collected = np.mean([np.mean(run["collected"]) for run in runs])
    curves = [[point for _, point in run["curve"]] for run in runs if run["curve"]]
    worst = min((min(curve) / curve[0] for curve in curves if curve[0] > 0), default=np.nan)
    shares = [f"{collected / start:.0%}", f"{worst:.2f}"] if start > 0 else ["", ""]
    return [*row, scores("end"), *shares, str(sum(run["gave back"] for run in runs))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", type=Path)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *GROUPS], default=["medium"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[31, 32, 33])
    parser.add_argument("--set", nargs="+", default=[], help="further settings, as key=value")
    parser.add_argument("--iql", action="store_true", help="also pretrain with plain IQL")
    args = parser.parse_args()
    claim_process()
    WORK.mkdir(parents=True, exist_ok=True)
    print("| log | its return | start | end | collected | worst point | gave back | IQL | ratio |")
    for name in [name for each in args.cases for name in GROUPS.get(each, [each])]:
        if not (args.logs / CASES[name].log).exists():
            continue
        runs = [measured(name, args.logs, seed, args.set) for seed in args.seeds]
        row = [name, *cells(runs)]
        if args.iql:
            plain = [measured(name, args.logs, s, [*IQL, "finetune=null"]) for s in args.seeds]
            ours, theirs = (sum(run["start"]["return"] for run in each) for each in (runs, plain))
            row += [cells(plain)[1], f"{ours / theirs:.2f}"]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
