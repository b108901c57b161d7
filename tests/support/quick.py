"""The toy task for tests of mechanics, in which it does not matter how good the policy gets."""

from support.toy import tiny_pipeline
from support.training import Toy

# A width of 64 gets the sparse kernel and the tape, whose updates cost a quarter of the others'.
QUICK = {
    "network": {"hidden": [64]},
    "pretrain": {"steps": 20, "eval_interval": 0},
    "finetune": {"eval_interval": 0},
}


def quick(sections):
    """`sections`, laid over the quick settings."""
    given = {name: sections.get(name, {}) for name in QUICK}
    return sections | {n: None if s is None else QUICK[n] | s for n, s in given.items()}


def quick_pipeline(folder, **sections):
    return tiny_pipeline(folder, **quick(sections))


class Quick(Toy):
    def __init__(self, folder, progress=None, pipeline=tiny_pipeline, **sections):
        super().__init__(folder, progress, pipeline, **quick(sections))
