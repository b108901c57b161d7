"""The whole pipeline file."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rlpipe.config.algorithms import FinetuneSettings, PretrainSettings
from rlpipe.config.base import Count, Number, Settings, defaults
from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.config.hooks import ValidationRewardSettings
from rlpipe.config.loggers import LoggerSettings
from rlpipe.config.network import NetworkSettings
from rlpipe.config.recipes import RecipeName, with_recipe
from rlpipe.config.retrain import RetrainSettings
from rlpipe.config.runtime import RuntimeSettings
from rlpipe.config.stage import OffPolicySettings
from rlpipe.config.sweep import SweepSettings
from rlpipe.config.validation import ExportSettings, GateSettings, ValidationSettings
from rlpipe.errors import InputError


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
    data: DataSettings | None = None
    """Required, unless `pretrain` is null."""
    recipe: RecipeName = "guarded"
    """A named set of training settings. What the file itself says is laid over them."""
    network: NetworkSettings = defaults()
    pretrain: PretrainSettings | None = defaults()
    """`null` trains online from nothing."""
    finetune: FinetuneSettings | None = defaults()
    """`null` skips the stage."""
    validation: ValidationSettings = defaults()
    gate: GateSettings = defaults()
    export: ExportSettings = defaults()
    loggers: LoggerSettings = defaults()
    runtime: RuntimeSettings = defaults()
    retrain: RetrainSettings = defaults()
    sweep: SweepSettings = defaults()

    @model_validator(mode="before")
    @classmethod
    def _expand_recipe(cls, document: Any) -> Any:
        return with_recipe(document) if isinstance(document, dict) else document

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        env, finetune = self.env, self.finetune
        if self.pretrain is None and not (env and finetune):
            raise ValueError("without pretraining, `env` and `finetune` are needed")
        if self.data is None and self.pretrain is not None:
            raise ValueError("`data` is required, unless `pretrain: null` trains online alone")
        hooks = self.pretrain.hooks if self.pretrain else ()
        if env is None and any(isinstance(hook, ValidationRewardSettings) for hook in hooks):
            raise ValueError("the `validation_reward` hook needs `env`")
        if env and isinstance(finetune, OffPolicySettings) and finetune.background:
            if env.subprocesses is False:
                raise ValueError("`finetune.background` needs `env.subprocesses`")
            if env.real:
                raise ValueError("`finetune.background` would leave a real system's step unwatched")
        if env and finetune and finetune.envs > 1:
            if env.real:
                raise ValueError("`finetune.envs` must be 1, since `env.real` is set")
            if env.subprocesses == "auto":
                object.__setattr__(self, "env", env.model_copy(update={"subprocesses": True}))
        return self

    @property
    def log(self) -> DataSettings:
        """`data`, for what cannot do without it."""
        if self.data is None:
            raise InputError("This pipeline has no `data`, so there is no log to read.")
        return self.data

    @property
    def holdout(self) -> float:
        """The share of the log's episodes that training must not see."""
        return self.validation.holdout if self.env is None else 0.0
