"""The `finetune.guard` section."""

from typing import Annotated

from pydantic import Field

from rlpipe.config.base import Number, Settings
from rlpipe.config.stage import Rate

LARGEST_RADIUS = 2
"""The whole range of a scaled action."""


class GuardSettings(Settings):
    """Keeps the actor within a radius of a proven policy. Collected returns steer the radius."""

    radius: Annotated[Number, Field(gt=0, le=LARGEST_RADIUS)] = 0.05
    """The first and least: a root mean square distance, with actions scaled to [-1, 1]."""
    loosen: Annotated[Number, Field(ge=1)] = 1.2
    """The radius's factor after an episode whose return held or rose."""
    tighten: Rate = 0.5
    """Its factor after one whose return fell."""
