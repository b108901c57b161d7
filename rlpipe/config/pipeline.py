"""What a pipeline file holds, whatever its kind of task."""

import functools
import importlib
import operator
import os
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, JsonValue

from rlpipe.config.base import Count, NonNegative, PositiveCount, Settings, defaults
from rlpipe.config.data import FileSettings
from rlpipe.config.env import WorldSettings
from rlpipe.config.stage import FinetuneStage, PretrainStage
from rlpipe.config.validation import ExportSettings, GateSettings, ValidationSettings
from rlpipe.errors import InputError

KindName = Literal["control", "team", "language"]
KINDS: tuple[KindName, ...] = get_args(KindName)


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


class RuntimeSettings(Settings):
    """How the work is carried out. Nothing here is part of what identifies a result."""

    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    threads: Literal["auto"] | PositiveCount = "auto"
    """Threads for the networks. `auto` goes by their size and the cores available."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """For hidden layers. `auto` is bfloat16 where it is faster and learns as well."""
    kernel: Literal["auto", "blas", "sparse"] = "auto"
    """What computes networks on a CPU. `auto` is `sparse` with AVX2 and widths in steps of 64."""
    compile: Literal["auto"] | bool = "auto"
    """Use `torch.compile`. `auto` does on a CPU, when `sparse` cannot run and the stage is long."""
    checkpoint_seconds: NonNegative | None = None
    """Between a stage's checkpoints. Unless given, 60, or 5 while collecting on a real system."""
    learners: Annotated[PositiveCount, Field(le=256)] = 1
    """Processes that each take a part of every batch."""

    @property
    def torchrun_rank(self) -> int | None:
        """This process's, if `torchrun` started the learners."""
        launched = self.learners > 1 and "TORCHELASTIC_RUN_ID" in os.environ
        return int(os.environ["RANK"]) if launched else None


class RetrainSettings(Settings):
    """When a scheduled run trains, and what it does about faults."""

    min_new_transitions: Count = 1
    """Train only once this many transitions are new. A changed setting always counts."""
    keep_experience: Count = 0
    """The online experience of this many earlier runs joins the log."""
    retries: Annotated[Count, Field(le=50)] = 2
    """How often `retrain` and the flows try a stage again after a fault that may pass."""
    retry_seconds: NonNegative = 10
    """The wait before the first retry. It doubles each time."""


class SweepSettings(Settings):
    """What `rlpipe sweep` compares: each variant, at each point of the grid, on each seed."""

    seeds: PositiveCount = 3
    """How many seeds, counting up from `seed`."""
    grid: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default_factory=dict)
    """The values to try for each dotted key, as in `{pretrain.algorithm: [iql, cql]}`."""
    variants: dict[str, dict[str, JsonValue] | None] = Field(default_factory=dict)
    """Named groups of settings that belong together. An empty one is the file as it stands."""


class PipelineSettings(Settings):
    """Each kind of task narrows `env`, `data`, `pretrain` and `finetune` to its own sections."""

    name: str = Field(pattern=r"^[^\W_][\w.-]{0,99}$")
    """One champion is kept for each name."""
    kind: KindName = "control"
    """The kind of task. A team and a language model have some sections of their own."""
    seed: Count = 0
    """Every random stream of training derives from it."""
    store: str = "runs"
    """A folder or an fsspec URL."""
    env: WorldSettings | None = None
    data: FileSettings | None = None
    pretrain: PretrainStage | None = None
    finetune: FinetuneStage | None = None
    validation: ValidationSettings = defaults()
    gate: GateSettings = defaults()
    export: ExportSettings = defaults()
    loggers: LoggerSettings = defaults()
    runtime: RuntimeSettings = defaults()
    retrain: RetrainSettings = defaults()
    sweep: SweepSettings = defaults()

    @property
    def log(self) -> FileSettings:
        """`data`, for what cannot do without it."""
        if self.data is None:
            raise InputError("This pipeline has no `data`, so there is no log to read.")
        return self.data

    @property
    def holdout(self) -> float:
        """The share of the log that training must not see."""
        return self.validation.holdout

    @property
    def learns_simulator(self) -> bool:
        return False

    @property
    def finetunes(self) -> bool:
        return self.finetune is not None and (self.env is not None or self.learns_simulator)

    @property
    def real_system(self) -> bool:
        return False


def pipeline_class(kind: KindName) -> type[PipelineSettings]:
    """A kind's module is imported only when a file asks for it."""
    module = importlib.import_module(f"rlpipe.config.{kind}")
    found: type[PipelineSettings] = getattr(module, f"{kind.title()}Pipeline")
    return found


def any_pipeline() -> Any:
    """The union of them all, to ask what a key may hold in some kind of file."""
    return functools.reduce(operator.or_, map(pipeline_class, KINDS))
