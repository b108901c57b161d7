"""The pipeline file for control, and what a team's shares with it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rlpipe.config.algorithms import FinetuneSettings, PretrainSettings
from rlpipe.config.base import CodeName, Number, PositiveCount, Settings, defaults
from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.config.hooks import ValidationRewardSettings
from rlpipe.config.limits import LimitSettings
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.config.recipes import RecipeName, with_recipe
from rlpipe.config.service import ServiceSettings
from rlpipe.config.simulator import SimulatorSettings
from rlpipe.config.stage import OfflineSettings, OffPolicySettings, OnlineSettings
from rlpipe.plugins import import_named


class NetworkSettings(Settings):
    """The shape of the actor and the critics, which every stage shares."""

    hidden: tuple[PositiveCount, ...] = Field(default=(256, 256), min_length=1)
    """The width of each hidden layer."""
    critics: PositiveCount = 2
    """How many Q networks are trained side by side."""
    layer_norm: bool = True
    """Normalise the critics' hidden layers, which bounds their values away from the data."""
    factory: CodeName | None = None
    """`module:function`, called as `(role, inputs, outputs)` for each network in place of ours."""


class ImageSettings(Settings):
    """For observations that have images."""

    size: Annotated[PositiveCount, Field(le=256)] | None = 32
    """A longer side is shrunk to this many pixels, and the other in proportion. `null`: none is."""
    shift: Annotated[Number, Field(ge=0, le=0.25)] = 0.0625
    """Training moves each image at random by up to this share of its side, in whole pixels."""


class ImitationSettings(Settings):
    """How a function or an ONNX file in `finetune.from` is copied into a network."""

    episodes: PositiveCount = 30
    """Episodes of that policy, and then of the network in each of three rounds."""
    steps: PositiveCount = 10_000
    """Updates in all."""


class EpisodicPipeline(PipelineSettings):
    """For tasks that are played step by step."""

    env: EnvSettings | None = None
    """Without it, returns are estimated from the log, and fine-tuning needs `simulator`."""
    data: DataSettings | None = None
    """Required, unless `pretrain` is null or `finetune.from` names a policy."""
    pretrain: OfflineSettings | None = None
    finetune: OnlineSettings | None = None
    gamma: Annotated[Number, Field(ge=0, lt=1)] = 0.99
    """The discount."""
    network: NetworkSettings = defaults()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        env, finetune = self.env, self.finetune
        if self.data is None and finetune and finetune.start not in (None, "champion"):
            object.__setattr__(self, "pretrain", None)
        if self.pretrain is None and not ((env or self.learns_simulator) and finetune):
            raise ValueError("without pretraining, `env` and `finetune` are needed")
        if self.data is None and self.pretrain is not None:
            raise ValueError("`data` is required, unless `pretrain: null` trains online alone")
        hooks = self.pretrain.hooks if self.pretrain else ()
        if env is None and any(
            isinstance(h, ValidationRewardSettings) and not h.env for h in hooks
        ):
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

    @model_validator(mode="after")
    def _env_gives_all_that_is_seen(self) -> Self:
        if self.env and self.data and (self.data.known_ahead or self.data.clock is True):
            key = "known_ahead" if self.data.known_ahead else "clock"
            raise ValueError(
                f"`data.{key}` cannot go with `env`, which gives only its own observation. Put "
                "those values into that, and into the log"
            )
        return self

    @model_validator(mode="after")
    def _no_curve_on_a_real_system(self) -> Self:
        """It would try half-trained policies there, and break into fine-tuning's episodes."""
        asking = {"eval_interval", "eval_episodes", "patience"}
        for stage in ("pretrain", "finetune") if self.real_system else ():
            if (section := getattr(self, stage)) and not asking & section.model_fields_set:
                object.__setattr__(self, stage, section.model_copy(update={"eval_interval": 0}))
        return self

    def network_factory(self) -> Any:
        """The file's own, or None. The one that a checkpoint names is never imported."""
        name = self.network.factory
        return import_named(name, "network.factory", self) if name else None

    @property
    def image_settings(self) -> ImageSettings:
        return getattr(self, "images", None) or ImageSettings()

    @property
    def holdout(self) -> float:
        """With a simulator, the log's last third is held out instead."""
        return 0.0 if self.env or self.learns_simulator else self.validation.holdout

    @property
    def chooses_clock(self) -> bool:
        """Whether `data.clock: auto` may show the policy the time. Kept experience has none."""
        auto = self.data is not None and self.data.clock == "auto"
        return auto and self.learns_simulator and not (self.env or self.retrain.keep_experience)

    @property
    def real_system(self) -> bool:
        return bool(self.env and self.env.real)


class ControlPipeline(EpisodicPipeline):
    """One pipeline: a log, perhaps an environment, and how to train and judge a policy."""

    pretrain: PretrainSettings | None = defaults()
    """`null` trains online from nothing."""
    finetune: FinetuneSettings | None = defaults()
    """`null` skips the stage."""
    recipe: RecipeName = "auto"
    """A named set of training settings. What the file itself says is laid over them."""
    history: Literal["auto"] | Annotated[PositiveCount, Field(le=256)] = 1
    """How many steps the policy sees. `auto`, the default with `simulator`, goes by the log."""
    limits: dict[str, LimitSettings] = {}
    """Limits on actions and readings, by name: `{valve: {max_move: 5}, temp: {max: 85}}`."""
    images: ImageSettings = defaults()
    imitation: ImitationSettings = defaults()
    simulator: SimulatorSettings | None = None
    """`{}` learns one from the log, to train and judge in. A plant's table has it unless `null`."""
    rehearse: FinetuneSettings | None = None
    """With `simulator` and `env`: fine-tuning in the learned one first, by default with `bptt`."""
    service: ServiceSettings = defaults()

    @model_validator(mode="before")
    @classmethod
    def _expand_recipe(cls, document: Any) -> Any:
        return with_recipe(document) if isinstance(document, dict) else document

    @model_validator(mode="after")
    def _simulator_is_there(self) -> Self:
        if self.simulator and self.data is None:
            raise ValueError("`simulator` is learned from a log, so it needs `data`")
        if self.rehearse and not (self.simulator and self.env and self.finetune):
            raise ValueError("`rehearse` needs `simulator`, `env` and `finetune`")
        if self.rehearse and self.rehearse.start:
            raise ValueError("`from` belongs under `finetune`, and holds for `rehearse` too")
        if self.finetune and self.finetune.needs_simulator and not self.simulator:
            raise ValueError(f"`algorithm: {self.finetune.algorithm}` needs `simulator`")
        return self

    @property
    def learns_simulator(self) -> bool:
        return self.simulator is not None

    @property
    def tunes_pid(self) -> bool:
        """Only where the learned simulator judges."""
        return (
            self.learns_simulator
            and not self.env
            and self.validation.estimator in (None, "simulator")
        )
