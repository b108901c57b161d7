"""The `pretrain` section."""

from typing import Literal

from rlpipe.config.base import Count, PositiveCount, Settings


class PretrainSettings(Settings):
    algorithm: Literal["iql", "cql"] = "iql"
    steps: PositiveCount = 20_000
    batch_size: PositiveCount = 256
    eval_interval: Count = 2_000
    eval_episodes: PositiveCount = 10
