"""The `loggers` section."""

from typing import Literal

from rlpipe.config.base import Settings


class TensorBoardSettings(Settings):
    """Needs the `tensorboard` extra."""

    folder: str = "tracking/tensorboard"
    """Each stage writes its events into a folder below this one."""


class MLflowSettings(Settings):
    """Needs the `mlflow` extra."""

    uri: str | None = None
    """A tracking server or a database. Unless given, the SQLite file `mlflow.db` in `folder`."""
    folder: str = "tracking/mlflow"
    """Where that file lies."""
    experiment: str | None = None
    """The pipeline's name unless given."""


class WandbSettings(Settings):
    """Needs the `wandb` extra."""

    mode: Literal["offline", "online"] = "offline"
    """`offline` only writes files, which `wandb sync` can send later."""
    folder: str = "tracking"
    """Weights & Biases keeps its files in `wandb/` below this folder."""
    project: str | None = None
    """The pipeline's name unless given."""


class LoggerSettings(Settings):
    """Where metrics go besides `metrics.csv`. `{}` turns one on. No part of a result's identity."""

    tensorboard: TensorBoardSettings | None = None
    mlflow: MLflowSettings | None = None
    wandb: WandbSettings | None = None
