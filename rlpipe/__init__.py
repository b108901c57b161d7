"""Offline-to-online reinforcement learning: from a controller's logs to a validated policy."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rlpipe.errors import InputError, RlpipeError

if TYPE_CHECKING:
    from pathlib import Path

    import pandas as pd

    from rlpipe.pipeline import RunResult
    from rlpipe.policy.policy import Policy

__all__ = ["InputError", "RlpipeError", "load_policy", "run", "save_log"]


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


def save_log(path: str | os.PathLike[str], steps: "Mapping[str, Any] | pd.DataFrame") -> "Path":
    """Write a DataFrame, or a dict of arrays with a row for each step, as a Parquet log."""
    from rlpipe.data import saving

    return saving.save_log(path, steps)
