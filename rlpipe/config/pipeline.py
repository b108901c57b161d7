"""What a pipeline file holds, whatever its kind of task."""

from typing import Literal

from pydantic import Field

from rlpipe.config.base import Count, Settings, defaults
from rlpipe.config.data import FileSettings
from rlpipe.config.env import WorldSettings
from rlpipe.config.loggers import LoggerSettings
from rlpipe.config.retrain import RetrainSettings
from rlpipe.config.runtime import RuntimeSettings
from rlpipe.config.stage import FinetuneStage, PretrainStage
from rlpipe.config.sweep import SweepSettings
from rlpipe.config.validation import ExportSettings, GateSettings, ValidationSettings
from rlpipe.errors import InputError

KindName = Literal["control", "team", "language"]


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
