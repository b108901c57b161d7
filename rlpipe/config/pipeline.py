"""What a pipeline file holds, whatever its kind of task."""

import functools
import importlib
import operator
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, JsonValue

from rlpipe.config.base import Count, NonNegative, PositiveCount, Settings, defaults
from rlpipe.config.data import FileSettings
from rlpipe.config.env import WorldSettings
from rlpipe.config.loggers import LoggerSettings
from rlpipe.config.runtime import RuntimeSettings
from rlpipe.config.stage import FinetuneStage, PretrainStage
from rlpipe.config.validation import ExportSettings, GateSettings, ValidationSettings
from rlpipe.errors import InputError

KindName = Literal["control", "team", "language"]
KINDS: tuple[KindName, ...] = get_args(KindName)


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
