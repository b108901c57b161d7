"""The `sweep` section."""

from typing import Annotated

from pydantic import Field, JsonValue

from rlpipe.config.base import PositiveCount, Settings


class SweepSettings(Settings):
    """What `rlpipe sweep` compares: each variant, at each point of the grid, on each seed."""

    seeds: PositiveCount = 3
    """How many seeds, counting up from `seed`."""
    grid: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default_factory=dict)
    """The values to try for each dotted key, as in `{pretrain.algorithm: [iql, cql]}`."""
    variants: dict[str, dict[str, JsonValue] | None] = Field(default_factory=dict)
    """Named groups of settings that belong together. An empty one is the file as it stands."""
