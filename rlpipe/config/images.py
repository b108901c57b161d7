"""The `images` section."""

from typing import Annotated

from pydantic import Field

from rlpipe.config.base import Number, PositiveCount, Settings


class ImageSettings(Settings):
    """For observations that have images."""

    size: Annotated[PositiveCount, Field(le=256)] | None = 32
    """A longer side is shrunk to this many pixels, and the other in proportion. `null`: none is."""
    shift: Annotated[Number, Field(ge=0, le=0.25)] = 0.0625
    """Training moves each image at random by up to this share of its side, in whole pixels."""
