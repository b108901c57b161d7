"""Does the held-out reward rise at each stage? datasets/language.yaml, from an empty store.

    python benchmarks/language.py [dotted.key=value ...]

It runs twice, without and then with fine-tuning, so that the gate has a champion to compare with.
"""

import shutil
import sys
import time
from pathlib import Path
from statistics import fmean

import rlpipe
from rlpipe.config.load import load_pipeline
from rlpipe.kinds.base import kind_of
from rlpipe.progress import silent

WORK = Path(__file__).resolve().parent / "work" / "language"
EXAMPLE = Path(__file__).resolve().parents[1] / "datasets" / "language.yaml"


def main() -> None:
    shutil.rmtree(WORK, ignore_errors=True)
    overrides, began = [f"store={WORK}", *sys.argv[1:]], time.perf_counter()
    first = rlpipe.run(EXAMPLE, [*overrides, "finetune=null"])
    second = rlpipe.run(EXAMPLE, overrides)
    seconds = time.perf_counter() - began

    rlpipe.make_trainer(EXAMPLE, "pretrain", overrides).save_policy(WORK / "untrained")
    kind = kind_of(load_pipeline(EXAMPLE, overrides))
    evaluator = kind.evaluator(Path(second.ingest.path), "")
    untrained = evaluator.score(WORK / "untrained", "test", None, silent).values
    print(f"the log: {second.ingest.mean_return:.3f}")
    print(f"the model as it comes: {fmean(untrained):.3f} on {len(untrained)} prompts")
    for name, score in second.validate.scores.items():
        print(f"{name}: {score.mean:.3f} ({score.low:.3f} to {score.high:.3f})")
    print(f"curves: {first.pretrain.curve} {second.finetune.curve}")
    print(first.promote.reason, second.promote.reason, sep="\n")
    print(f"{seconds:.0f} s, {second.finetune.runtime['threads']} threads")


if __name__ == "__main__":
    main()
