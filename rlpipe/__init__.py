"""Offline-to-online reinforcement learning: from a controller's logs to a validated policy."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlpipe.errors import InputError, RlpipeError

if TYPE_CHECKING:
    from pathlib import Path

    from rlpipe.pipeline import RunResult
    from rlpipe.policy.policy import Policy

__all__ = ["InputError", "RlpipeError", "load_policy", "run"]


def run(pipeline: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "RunResult":
    """Run every stage of a pipeline file in this process, reusing what the store already has.

    `overrides` are `dotted.key=value` strings, as for `--set`. The result has the attributes
    `ingest`, `pretrain`, `finetune`, `validate`, `promote` and `report`, as in `rlpipe run --json`.
    """
    from rlpipe.config.load import load_pipeline
    from rlpipe.operations.run import run_pipeline
    from rlpipe.pipeline import run_of

    return run_pipeline(run_of(load_pipeline(pipeline, overrides)))


def load_policy(path: "str | Path", device: str = "cpu") -> "Policy":
    """Any stage's policy. Call it with a raw observation, or a batch, to get the action."""
    if path is None:
        raise InputError("There is no policy to load. `promote.policy` is None with no champion.")

    from rlpipe.policy import policy

    return policy.load_policy(path, device)
