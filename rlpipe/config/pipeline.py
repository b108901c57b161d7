"""The whole pipeline file."""

from typing import Annotated

from pydantic import Field

from rlpipe.config.base import Count, Number, Settings
from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.config.finetune import FinetuneSettings
from rlpipe.config.network import NetworkSettings
from rlpipe.config.pretrain import PretrainSettings
from rlpipe.config.retrain import RetrainSettings
from rlpipe.config.runtime import RuntimeSettings
from rlpipe.config.sweep import SweepSettings
from rlpipe.config.validation import GateSettings, ValidationSettings


class PipelineSettings(Settings):
    """One pipeline: a log, perhaps an environment, and how to train and judge a policy."""

    name: str = Field(pattern=r"^[^\W_][\w.-]{0,99}$")
    """One champion is kept for each name."""
    seed: Count = 0
    """Every random stream of training derives from it."""
    gamma: Annotated[Number, Field(ge=0, lt=1)] = 0.99
    """The discount."""
    store: str = "runs"
    """A folder or an fsspec URL."""
    env: EnvSettings | None = None
    """Without it there is no fine-tuning, and validation estimates returns from the log."""
    data: DataSettings
    network: NetworkSettings = NetworkSettings()
    pretrain: PretrainSettings = PretrainSettings()
    finetune: FinetuneSettings | None = FinetuneSettings()
    """`null` skips the stage."""
    validation: ValidationSettings = ValidationSettings()
    gate: GateSettings = GateSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    retrain: RetrainSettings = RetrainSettings()
    sweep: SweepSettings = SweepSettings()

    @property
    def holdout(self) -> float:
        """The share of the log's episodes that training must not see."""
        return self.validation.holdout if self.env is None else 0.0
