"""The `retrain` section."""

from typing import Annotated

from pydantic import Field

from rlpipe.config.base import Count, NonNegative, Settings


class RetrainSettings(Settings):
    """When a scheduled run trains, and what it does about faults."""

    min_new_transitions: Count = 1
    """Train only once this many transitions are new. A changed setting always counts."""
    keep_experience: Count = 0
    """The online experience of this many earlier runs joins the log."""
    retries: Annotated[Count, Field(le=50)] = 2
    """How often `retrain` and the flows try a stage again after a fault that may pass."""
    retry_seconds: NonNegative = 10
    """The wait before the first retry. It doubles each time."""
