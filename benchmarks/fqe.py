"""How well each estimator ranks a dozen policies, against their true returns.

python benchmarks/fqe.py LOG ENV
python benchmarks/fqe.py heater

One estimator is chosen without the true returns: the one in which a copy of the logging controller
comes nearest to the log's own return, or FQE if none comes within half of it. Policies and
estimates are kept under benchmarks/work/fqe.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import plants
import yaml
from plant_models import PLANTS, Case, cost, record
from scipy.stats import spearmanr

from rlpipe.config.load import load_pipeline
from rlpipe.progress import silent
from rlpipe.stages.base import PolicyRef, Run
from rlpipe.stages.contest import Contest
from rlpipe.stages.ingest import ingest
from rlpipe.stages.pretrain import pretrain
from rlpipe.stages.validate import validate
from rlpipe.store.artifact import Artifact
from rlpipe.store.documents import digest_of
from rlpipe.store.store import open_store

WORK = Path(__file__).parent / "work" / "fqe"
POLICIES = [(name, steps) for name in ("iql", "bc") for steps in (50, 200, 500, 1000, 2000, 4000)]
ESTIMATORS = ("fqe", "dynamics", "simulator")
HEATER = PLANTS["heater"]
Policies = dict[str, PolicyRef]


def write_pipeline(log: Path, env: str | None) -> Path:
    folder = WORK / log.stem
    folder.mkdir(parents=True, exist_ok=True)
    document: dict[str, Any] = {"data": {"path": str(log.absolute())}}
    if env is None:
        (table,) = record(HEATER, [(Case(), 0)])
        document = json.loads(plants.write_pipeline(folder, HEATER, table, 0).read_text())
        document["data"]["episode_length"] = 500  # The other estimators hold out whole episodes.
    document |= {"name": "fqe", "network": {"hidden": [64, 64]}, "validation": {"episodes": 30}}
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document))
    return folder / "pipeline.yaml"


def run_of(file: Path, *overrides: str) -> Run:
    return Run(load_pipeline(file, overrides), open_store(str(WORK / "runs")))


def true_return(file: Path, env: str | None, dataset: Artifact, policy: PolicyRef) -> float:
    if env is None:
        controller = plants.learned_controller(HEATER, str(policy.path))
        return -cost(HEATER, Case(), controller, plants.COPIES)
    played = validate(run_of(file, f"env={env}"), dataset, {"pretrained": policy}, purpose="sweep")
    return played.scores["pretrained"].mean


def estimates(file: Path, name: str, dataset: Artifact, policies: Policies) -> list[list[float]]:
    """Each policy's estimate, whether it is trusted, and the gap of the log's copy, if any."""
    needed = ["simulator={}"] if name == "simulator" else []
    contest = Contest(
        run_of(file, f"validation.estimator={name}", *needed), dataset, policies, "sweep"
    )
    kept = file.parent / f"{name}-{digest_of([contest.protocol, contest.contents])[:12]}.json"
    if not kept.exists():
        evaluator = contest.evaluator()
        samples = (evaluator.score(each.path, "test", None, silent) for each in policies.values())
        rows = [
            [fmean(each.values), not each.doubts, each.diagnostics.get("clone_gap", np.nan)]
            for each in samples
        ]
        kept.write_text(json.dumps(rows))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("env", nargs="?")
    parser.add_argument("--estimators", nargs="+", default=ESTIMATORS)
    arguments = parser.parse_args()
    if (arguments.env is None) != (str(arguments.log) == "heater"):
        parser.error("give LOG and ENV, or `heater`")
    file = write_pipeline(arguments.log, arguments.env)
    dataset, policies = ingest(run_of(file)).artifact, {}
    for algorithm, steps in POLICIES:
        run = run_of(file, f"pretrain={{algorithm: {algorithm}, steps: {steps}}}")
        policies[f"{algorithm} {steps}"] = pretrain(run, dataset).checkpoint
    returns = np.array([true_return(file, arguments.env, dataset, p) for p in policies.values()])

    print(f"returns: {np.round(returns, 2).tolist()}\n")
    print("| estimator | the copy's gap | trusted | ρ | regret@1 | regret@3 |\n" + "|---" * 6 + "|")
    gaps = {"fqe": 0.5}
    for name in arguments.estimators:
        means, trusted, gap = np.array(estimates(file, name, dataset, policies)).T
        ranked = returns[np.argsort(-means)]
        gaps |= {name: abs(gap[0])} if np.isfinite(gap[0]) else {}
        print(
            f"| {name} | {gap[0]:+.0%} | {trusted.sum():.0f} | "
            f"{spearmanr(returns, means)[0]:.2f} | {returns.max() - ranked[0]:.3g} | "
            f"{returns.max() - ranked[:3].max():.3g} |",
            flush=True,
        )
    print(f"\nchosen: {min(gaps, key=gaps.__getitem__)}")


if __name__ == "__main__":
    main()
