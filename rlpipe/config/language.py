"""The pipeline file for a language model."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from rlpipe.config.base import (
    CodeName,
    Count,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    Settings,
    defaults,
)
from rlpipe.config.data import FileSettings
from rlpipe.config.env import WorldSettings
from rlpipe.config.hooks import LogSettings, ValidationRewardSettings
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.config.stage import FinetuneStage, PretrainStage, Rate, StageSettings


class RewardSettings(WorldSettings):
    """What judges a response. A plain name stands for `{reward: name}`."""

    named_by: ClassVar[str] = "reward"

    reward: CodeName
    """`module:function`, called as `(prompt, response, fields)`. It may lie beside the file."""
    kwargs: dict[str, JsonValue] = {}
    """Further arguments for that function."""
    max_new_tokens: PositiveCount = 64
    """A response is cut off after this many tokens."""


class TextColumns(Settings):
    """The keys of a line, where they are not the usual ones."""

    prompt: str | None = None
    """The text that the model is given."""
    response: str | None = None
    """The logged answer. A line without one only supplies its prompt."""
    reward: str | None = None
    """The answer's score. Where it is missing, `env.reward` gives it."""


class TextData(FileSettings):
    """JSON lines of prompts and responses."""

    columns: TextColumns = TextColumns()
    bad_rows: Literal["error", "drop_rows"] = "error"
    """What to do about lines that cannot be used."""


class LoraSettings(Settings):
    """Train low-rank additions to every linear layer, and leave the model's own weights alone."""

    rank: PositiveCount = 8
    """Of each addition."""
    alpha: PositiveCount = 16
    """Additions are scaled by `alpha / rank`."""


class ModelSettings(Settings):
    """The causal language model to start from."""

    model: str = Field(min_length=1)
    """A Hugging Face name or a folder, with safetensors weights. None of its code is run."""
    revision: str | None = None
    """The branch, tag or commit of a Hugging Face name."""
    chat_template: bool = True
    """Give each prompt as a user's turn, if the tokenizer has a chat template."""
    lora: LoraSettings | None = None
    """`null` trains every weight."""


class TextStage(StageSettings):
    actions: ClassVar[tuple[str, ...]] = ("text",)
    module: ClassVar[str] = "rlpipe.language.{algorithm}"

    learning_rate: Positive = 2e-5
    """LoRA needs about ten times as much."""
    micro_batch: PositiveCount = 16
    """Responses in one pass through the model. Their gradients add up to the batch's."""
    eval_episodes: PositiveCount = 100
    """Held-out prompts for each point of the curve, at most."""

    @model_validator(mode="after")
    def _hooks_apply(self) -> Self:
        for hook in self.hooks:
            if isinstance(hook, ValidationRewardSettings | LogSettings):
                raise ValueError(f"the `{hook.hook}` hook does not apply to a language model")
        return self


class PretrainSFT(TextStage, PretrainStage):
    """Supervised learning on the better responses."""

    algorithm: Literal["sft"] = "sft"
    steps: PositiveCount = 200
    """Updates."""
    batch_size: PositiveCount = 16
    """Responses in one update."""
    eval_interval: Count = 50
    """Updates between the curve's points. 0 turns it off."""
    keep: Rate = 0.5
    """The share of responses, by reward, to learn from. Below 1, the lowest reward never counts."""


class FinetuneGRPO(TextStage, FinetuneStage):
    """Group relative policy optimization."""

    algorithm: Literal["grpo"] = "grpo"
    frames: PositiveCount = 6_400
    """Responses to draw, rounded up to whole batches."""
    batch_size: PositiveCount = 64
    """Responses that are drawn together and make one update."""
    eval_interval: Count = 1_280
    """Responses between the curve's points. 0 turns it off."""
    group_size: Annotated[PositiveCount, Field(ge=2)] = 8
    """Responses to each prompt, which are compared with each other."""
    epochs: PositiveCount = 1
    """Updates on each batch."""
    temperature: Positive = 1.0
    """For drawing responses. Validation and serving take the likeliest token."""
    kl: NonNegative = 0.02
    """The weight of the divergence from the model that the stage started with."""
    clip: Annotated[Number, Field(gt=0, lt=1)] = 0.2
    """How far from 1 a token's probability ratio may earn anything."""

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.batch_size % self.group_size:
            raise ValueError("`batch_size` should be a multiple of `group_size`")
        return self

    def updates_due(self, frames: int) -> int:
        return -(-frames // self.batch_size) * self.epochs


class LanguagePipeline(PipelineSettings):
    """A model that answers prompts, and a function that scores its answers."""

    env: RewardSettings = Field()
    data: TextData = Field()
    network: ModelSettings
    pretrain: PretrainSFT | None = defaults()
    """`null` fine-tunes the model as it comes."""
    finetune: FinetuneGRPO | None = defaults()
    """`null` skips the stage."""

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.pretrain is None and self.finetune is None:
            raise ValueError("without pretraining, `finetune` is needed")
        if self.export.onnx:
            raise ValueError("a language model has no ONNX form; `rlpipe export` writes a folder")
        return self
