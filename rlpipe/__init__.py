"""Offline-to-online reinforcement learning: from a controller's logs to a validated policy."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from rlpipe import telemetry
from rlpipe.errors import InputError, RlpipeError

if TYPE_CHECKING:
    from pathlib import Path

    import pandas as pd

    from rlpipe.pipeline import RunResult
    from rlpipe.policy.bodies import Factory
    from rlpipe.policy.controller import LiveController
    from rlpipe.training.trainer import Trainer

__all__ = [
    "InputError",
    "RlpipeError",
    "load_controller",
    "load_policy",
    "make_trainer",
    "run",
    "save_log",
]

telemetry.turn_off()


def run(
    pipeline: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    until: str | None = None,
) -> "RunResult":
    """Run a pipeline file or dict in this process, reusing what the store already has.

    `overrides` are `dotted.key=value` strings, as for `--set`. The result has the attributes
    of `rlpipe run --json`: one for each stage, and `report`. With `until`, it stops after that
    stage and judges nothing.
    """
    from rlpipe.config.load import load_pipeline
    from rlpipe.operations.learner import join_torchrun
    from rlpipe.operations.run import run_pipeline
    from rlpipe.pipeline import run_of

    opened = run_of(load_pipeline(pipeline, overrides))
    join_torchrun(opened)
    return run_pipeline(opened, until or "promote")


def load_policy(
    path: "str | Path", device: str = "cpu", *, factory: "Factory | None" = None
) -> Any:
    """Any stage's policy. Call it with a raw observation, or a batch, to get the action.

    A team's takes and gives a dict by agent, and a language model's text.
    A policy that was trained with `network.factory` needs that function as `factory`.
    """
    from rlpipe.kinds.base import kind_named
    from rlpipe.policy.header import Label, checkpoint_file, read_header

    file = checkpoint_file(_given(path))
    return kind_named(read_header(file, Label).kind).load_policy(file, device, factory)


def load_controller(path: "str | Path", *, factory: "Factory | None" = None) -> "LiveController":
    """Any stage's policy with its history, limits and fallbacks. Call its `step` with readings."""
    from rlpipe.policy import controller, policy

    return controller.LiveController(policy.load_policy(_given(path), factory=factory))


def _given(path: "str | Path | None") -> "str | Path":
    if path is None:
        raise InputError("There is no policy to load. `promote.policy` is None with no champion.")
    return path


def make_trainer(
    pipeline: str | os.PathLike[str],
    stage: Literal["pretrain", "finetune"] = "pretrain",
    overrides: Sequence[str] = (),
    *,
    start: "str | Path | None" = None,
) -> "Trainer":
    """One stage's TorchRL `Trainer`, with its hooks and loggers. Only the ingested log is stored.

    Its networks come from the checkpoint `start`, else from `finetune.from`, else they are new.
    Call `train()`, and then `save_policy(path)`.
    """
    from rlpipe.config.load import load_pipeline
    from rlpipe.operations import single
    from rlpipe.pipeline import run_of

    return single.make_trainer(run_of(load_pipeline(pipeline, overrides)), stage, start)


def save_log(path: str | os.PathLike[str], steps: "Mapping[str, Any] | pd.DataFrame") -> "Path":
    """Write a DataFrame, or a dict of arrays with a row for each step, as a Parquet log."""
    from rlpipe.data import saving

    return saving.save_log(path, steps)
