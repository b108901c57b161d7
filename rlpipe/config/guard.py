"""The `finetune.guard` section."""

from typing import Annotated

from pydantic import Field

from rlpipe.config.base import Number, Settings
from rlpipe.config.stage import Rate

LARGEST_RADIUS = 2
"""The whole range of a scaled action."""


class GuardSettings(Settings):
    """Keeps the actor within a radius of an anchor. Collected returns steer the radius."""

    radius: Annotated[Number, Field(gt=0, le=LARGEST_RADIUS)] = 0.05
    """The first and least: a root mean square distance, with actions scaled to [-1, 1]."""
    loosen: Annotated[Number, Field(ge=1)] = 1.2
    """The radius's factor after a trial that did at least as well as the recent ones."""
    tighten: Rate = 0.5
    """Its factor after one that is shown to be worse."""


class GuardedSettings(Settings):
    average_rate: Rate | None = 0.005
    """Policies come from a running average of the actor, at this rate. `null`: the actor itself."""
    guard: GuardSettings | None = GuardSettings()
    """`null` lets the actor go where it will."""
