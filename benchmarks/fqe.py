"""How well fitted Q evaluation ranks a dozen policies, against their returns in the simulator.

python benchmarks/fqe.py LOG ENV
"""

import argparse
from pathlib import Path

import numpy as np
import yaml
from scipy.stats import spearmanr

from rlpipe.config.load import load_pipeline
from rlpipe.stages.base import Run
from rlpipe.stages.ingest import ingest
from rlpipe.stages.pretrain import pretrain
from rlpipe.stages.validate import validate
from rlpipe.store.store import open_store

WORK = Path(__file__).parent / "work" / "fqe"
POLICIES = [(name, steps) for name in ("iql", "bc") for steps in (50, 200, 500, 1000, 2000, 4000)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("env")
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    file = WORK / f"{arguments.log.stem}.yaml"
    document = {
        "name": "fqe",
        "data": {"path": str(arguments.log.absolute())},
        "network": {"hidden": [64, 64]},
        "validation": {"episodes": 30},
    }
    file.write_text(yaml.safe_dump(document))

    def run(*overrides: str) -> Run:
        return Run(load_pipeline(file, overrides), open_store(str(WORK / "runs")))

    dataset = ingest(run()).artifact
    rows = []
    print("| policy | return | estimate | trusted | diagnostics |\n|---|---|---|---|---|")
    for algorithm, steps in POLICIES:
        trained = pretrain(run(f"pretrain={{algorithm: {algorithm}, steps: {steps}}}"), dataset)
        candidates = {"pretrained": trained.checkpoint}
        played = validate(run(f"env={arguments.env}"), dataset, candidates, purpose="sweep")
        fitted = validate(run(), dataset, candidates, purpose="sweep")
        true, estimate = (each.scores["pretrained"].mean for each in (played, fitted))
        rows.append((true, estimate, not fitted.doubts))
        figures = {key: round(value, 3) for key, value in fitted.diagnostics["pretrained"].items()}
        print(
            f"| {algorithm} {steps} | {true:.0f} | {estimate:.1f} | {rows[-1][2]} | {figures} |",
            flush=True,
        )

    returns, estimates, trusted = map(np.array, zip(*rows, strict=True))
    print(f"\nreturns from {returns.min():.0f} to {returns.max():.0f}")
    for label, chosen in (("all", np.ones_like(trusted)), ("trusted", trusted)):
        if chosen.sum() > 1:
            ranked = returns[chosen][np.argsort(-estimates[chosen])]
            print(
                f"{label} {chosen.sum()}: "
                f"rank correlation {spearmanr(returns[chosen], estimates[chosen])[0]:.2f}, "
                f"regret@1 {returns.max() - ranked[0]:.0f}, "
                f"regret@3 {returns.max() - ranked[:3].max():.0f}"
            )


if __name__ == "__main__":
    main()
