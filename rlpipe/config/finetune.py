"""The `finetune` section."""

from typing import Literal

from pydantic import Field

from rlpipe.config.base import Count, Fraction, PositiveCount, Settings


class FinetuneSettings(Settings):
    algorithm: Literal["sac"] = "sac"
    start: str | None = Field(default=None, alias="from")
    frames: PositiveCount = 20_000
    batch_size: PositiveCount = 256
    offline_fraction: Fraction = 0.5
    anneal_frames: PositiveCount = 10_000
    eval_interval: Count = 2_000
    eval_episodes: PositiveCount = 10
